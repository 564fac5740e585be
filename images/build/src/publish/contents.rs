//! What a release is to hold.

use std::sync::Arc;

use rekindle_format::{Base, Boot, Process};

use crate::source::Disk;

#[derive(Default)]
pub(super) struct Contents {
    /// The main one first.
    pub streams: Vec<(String, Arc<Disk>)>,
    pub base: Option<Base>,
    pub process: Option<Process>,
    pub boot: Option<Boot>,
    pub warnings: Vec<String>,
}
