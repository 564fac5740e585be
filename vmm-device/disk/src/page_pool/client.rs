//! A drive's end of its link: it maps and unmaps segments as the daemon says, and sends the reports.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::link::{Link, MAX_READS, Notice, Report};
use super::segment::{Layout, Segment};
use super::view::PoolView;
use crate::protocol::Opened;

/// So that a busy drive wakes the daemon seldom. A snapshot's pages are reported at once.
const GATHER_READS_FOR: Duration = Duration::from_millis(20);
const REPORT_HITS_EVERY: Duration = Duration::from_secs(10);

pub(crate) struct PoolClient {
    link: Link,
    layout: Layout,
    /// A snapshot's one segment, if it was taken before there was a view.
    memory: Option<Arc<Segment>>,
    reads_due: Option<Instant>,
    hits_due: Option<Instant>,
}

impl PoolClient {
    pub(crate) fn new(link: OwnedFd, opened: &Opened) -> Self {
        let layout = Layout::new(opened.size, opened.kind);
        Self { link: Link(link), layout, memory: None, reads_due: None, hits_due: None }
    }

    /// The segment of a snapshot's memory, whose notice is there from the start.
    pub(crate) fn take_memory(&mut self) -> Option<(File, Arc<Segment>)> {
        let Notice::Added(0, file) = self.link.receive_notice().ok()?? else { return None };
        let segment = Arc::new(Segment::open(&file, self.layout).ok()?);
        self.memory = Some(segment.clone());
        Some((file, segment))
    }

    pub(crate) fn view(&mut self) -> PoolView {
        let mut view = PoolView::new(self.layout);
        view.set(0, self.memory.take());
        view
    }

    /// Returns how many damaged blocks the daemon has restored. Fails once the link has ended.
    pub(crate) fn receive(&mut self, view: &mut PoolView) -> io::Result<usize> {
        let mut restored = 0;
        while let Some(notice) = self.link.receive_notice()? {
            match notice {
                Notice::Added(index, file) => {
                    view.set(index, Segment::open(&file, self.layout).ok().map(Arc::new));
                }
                Notice::Evicted(index) => view.set(index, None),
                Notice::Restored(blocks) => restored += blocks,
            }
        }
        Ok(restored)
    }

    /// Sends what is due, and returns when to call again. A report that finds no room is lost.
    pub(crate) fn report(&mut self, now: Instant, view: &mut PoolView) -> Option<Instant> {
        let Report { used_segments, reads, .. } = &view.report;
        let due = match reads.len() {
            0 if *used_segments == 0 || self.hits_due.is_some_and(|due| now < due) => return None,
            count if count == 0 || count >= MAX_READS * 3 / 4 || self.layout.is_memory => now,
            _ => *self.reads_due.get_or_insert(now + GATHER_READS_FOR),
        };
        if now < due {
            return Some(due);
        }
        let _ = self.link.send_report(&view.report);
        view.report.used_segments = 0;
        view.report.has_waited = false;
        view.report.reads.clear();
        self.reads_due = None;
        self.hits_due = Some(now + REPORT_HITS_EVERY);
        None
    }
}

impl AsFd for PoolClient {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.link.as_fd()
    }
}
