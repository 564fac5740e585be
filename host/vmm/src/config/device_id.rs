//! The name of one virtio device of a VM.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DeviceId {
    Drive(String),
    Interface(String),
    Pmem(String),
    Vsock,
    Balloon,
    Entropy,
    MemoryHotplug,
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Drive(id) => write!(f, "drive {id}"),
            Self::Interface(id) => write!(f, "network interface {id}"),
            Self::Pmem(id) => write!(f, "pmem {id}"),
            Self::Vsock => write!(f, "vsock"),
            Self::Balloon => write!(f, "balloon"),
            Self::Entropy => write!(f, "entropy device"),
            Self::MemoryHotplug => write!(f, "memory hot-plug"),
        }
    }
}
