//! The client's side of a verified image: runs the verified disk and the healer on real files,
//! clocks and threads, with a session with the daemon. It uses no async runtime.

mod boot_image;
mod handle;
mod heal;
mod heal_first;
mod healer_thread;
mod identify;
mod local_reads;
mod observer;
mod output;
mod overlay_file;
mod poller;
mod pool;
mod read_all;
mod recorder;
mod release;
mod resume;
mod session;
mod staging;
mod standby;
mod target;
mod verified_drive;
mod volume;

pub mod export;

pub use boot_image::BootImage;
pub use handle::DriveHandle;
pub use heal::{Checked, Healed, check, heal};
pub use identify::holds_release;
pub use release::Release;
pub use resume::{Layer, resume};
pub use staging::{stage, staging};
pub use target::{COMMAND_TIMEOUT, Target};
pub use verified_drive::{VerifiedDrive, describe, open};
