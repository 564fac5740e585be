//! What a drive does with a guest's requests.

mod request;
mod throttle;

pub use request::{Completed, Disk, DiskError, Op, Request};
pub use throttle::Throttle;
