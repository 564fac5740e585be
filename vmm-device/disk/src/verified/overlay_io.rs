//! The overlay's reads and flushes that have to wait for a device. Other threads make them, so that
//! they hold up no other request.

use std::io;
use std::sync::Arc;

use super::job::Job;
use crate::overlay::{Extent, Flush};
use crate::protocol::RequestId;

/// Work for a thread that may block. Each must come back to `VerifiedDisk::overlay_result`.
pub struct OverlayIo(pub(super) Task);

pub(super) enum Task {
    Read(RequestId, Vec<Extent>),
    Flush(Arc<Flush>),
}

pub struct OverlayResult(pub(super) Task, pub(super) io::Result<Vec<Vec<u8>>>);

impl OverlayIo {
    pub(super) fn read(request_id: RequestId, extents: Vec<Extent>) -> Self {
        Self(Task::Read(request_id, extents))
    }

    pub fn run(self) -> OverlayResult {
        let read = |extent: &Extent| {
            let mut data = vec![0; extent.buffer_len()];
            extent.read(&mut data)?;
            data.truncate(extent.len);
            Ok(data)
        };
        let outcome = match &self.0 {
            Task::Read(_, extents) => extents.iter().map(read).collect(),
            Task::Flush(flush) => flush.run().map(|()| Vec::new()),
        };
        OverlayResult(self.0, outcome)
    }
}

/// One flush runs at a time. The requests that come meanwhile share the next.
pub(super) struct Flushes<R> {
    pub(super) running: Option<Vec<R>>,
    pub(super) next: Vec<R>,
    /// Writes that have no place for a block until the running one has ended.
    pub(super) blocked: Vec<Job<R>>,
    pub(super) has_failed: bool,
}

impl<R> Flushes<R> {
    pub(super) fn new() -> Self {
        Self { running: None, next: Vec::new(), blocked: Vec::new(), has_failed: false }
    }

    pub(super) fn abandon(&mut self) {
        self.running.iter_mut().chain([&mut self.next]).for_each(Vec::clear);
        self.blocked.clear();
    }
}
