//! Where a repository keeps its files. All of an image's lie under its name, so that access can be
//! granted by prefix.

use crate::{ChannelName, Digest, ImageName};

/// The first bytes of every pack: its magic and version.
pub const PACK_HEADER: &[u8; 16] = b"rekindle-pack 1\n";

/// The first line of a lease, and of the note by which a lock's owner names itself.
pub const LOCK_HEADER: &str = "rekindle-lock 1\n";
/// The whole of a pin.
pub const PIN: &str = "rekindle-pin 1\n";
/// A line with the time follows it.
pub const RETIREMENT_HEADER: &str = "rekindle-retired 1\n";
/// The whole of a note that another image builds on this one.
pub const DEPENDENT: &str = "rekindle-dependent 1\n";
/// A line of JSON follows it.
pub const TOMBSTONE_HEADER: &str = "rekindle-deleted 1\n";

pub fn releases(name: &ImageName) -> String {
    format!("{name}/releases")
}

pub fn release(name: &ImageName, version: u64) -> String {
    format!("{}/{version}", releases(name))
}

pub fn channels(name: &ImageName) -> String {
    format!("{name}/channels")
}

/// Of the files that a host reads, the only kind that ever changes.
pub fn channel(name: &ImageName, channel: &ChannelName) -> String {
    format!("{}/{channel}", channels(name))
}

pub fn packs(name: &ImageName) -> String {
    format!("{name}/packs")
}

pub fn pack(name: &ImageName, sha256: &Digest) -> String {
    format!("{}/{sha256}", packs(name))
}

pub fn pins(name: &ImageName) -> String {
    format!("{name}/pins")
}

pub fn pin(name: &ImageName, version: u64) -> String {
    format!("{}/{version}", pins(name))
}

pub fn retirements(name: &ImageName) -> String {
    format!("{name}/retired")
}

pub fn retirement(name: &ImageName, version: u64) -> String {
    format!("{}/{version}", retirements(name))
}

pub fn dependents(name: &ImageName) -> String {
    format!("{name}/dependents")
}

pub fn dependent(name: &ImageName, other: &ImageName) -> String {
    format!("{}/{other}", dependents(name))
}

pub fn tombstone(name: &ImageName) -> String {
    format!("{name}/deleted")
}

pub fn lock(name: &ImageName) -> String {
    format!("{name}/.lock")
}
