//! Where a repository keeps its files. All of an image's lie under its name, so that access can be
//! granted by prefix.

use crate::{ChannelName, Digest, ImageName};

/// The first bytes of every pack: its magic and version.
pub const PACK_HEADER: &[u8; 16] = b"rekindle-pack 1\n";

pub fn releases(name: &ImageName) -> String {
    format!("{name}/releases")
}

pub fn release(name: &ImageName, version: u64) -> String {
    format!("{}/{version}", releases(name))
}

/// The only kind of file that ever changes.
pub fn channel(name: &ImageName, channel: &ChannelName) -> String {
    format!("{name}/channels/{channel}")
}

pub fn pack(name: &ImageName, sha256: &Digest) -> String {
    format!("{name}/packs/{sha256}")
}
