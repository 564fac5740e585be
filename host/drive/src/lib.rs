//! The client's side of a verified image: runs the state machines of `rekindle-disk` on real files,
//! clocks and threads, with a link to the daemon. It uses no async runtime.

mod background;
mod boot_image;
mod drive;
mod heal;
mod heal_first;
mod link;
mod local_reads;
mod overlay_file;
mod quota;
mod release;
mod resume;
mod staging;
mod waker;
mod whole;

pub mod export;

pub use boot_image::BootImage;
pub use drive::{DriveHandle, VerifiedDrive, describe, open};
pub use heal::{Checked, Healed, check, heal};
pub use link::{COMMAND_PATIENCE, Target};
pub use release::Release;
pub use resume::{Layer, resume};
pub use staging::{stage, staging};
