//! Takes each request from its arrival to its response.
//!
//! A job first walks down the tree to its span, then checks each block on the disk, and asks the
//! sources for the wrong ones. It parks wherever it needs a frame. Nothing is written to the disk
//! or given to a client before it has matched its digest.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use rekindle_format::{FANOUT, FormatError, Node, NodeId, Packs, Slots, Stream};

use super::job::{ClientId, Job, PREFETCH_CLIENT, Requester, Role, Waiter};
use super::prefetch::Prefetch;
use super::unpacker::Unpacker;
use crate::congestion::{Budget, OriginLink, POLL};
use crate::protocol::{
    Checkpoint, MAX_BLOCKS_PER_REQUEST, MAX_OPEN_REQUESTS, Pass, Request, RequestId, Response,
    Scope, Traffic,
};
use crate::repairer::fetcher::{Fetcher, Frame, Origins, Urgency};
use crate::repairer::needed_filter::NeededFilter;
use crate::repairer::nodes::{FindRelatives, FrameCipher, Nodes};
use crate::repairer::{BlockStore, Fetch, FetchId};
use crate::space::{Account, Priority};
use crate::{BlockBuffer, SharedStorage, Throttle};

/// Guests' requests wait for no more than this many of the boot profile's.
const PREFETCHES_PER_TICK: usize = 8;

/// Remembers how far healing has come, from one healer to the next.
pub trait Journal: Send {
    fn recall(&mut self) -> Checkpoint;
    /// A block was found wrong, so the disk is not whole, whatever was recorded.
    fn note_damage(&mut self) {}
    /// By the time this is [`Pass::Whole`], the disk is durable.
    fn record(&mut self, checkpoint: Checkpoint) -> io::Result<()>;
}

pub struct RepairerParts {
    pub stream: Stream,
    pub packs: Packs,
    /// In order, each as messages should name it.
    pub origins: Vec<(String, OriginLink)>,
    pub budget: Budget,
    /// Is called when [`Repairer::next_fetch`] may have one, because of what another disk did.
    pub waker: Waker,
    pub tree: SharedStorage,
    pub index: SharedStorage,
    pub relatives: Option<FindRelatives>,
    /// If the release is encrypted.
    pub cipher: Option<Box<dyn FrameCipher>>,
    pub store: BlockStore,
    pub journal: Box<dyn Journal>,
    /// The one by which its files are metered, if they are.
    pub account: Option<Arc<Account>>,
    pub seed: u64,
}

pub struct Repairer {
    pub(super) nodes: Nodes,
    pub(super) store: BlockStore,
    pub(super) fetcher: Fetcher<Waiter>,
    pub(super) journal: Box<dyn Journal>,
    pub(super) account: Option<Arc<Account>>,
    pub(super) needed: NeededFilter,
    pub(super) parked: BTreeMap<Requester, Job>,
    /// Parked jobs that go on at a time, in the order of those.
    pub(super) looking_again: VecDeque<(Instant, Requester)>,
    pub(super) prefetch: Prefetch,
    /// For a span of the disk.
    pub(super) scratch: Option<BlockBuffer>,
    pub(super) unpacker: Option<Unpacker>,
    pub(super) traffic: Traffic,
    pub(super) complaints: Throttle,
    /// When the fetches under way were last looked over.
    pub(super) reviewed_at: Option<Instant>,
    /// For the clients; the caller empties it after each call.
    pub responses: Vec<(Requester, Response)>,
    /// Fetches for the caller to abort; it empties this after each call.
    pub cancelled: Vec<FetchId>,
}

impl Repairer {
    pub fn new(parts: RepairerParts) -> Result<Self, FormatError> {
        let origins = Origins::new(parts.origins, &parts.waker, parts.seed);
        Ok(Self {
            prefetch: Prefetch::new(parts.stream.profile),
            nodes: Nodes::new(
                parts.stream,
                [parts.tree, parts.index],
                parts.relatives,
                parts.cipher,
            )?,
            store: parts.store,
            fetcher: Fetcher::new(parts.packs, origins, parts.budget),
            journal: parts.journal,
            account: parts.account,
            needed: NeededFilter::Unknown,
            parked: BTreeMap::new(),
            looking_again: VecDeque::new(),
            scratch: None,
            unpacker: None,
            traffic: Traffic::default(),
            complaints: Throttle::default(),
            reviewed_at: None,
            responses: Vec::new(),
            cancelled: Vec::new(),
        })
    }

