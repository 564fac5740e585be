//! The client's side of a verified image: runs the state machines of `rekindle-disk` on real files,
//! clocks and threads, with a link to the daemon. It uses no async runtime.

mod background;
mod boot_image;
mod heal;
mod heal_first;
mod identify;
mod link;
mod local_reads;
mod output;
mod overlay_file;
mod pool;
mod recorder;
mod release;
mod resume;
mod staging;
mod standby;
mod verified_drive;
mod volume;
mod waker;
mod whole;

pub mod export;

pub use boot_image::BootImage;
pub use heal::{Checked, Healed, check, heal};
pub use identify::holds_release;
pub use link::{COMMAND_TIMEOUT, Target};
pub use release::Release;
pub use resume::{Layer, resume};
pub use staging::{stage, staging};
pub use verified_drive::{DriveHandle, VerifiedDrive, describe, open};

/// How many threads can hash beside the caller's. More than this would wait for memory.
fn spare_cores() -> usize {
    std::thread::available_parallelism().map_or(0, |cores| cores.get().min(8) - 1)
}
