//! The protocol's rare messages, which are JSON so that fields can be added.

use std::path::PathBuf;

use rekindle_format::{Digest, ImageName, ImageRef, Process};
use serde::{Deserialize, Serialize};

use crate::Period;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Control {
    /// Binds the connection to one release, for as long as it lasts.
    Open(OpenRequest),
    /// Comes with two read-only descriptors: the disk file and the hash tree.
    Opened(Opened),
    Refused(Refusal),
    GetTraffic,
    Traffic(Traffic),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// To boot or heal: the floor and the expiry apply, and the floor rises.
    Start,
    /// To look at the disk: they apply, nothing rises, and the disk is not written.
    Check,
    /// To go on with what was admitted earlier, or to get data out of an overlay: neither applies.
    Continue,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenRequest {
    pub image: ImageRef,
    pub purpose: Purpose,
    pub domain: Option<String>,
    pub origins: Vec<String>,
    pub disk: Option<PathBuf>,
    /// Refuse, before anything is changed, a release with other content.
    pub root_hash: Option<Digest>,
    /// Ask the origins where the channel points, even if that is known.
    pub fresh: bool,
    /// How long to wait for an origin that is away.
    pub patience: Period,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Opened {
    pub name: ImageName,
    pub version: u64,
    pub domain: String,
    pub size: u64,
    pub root_hash: Digest,
    pub disk: PathBuf,
    /// What the release says to run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub process: Option<Process>,
}

/// What the daemon has done for a disk since it was last opened by nobody.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    pub fetched_blocks: u64,
    pub copied_blocks: u64,
    pub zeroed_blocks: u64,
    pub fetched_bytes: u64,
    pub requests: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RefusalKind {
    /// A signature, the floor or the expiry.
    Trust,
    #[serde(other)]
    Failed,
}

/// Why an image could not be used, in one line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub kind: RefusalKind,
    pub message: String,
}

impl Refusal {
    pub fn failed(message: impl ToString) -> Self {
        Self { kind: RefusalKind::Failed, message: message.to_string() }
    }

    pub fn trust(message: impl ToString) -> Self {
        Self { kind: RefusalKind::Trust, message: message.to_string() }
    }

    /// Says what the refusal is about.
    pub fn about(self, subject: impl std::fmt::Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }

    pub fn exit_status(&self) -> u8 {
        match self.kind {
            RefusalKind::Trust => 4,
            RefusalKind::Failed => 1,
        }
    }
}
