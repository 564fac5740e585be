//! The host's files, sockets and threads, as the runners use them.

pub mod random;
pub mod socket;
pub mod threads;

mod doorbell;
mod host_file;
mod memory;
mod ring;
mod timeout_storage;

pub(crate) use doorbell::Doorbell;
pub use host_file::HostFile;
pub use memory::Memory;
pub use ring::allow_io_uring;
pub use timeout_storage::TimeoutStorage;
