//! What a drive does with a guest's requests.

mod file_disk;
mod request;
mod throttle;

pub use file_disk::FileDisk;
pub use request::{Completed, Disk, DiskError, Op, Request};
pub use throttle::Throttle;