    pub fn traffic(&self) -> Traffic {
        self.traffic
    }

    /// `request` comes from a client, and may be nonsense.
    pub fn submit(&mut self, now: Instant, requester: Requester, request: Request) {
        self.cancel(requester);
        let (span, slots) = match request {
            Request::Recall => {
                // A healer that stands by then knows why the one at work is not getting on.
                let outage = self.fetcher.origins.outage().filter(|_| !self.parked.is_empty());
                self.responses
                    .extend(outage.map(|why| (requester, Response::Waiting(why.to_owned()))));
                let checkpoint = self.journal.recall();
                return self.respond(requester, Response::Checkpoint(checkpoint));
            }
            Request::Record(checkpoint) => {
                let result = self.record(checkpoint);
                let response = result
                    .map_or_else(|why| Response::Failed(why.to_string()), |()| Response::Done);
                return self.respond(requester, response);
            }
            Request::Hashes { span, .. } => (span, Slots::NONE),
            Request::Blocks { span, slots } | Request::Repair { span, slots, .. } => (span, slots),
            Request::Survey { span, wrong, stray } => (span, wrong | stray),
        };
        let geometry = &self.nodes.geometry;
        let returned = if let Request::Blocks { .. } = request { slots.len() } else { 0 };
        if span >= geometry.spans()
            || !(slots & !geometry.children(NodeId::leaf(span))).is_empty()
            || returned > MAX_BLOCKS_PER_REQUEST
            || self.requesters(requester.client).count() >= MAX_OPEN_REQUESTS
        {
            let refusal = "the request is outside the image or over a limit".to_owned();
            return self.respond(requester, Response::Failed(refusal));
        }
        match request {
            Request::Blocks { .. } | Request::Hashes { urgent: true, .. } => {
                self.start_prefetch(now)
            }
            // The profile knows better than a guess, which would only take the link from it.
            Request::Repair { scope: Scope::Ahead, .. }
                if requester.client != PREFETCH_CLIENT && self.prefetch.is_under_way() =>
            {
                let left = slots.len() as u8;
                return self
                    .respond(requester, Response::Repaired { repaired: 0, left, failure: None });
            }
            _ => {}
        }
        let job = Job::new(requester, request, span, slots);
        self.proceed(now, job);
    }

    pub fn cancel(&mut self, requester: Requester) {
        if let Some(job) = self.parked.remove(&requester) {
            self.release(&job);
            self.looking_again.retain(|(_, waiting)| *waiting != requester);
        }
    }

    /// A client has come.
    pub fn connect(&self) {
        self.account.iter().for_each(|account| account.search_again());
    }

    pub fn disconnect(&mut self, client: ClientId) {
        let requesters: Vec<_> = self.requesters(client).collect();
        requesters.into_iter().for_each(|requester| self.cancel(requester));
    }

    /// Call until it gives `None`, after every other call.
    pub fn next_fetch(&mut self, now: Instant) -> Option<Fetch> {
        self.fetcher.next_fetch(now)
    }

    /// Does a bounded amount of the repairer's own work. Call at [`Repairer::wake_at`], once all that
    /// has arrived has been reported.
    pub fn tick(&mut self, now: Instant) {
        for _ in 0..PREFETCHES_PER_TICK {
            let Some((requester, request)) = self.prefetch.next_request(now) else { break };
            self.submit(now, requester, request);
        }
        while let Some((_, requester)) = self.looking_again.pop_front_if(|(at, _)| *at <= now) {
            if let Some(job) = self.parked.remove(&requester) {
                self.proceed(now, job);
            }
        }
        if self.reviewed_at.is_none_or(|at| now >= at + POLL / 2) {
            self.reviewed_at = Some(now);
            self.cancel_stalled_fetches(now);
            self.reassure_healers(now);
        }
    }

