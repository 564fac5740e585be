//! The monitor behind `rekindle-vmm`. It is a library so that the fuzzer can reach its API.

pub mod api;
mod arch;
mod attestation;
mod boot;
mod boot_files;
pub mod config;
mod console;
mod devices;
pub mod error;
mod first_stage;
mod guest_link;
pub mod log;
mod machine;
pub mod main_loop;
mod memory;
pub mod metrics;
pub mod monitor;
mod nonblocking;
mod patching;
mod pause;
pub mod process;
pub mod sandbox;
pub mod signals;
pub mod snapshot;
pub mod start_record;
mod sync;
pub mod terminal;
pub mod threads;

pub use arch::allow_extended_state;

/// The release of Firecracker whose interface this is. Clients choose their requests by it.
pub const FIRECRACKER_VERSION: &str = "1.16.1";
