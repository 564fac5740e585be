//! The monitor behind `rekindle-vmm`. It is a library so that the fuzzer can reach its API.

pub mod api;
mod attestation;
mod boot;
pub mod config;
mod devices;
pub mod error;
mod first_stage;
mod guest_link;
mod layout;
pub mod log;
mod machine;
pub mod main_loop;
pub mod metrics;
pub mod monitor;
mod outlet;
mod patching;
pub mod sandbox;
pub mod signals;
pub mod snapshot;
pub mod start_record;
pub mod terminal;
pub mod threads;

/// The release of Firecracker whose interface this is. Clients choose their requests by it.
pub const FIRECRACKER_VERSION: &str = "1.16.0";
