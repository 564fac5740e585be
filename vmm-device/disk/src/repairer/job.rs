//! A request that the repairer is working on, and who waits for which frame.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use rekindle_format::{BLOCK_SIZE, Block, FANOUT, Node, Slots};

use super::fetcher::{Fetcher, Frame, Urgency};
use crate::protocol::{Request, RequestId, Scope};

pub type ClientId = u64;

/// The repairer itself, as it plays a boot profile.
pub(super) const PREFETCH_CLIENT: ClientId = ClientId::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Requester {
    pub client: ClientId,
    pub request_id: RequestId,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Waiter {
    pub(super) requester: Requester,
    pub(super) role: Role,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// The job cannot go on without this node or dictionary.
    Blocked,
    /// The frame is this block of the image.
    Block(u64),
    /// The job only expects that the frame will be needed soon.
    Expecting,
}

pub(crate) struct Job {
    pub(super) requester: Requester,
    pub(super) request: Request,
    pub(super) span: u64,
    /// From the root down, as far as it has been walked.
    pub(super) path: Vec<Arc<Node>>,
    /// Blocks that are still to be looked for, and blocks that are on their way.
    pub(super) unseen: Slots,
    pub(super) fetching: Slots,
    pub(super) frames: Vec<Frame>,
    pub(super) data: Vec<u8>,
    pub(super) fetched: u8,
    pub(super) repaired: u8,
    pub(super) left: u8,
    pub(super) failure: Option<String>,
    pub(super) unstored: Option<String>,
    pub(super) knows_of_outage: bool,
    /// How often it has waited for the disk file to be read in.
    pub(super) looks: u8,
}

impl Job {
    pub(super) fn new(requester: Requester, request: Request, span: u64, slots: Slots) -> Self {
        let returned = if let Request::Blocks { .. } = request { slots.len() } else { 0 };
        Self {
            requester,
            request,
            span,
            path: Vec::new(),
            unseen: slots,
            fetching: Slots::NONE,
            frames: Vec::new(),
            data: vec![0; returned * BLOCK_SIZE],
            fetched: 0,
            repaired: 0,
            left: 0,
            failure: None,
            unstored: None,
            knows_of_outage: false,
            looks: 0,
        }
    }

    pub(super) fn urgency(&self) -> Urgency {
        match self.request {
            _ if self.requester.client == PREFETCH_CLIENT => Urgency::Profile,
            Request::Blocks { .. } | Request::Hashes { urgent: true, .. } => Urgency::Guest,
            Request::Repair { scope: Scope::Ahead, .. } => Urgency::Ahead,
            _ => Urgency::Background,
        }
    }

    /// Has the job wait for `frame`, or says why that would be in vain.
    pub(super) fn want(
        &mut self,
        now: Instant,
        fetcher: &mut Fetcher<Waiter>,
        frame: Frame,
        role: Role,
    ) -> Result<(), String> {
        fetcher.want(now, frame, self.urgency(), Waiter { requester: self.requester, role })?;
        self.frames.push(frame);
        Ok(())
    }

    pub(super) fn leaf(&self) -> Arc<Node> {
        self.path.last().expect("a tree has at least one level").clone()
    }

    pub(super) fn block(&self, slot: usize) -> u64 {
        self.span * FANOUT + slot as u64
    }

    pub(super) fn scope(&self) -> Scope {
        if let Request::Repair { scope, .. } = self.request { scope } else { Scope::All }
    }

    /// Passes a right block on, if the client asked for its bytes.
    pub(super) fn hand_over(&mut self, slot: usize, block: &Block) {
        if let Request::Blocks { slots, .. } = self.request {
            self.data.as_chunks_mut().0[slots.rank(slot)] = *block;
        }
    }

    /// Passes a verified block on, and counts whether the disk took it.
    pub(super) fn stored(&mut self, slot: usize, block: &Block, written: io::Result<()>) {
        self.hand_over(slot, block);
        self.count(written);
    }

    /// A block cannot be had. That ends a guest's read, but a repair goes on with the others.
    pub(super) fn lose(&mut self, slot: usize, reason: String) -> Result<(), String> {
        if let Request::Blocks { .. } = self.request {
            return Err(reason);
        }
        self.left += 1;
        let block = self.block(slot);
        self.failure.get_or_insert_with(|| format!("block {block} cannot be had: {reason}"));
        Ok(())
    }

    pub(super) fn count(&mut self, written: io::Result<()>) {
        match written {
            Ok(()) => self.repaired += 1,
            Err(error) => {
                self.left += 1;
                self.unstored.get_or_insert_with(|| {
                    format!("a repaired block could not be stored: {error}")
                });
            }
        }
    }
}
