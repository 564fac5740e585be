//! The harness of the end-to-end suites and the benchmarks. It runs the real binaries as a user would.
//!
//! Whatever goes wrong here panics, with what a reader needs to see why. Every wait has a limit,
//! every server is on loopback, and every process and file goes away with the value that owns it.

pub mod attested;
pub mod blk;
pub mod fleet;
pub mod function;
pub mod guest;
pub mod image;
pub mod lab;
mod monitor;
pub mod network;
pub mod openapi;
pub mod pool;
mod process;
mod proxy;
mod release;
pub mod sandboxes;
pub mod suite;
pub mod tpm;
pub mod updates;
mod world;

pub use monitor::{Api, Connection, Response};
pub use process::{
    Cmd, Output, Process, binary, copy_program, kill_descendants_on_panic, project_root, wait_until,
};
pub use proxy::{Fault, Link, Proxy, Traffic};
pub use release::{Frame, Release};
pub use world::{Scratch, Server, World};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