    pub fn wake_at(&self, now: Instant) -> Option<Instant> {
        let look_at = self.looking_again.front().map(|(at, _)| *at);
        [self.fetcher.wake_at(now), self.prefetch.wake_at(now), look_at].into_iter().flatten().min()
    }

    /// Lets go of other images' files, and of the megabyte that repairs work in, since most disks
    /// need none for days. Call when there has been nothing to do for a while.
    pub fn rest(&mut self) {
        self.store.close_files();
        // A block is asked of an origin only while the dictionary is there to unpack it.
        if self.fetcher.is_idle() {
            self.scratch = None;
            self.unpacker = None;
            self.nodes.rest();
        }
    }

    /// Only the first call does anything.
    fn start_prefetch(&mut self, now: Instant) {
        if let Some(frame) = self.prefetch.take_frame() {
            let requester = Requester { client: PREFETCH_CLIENT, request_id: 0 };
            let waiter = Waiter { requester, role: Role::Expecting };
            let _ = self.fetcher.want(now, frame, Urgency::Profile, waiter);
        }
    }

    /// A healer that only waits for a slow link, or for its turn, must not give up.
    pub(super) fn reassure_healers(&mut self, now: Instant) {
        if !self.fetcher.has_advanced(now) {
            return;
        }
        let mut last = None;
        for job in self.parked.values().filter(|job| job.urgency() == Urgency::Background) {
            if last.replace(job.requester.client) != Some(job.requester.client) {
                self.responses.push((job.requester, Response::Fetched(job.fetched)));
            }
        }
    }

    /// Says who the next writes are for, which decides what they may displace.
    pub(super) fn work_for(&self, now: Instant, urgency: Urgency) {
        let is_background = urgency == Urgency::Background;
        let priority = if is_background { Priority::Background } else { Priority::Guest };
        self.account.iter().for_each(|account| account.work_for(now, priority));
    }

    pub(super) fn respond(&mut self, requester: Requester, response: Response) {
        match requester.client {
            PREFETCH_CLIENT => self.prefetch.inbox.push((requester.request_id, response)),
            _ => self.responses.push((requester, response)),
        }
    }

    pub(super) fn requesters(&self, client: ClientId) -> impl Iterator<Item = Requester> {
        let all =
            Requester { client, request_id: 0 }..=Requester { client, request_id: RequestId::MAX };
        self.parked.range(all).map(|(requester, _)| *requester)
    }

    fn record(&mut self, checkpoint: Checkpoint) -> io::Result<()> {
        match checkpoint {
            Checkpoint { pass: Pass::Survey, span: 0 } => {
                // An empty disk has nothing to save, and would only pay for the filter.
                self.needed = match self.store.own.disk.next_data(0) {
                    u64::MAX => NeededFilter::Unknown,
                    _ => NeededFilter::start(self.nodes.geometry.blocks()),
                };
            }
            Checkpoint { pass: Pass::Survey, .. } => {}
            Checkpoint { pass: Pass::Fetch | Pass::Copy, .. } => self.needed.finish(),
            Checkpoint { pass: Pass::Whole, .. } => {
                let own = &self.store.own;
                // Only now is what lies past the end, and what was saved, of no more use.
                if own.disk.size()? != self.nodes.geometry.size() {
                    own.disk.resize(self.nodes.geometry.size())?;
                }
                own.disk.sync()?;
                self.nodes.sync()?;
                let _ = own.cache.resize(0);
                self.needed = NeededFilter::Unknown;
            }
        }
        self.journal.record(checkpoint)
    }

    /// Takes `job` as far as it can go now, and then parks or answers it.
    pub(super) fn proceed(&mut self, now: Instant, mut job: Job) {
        self.work_for(now, job.urgency());
        let advanced = self.walk(now, &mut job).and_then(|arrived| match job.request {
            _ if !arrived => Ok(false),
            Request::Blocks { .. } | Request::Repair { .. } => self.find_blocks(now, &mut job),
            _ => Ok(true),
        });
        self.store.end_borrowing();
        match advanced {
            Ok(true) => self.finish(job),
            Ok(false) => self.park(job),
            Err(reason) => self.fail(job, reason),
        }
    }

