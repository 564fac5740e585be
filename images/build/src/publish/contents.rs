//! What a release is to hold.

use std::collections::BTreeMap;
use std::sync::Arc;

use rekindle_format::{Ancestor, Base, Boot, BootProfile, Process};

use super::base::BaseRelease;
use crate::source::Disk;

#[derive(Default)]
pub(super) struct Contents {
    /// In the order in which they are packed.
    pub streams: Vec<(String, Arc<Disk>)>,
    pub base: Option<Base>,
    pub process: Option<Process>,
    pub boot: Option<Boot>,
    pub ancestors: Vec<Ancestor>,
    /// The release that a VM made it on, which it shares packs with.
    pub made_on: Option<BaseRelease>,
    /// For a stream whose parent has another name: that name.
    pub parent_names: BTreeMap<String, String>,
    /// Besides those that were recorded, by stream.
    pub profiles: BTreeMap<String, BootProfile>,
    /// Whether the second stream has the first one's dictionary, so that they can share blocks.
    pub shares_dictionary: bool,
    pub warnings: Vec<String>,
}
