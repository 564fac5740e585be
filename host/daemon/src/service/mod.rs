//! The daemon as its clients see it.
//!
//! A `listener` accepts a connection and gives it a short-lived thread. There `dispatch` answers it
//! from the parts that the `host` holds, or hands it to the worker of its disk.

mod assignment;
mod boot_files;
mod daemon;
mod dispatch;
mod grants;
mod host;
mod housekeeping;
mod listener;
mod metrics;
mod reload;
mod status;

pub use self::daemon::Daemon;
