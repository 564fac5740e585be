//! The monitor behind `rekindle-vmm`. It is a library so that the fuzzer can reach its parsers.

pub mod api;
mod boot;
pub mod config;
mod drives;
pub mod error;
mod first_stage;
mod layout;
mod machine;
pub mod monitor;
pub mod start_record;
pub mod threads;

/// The release of Firecracker whose interface this is. Clients choose their requests by it.
pub const FIRECRACKER_VERSION: &str = "1.16.0";
