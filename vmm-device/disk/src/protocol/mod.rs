//! What the daemon and its clients say to each other. `docs/format.md` describes the wire.

mod connection;
mod control;
mod host_status;
mod release_info;
mod request;
mod status;
mod traffic;
mod wire;

pub mod client;

pub use connection::Connection;
pub use control::{
    Control, OpenRequest, Opened, OverlayLimits, Purpose, Refusal, RefusalKind, Reloaded, Removal,
    Removed,
};
pub use host_status::{
    CacheStatus, DiskStatus, FloorsStatus, Grant, HealingPass, HostStatus, ImageStatus, KeyStatus,
    OriginStatus, PoolStatus, ReleaseName, StagingState, StagingStatus, Totals,
};
pub use release_info::ReleaseInfo;
pub use request::{
    Checkpoint, ClientMessage, MAX_BLOCKS_PER_REQUEST, MAX_OPEN_REQUESTS, Pass, Request, RequestId,
    Response, Scope,
};
pub use status::{DriveStatus, HealState, HealStatus, ReadStatus, SourceStatus, SourcesStatus};
pub use traffic::Traffic;
pub use wire::{Message, WireError};
