//! What the daemon and its clients say to each other, and what operators say about verified drives.
//! `docs/protocol.md` describes the wire.

mod connection;
mod control;
mod host_status;
mod image_spec;
mod status;
mod units;
mod wire;

pub mod attester;
pub mod client;
pub mod text_file;

use std::path::PathBuf;

pub use connection::Connection;
pub use control::{
    Control, OpenRequest, Opened, OverlayLimits, Purpose, Refusal, RefusalKind, Reloaded, Removal,
    Removed, Traffic,
};
pub use host_status::{
    CacheStatus, DiskStatus, FloorsStatus, Grant, HealingPass, HostStatus, ImageStatus, KeyStatus,
    OriginStatus, ReleaseName, StagingState, StagingStatus, Totals,
};
pub use image_spec::{HealMode, ImageSpec, absolute_origin};
pub use status::{DriveStatus, HealState, HealStatus, ReadStatus, SourceStatus, SourcesStatus};
pub use units::{ByteSize, Period};
pub use wire::{Message, WireError};

/// `/var/lib/rekindle` for root, and the user's own state folder for others.
pub fn default_state_dir() -> PathBuf {
    let variable =
        |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let own = variable("XDG_STATE_HOME").or_else(|| Some(variable("HOME")?.join(".local/state")));
    let own = own.filter(|_| !rustix::process::geteuid().is_root());
    own.unwrap_or_else(|| "/var/lib".into()).join("rekindle")
}

/// The daemon's socket, in its state folder.
pub const SOCKET_NAME: &str = "daemon.sock";

pub fn default_socket() -> PathBuf {
    default_state_dir().join(SOCKET_NAME)
}
