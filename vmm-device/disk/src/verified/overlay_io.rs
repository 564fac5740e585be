//! The overlay's reads and flushes that have to wait for a device. Other threads make them, so that
//! they hold up no other request.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use super::VerifiedDisk;
use crate::overlay::{Extent, Flush, Overlay};
use crate::protocol::RequestId;
use crate::{Completed, DiskError, IoRequest};

/// Work for a thread that may block. Each must come back to [`VerifiedDisk::overlay_result`].
pub struct OverlayIo(Task);

enum Task {
    Read(RequestId, Vec<Extent>),
    Flush(Arc<Flush>),
}

pub struct OverlayResult(Task, io::Result<Vec<Vec<u8>>>);

impl OverlayIo {
    pub(super) fn read(request_id: RequestId, extents: Vec<Extent>) -> Self {
        Self(Task::Read(request_id, extents))
    }

    pub fn run(self) -> OverlayResult {
        let read = |extent: &Extent| {
            let mut data = vec![0; extent.len];
            extent.read(&mut data).map(|()| data)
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
    running: Option<Vec<R>>,
    next: Vec<R>,
    has_failed: bool,
}

impl<R> Flushes<R> {
    pub(super) fn new() -> Self {
        Self { running: None, next: Vec::new(), has_failed: false }
    }

    pub(super) fn abandon(&mut self) {
        self.running.iter_mut().chain([&mut self.next]).for_each(Vec::clear);
    }
}

impl<R: IoRequest> VerifiedDisk<R> {
    pub fn overlay_result(&mut self, now: Instant, result: OverlayResult, done: &mut Completed<R>) {
        match result {
            OverlayResult(Task::Flush(_), outcome) => {
                self.overlay.iter_mut().for_each(Overlay::end_flush);
                let requests = self.flushes.running.take().unwrap_or_default();
                self.finish_flushes(requests, outcome.err(), done);
            }
            OverlayResult(Task::Read(request_id, extents), outcome) => {
                let Some(mut job) = self.parked.remove(&request_id) else { return };
                let is_intact = self.overlay.as_ref().map_or(Ok(()), Overlay::check);
                let result = is_intact.and(outcome).map_err(DiskError::Storage).and_then(|parts| {
                    extents.iter().zip(parts).try_for_each(|(at, data)| job.put(at, &data))
                });
                self.proceed(now, request_id, job, result, done);
            }
        }
        self.commit(now, done);
    }

    pub(super) fn flush(&mut self, request: R, done: &mut Completed<R>) {
        match self.overlay.as_ref().is_some_and(Overlay::is_durable) {
            true => self.flushes.next.push(request),
            false => self.finish(request, Ok(()), done),
        }
    }

    /// Begins a flush if a request waits for one, or if the map needs one and the last went well.
    pub(super) fn start_flush(&mut self, done: &mut Completed<R>) {
        let Some(overlay) = self.overlay.as_mut().filter(|_| self.flushes.running.is_none()) else {
            return;
        };
        if self.flushes.next.is_empty() && (self.flushes.has_failed || !overlay.wants_flush()) {
            return;
        }
        let requests = std::mem::take(&mut self.flushes.next);
        match overlay.begin_flush() {
            Ok(flush) => {
                self.flushes.running = Some(requests);
                self.overlay_io.push(OverlayIo(Task::Flush(flush)));
            }
            Err(error) => self.finish_flushes(requests, Some(error), done),
        }
    }

    fn finish_flushes(
        &mut self,
        requests: Vec<R>,
        error: Option<io::Error>,
        done: &mut Completed<R>,
    ) {
        self.flushes.has_failed = error.is_some();
        for request in requests {
            let copy = |error: &io::Error| io::Error::new(error.kind(), error.to_string());
            let error = error.as_ref().map(copy).map(DiskError::Storage);
            self.finish(request, error.map_or(Ok(()), Err), done);
        }
    }
}