    /// Walks toward the job's leaf. False if it has to wait for a node.
    pub(super) fn walk(&mut self, now: Instant, job: &mut Job) -> Result<bool, String> {
        for id in self.nodes.geometry.path(job.span).skip(job.path.len()) {
            let parent = job.path.last().cloned();
            let Some(frame) = self.nodes.frame_of(parent.as_deref(), id) else {
                job.path.push(Arc::new(Node::zero(&self.nodes.geometry, id)));
                continue;
            };
            if let Some(node) = self.nodes.load(&frame) {
                job.path.push(node);
                continue;
            }
            if let Some(delta) = (id.height == 1).then(|| self.nodes.missing_delta()).flatten()
                && job.want(now, &mut self.fetcher, delta, Role::Blocked).is_ok()
            {
                return Ok(false);
            }
            job.want(now, &mut self.fetcher, frame, Role::Blocked)?;
            for frame in self.companions(job, parent.as_deref(), id) {
                // The job does not depend on them, so their failure is not its own.
                let _ = job.want(now, &mut self.fetcher, frame, Role::Expecting);
            }
            return Ok(false);
        }
        Ok(true)
    }

    /// The frames that lie beside a missing node, and are worth the same request.
    pub(super) fn companions(
        &mut self,
        job: &Job,
        parent: Option<&Node>,
        id: NodeId,
    ) -> Vec<Frame> {
        let Some(parent) = parent else {
            return [self.nodes.missing_delta(), self.nodes.missing_dictionary()]
                .into_iter()
                .flatten()
                .collect();
        };
        if !matches!(job.request, Request::Hashes { urgent: false, .. }) {
            return Vec::new();
        }
        let is_missing = |slot| {
            let frame = self.nodes.frame_of(Some(parent), id.parent().child(slot))?;
            self.nodes.load(&frame).is_none().then_some(frame)
        };
        (id.slot() + 1..FANOUT as usize).filter_map(is_missing).collect()
    }

    pub(super) fn release(&mut self, job: &Job) {
        for frame in &job.frames {
            self.fetcher.forget(frame, |waiter| waiter.requester == job.requester);
        }
    }

    pub(super) fn park(&mut self, mut job: Job) {
        if let Some(reason) = self.fetcher.origins.outage().filter(|_| !job.knows_of_outage) {
            job.knows_of_outage = true;
            self.respond(job.requester, Response::Waiting(reason.to_owned()));
        }
        self.parked.insert(job.requester, job);
    }

    pub(super) fn fail(&mut self, job: Job, reason: String) {
        self.release(&job);
        self.respond(job.requester, Response::Failed(reason));
    }

    pub(super) fn finish(&mut self, mut job: Job) {
        self.release(&job);
        let response = match job.request {
            Request::Hashes { .. } => {
                for (id, node) in self.nodes.geometry.path(job.span).zip(&job.path) {
                    if !node.index.stored().is_empty() {
                        let restored = self.nodes.restore(id, &node.hashes);
                        job.unstored = job.unstored.or(restored.err().map(|why| why.to_string()));
                        job.data.extend(node.hashes.0);
                    }
                }
                Response::Data(job.data)
            }
            Request::Survey { wrong, stray, .. } => {
                self.survey(&job, wrong, stray);
                Response::Done
            }
            Request::Repair { .. } => {
                let failure = job.failure.or(job.unstored.take());
                Response::Repaired { repaired: job.repaired, left: job.left, failure }
            }
            _ => {
                self.responses.extend(
                    (job.fetched > 0).then_some((job.requester, Response::Fetched(job.fetched))),
                );
                Response::Data(job.data)
            }
        };
        if let Some(reason) = job.unstored {
            self.respond(job.requester, Response::Unstored(reason));
        }
        self.respond(job.requester, response);
    }
}
