//! What a VM makes of itself: checkpoints, forks and published overlays.
//!
//! The process that asks does the work, with its own keys and credentials. It talks to the VM's
//! monitor, and the keeper takes no part, so nothing is left to clean up if it is killed.

mod capture;
mod fork;
mod history;
mod overlay;
mod publish;
mod rehearsal;
mod request;

pub use fork::{ForkBody, ForkOrder, MAX_FORKS};
pub use overlay::{is_overlay, publish_overlay};
pub use publish::CheckpointReport;
pub use request::{CheckpointBody, read_public_key, read_recipients, read_signer, refusal_of};
