//! Starts the overlay's flushes, and takes the results of its reads and flushes from other threads.

use std::io;
use std::time::Instant;

use super::VerifiedDisk;
use super::overlay_io::{OverlayIo, OverlayResult, Task};
use crate::overlay::{Extent, Overlay};
use crate::{Completed, DiskError, IoRequest};

impl<R: IoRequest> VerifiedDisk<R> {
    pub fn overlay_result(&mut self, now: Instant, result: OverlayResult, done: &mut Completed<R>) {
        match result {
            OverlayResult(Task::Flush(_), outcome) => {
                self.overlay.iter_mut().for_each(Overlay::end_flush);
                let requests = self.flushes.running.take().unwrap_or_default();
                self.finish_flushes(requests, outcome.err(), done);
                for job in std::mem::take(&mut self.flushes.blocked) {
                    let request_id = self.next_request_id();
                    self.proceed(now, request_id, job, Ok(()), done);
                }
            }
            OverlayResult(Task::Read(request_id, extents), outcome) => {
                let Some(mut job) = self.parked.remove(&request_id) else { return };
                let outcome = outcome.or_else(|why| match (&mut self.overlay, why.kind()) {
                    // A write may have overtaken the read. None can on this thread.
                    (Some(overlay), io::ErrorKind::InvalidData) => read_again(overlay, &extents),
                    _ => Err(why),
                });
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

fn read_again(overlay: &mut Overlay, extents: &[Extent]) -> io::Result<Vec<Vec<u8>>> {
    let read = |extent: &Extent| {
        let mut data = vec![0; extent.len];
        overlay.read(&mut data, extent.drive_offset).map(|()| data)
    };
    extents.iter().map(read).collect()
}
