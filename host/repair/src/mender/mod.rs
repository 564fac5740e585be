//! Takes each ask from its arrival to its answer.
//!
//! A job first walks down the tree to its span, then looks for each block on the disk, in the
//! library and at the origins. It parks wherever it needs a frame. Nothing is written to the disk
//! or given to a client before it has matched its digest.

mod arrival;
mod blocks;
mod prefetch;
mod unpacker;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use rekindle_disk::space::{Account, Priority};
use rekindle_disk::{
    Answer, Ask, BlockBuffer, Checkpoint, MAX_BLOCKS_PER_ASK, MAX_OPEN_ASKS, Pass, Scope,
    SharedStorage, Throttle, Ticket,
};
use rekindle_format::{BLOCK_SIZE, FANOUT, FormatError, Node, NodeId, Packs, Slots, Stream};

use self::prefetch::Prefetch;
use self::unpacker::Unpacker;
use crate::fetcher::{Fetcher, Frame, Origins, Urgency};
use crate::link::POLL;
use crate::needed::Needed;
use crate::nodes::Nodes;
use crate::{Budget, Fetch, FetchId, Library, OriginLink};

pub type ClientId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Asker {
    pub client: ClientId,
    pub ticket: Ticket,
}

/// Remembers how far healing has come, from one healer to the next.
pub trait Journal: Send {
    fn recall(&mut self) -> Checkpoint;
    /// A block was found wrong, so the disk is not whole, whatever was recorded.
    fn note_damage(&mut self) {}
    /// By the time this is [`Pass::Whole`], the disk is durable.
    fn record(&mut self, checkpoint: Checkpoint) -> io::Result<()>;
}

pub struct MenderParts {
    pub stream: Stream,
    pub packs: Packs,
    /// In order, each as messages should name it.
    pub origins: Vec<(String, OriginLink)>,
    pub budget: Budget,
    /// Is called when [`Mender::next_fetch`] may have one, because of what another disk did.
    pub waker: Waker,
    pub tree: SharedStorage,
    pub index: SharedStorage,
    pub copies: Library,
    pub journal: Box<dyn Journal>,
    /// The one by which its files are metered, if they are.
    pub account: Option<Arc<Account>>,
    pub seed: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RepairStats {
    pub fetched_blocks: u64,
    pub copied_blocks: u64,
    pub zeroed_blocks: u64,
    pub fetched_bytes: u64,
    pub requests: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Waiter {
    asker: Asker,
    role: Role,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// The job cannot go on without this node or dictionary.
    Blocked,
    /// The frame is this block of the image.
    Block(u64),
    /// The job only expects that the frame will be needed soon.
    Expecting,
}

struct Job {
    asker: Asker,
    ask: Ask,
    span: u64,
    /// From the root down, as far as it has been walked.
    path: Vec<Arc<Node>>,
    /// Blocks that are still to be looked for, and blocks that are on their way.
    unseen: Slots,
    fetching: Slots,
    frames: Vec<Frame>,
    data: Vec<u8>,
    fetched: u8,
    repaired: u8,
    left: u8,
    failure: Option<String>,
    unstored: Option<String>,
    knows_of_outage: bool,
}

impl Job {
    fn urgency(&self) -> Urgency {
        match self.ask {
            _ if self.asker.client == prefetch::CLIENT => Urgency::Profile,
            Ask::Blocks { .. } | Ask::Hashes { urgent: true, .. } => Urgency::Guest,
            Ask::Mend { scope: Scope::Ahead, .. } => Urgency::Ahead,
            _ => Urgency::Background,
        }
    }
}

pub struct Mender {
    nodes: Nodes,
    copies: Library,
    fetcher: Fetcher<Waiter>,
    journal: Box<dyn Journal>,
    account: Option<Arc<Account>>,
    needed: Needed,
    parked: BTreeMap<Asker, Job>,
    prefetch: Prefetch,
    /// For a span of the disk.
    scratch: Option<BlockBuffer>,
    unpacker: Option<Unpacker>,
    stats: RepairStats,
    complaints: Throttle,
    /// When the fetches under way were last looked over.
    reviewed_at: Option<Instant>,
    /// For the clients; the caller empties it after each call.
    pub answers: Vec<(Asker, Answer)>,
    /// Fetches for the caller to abort; it empties this after each call.
    pub cancelled: Vec<FetchId>,
}

impl Mender {
    pub fn new(parts: MenderParts) -> Result<Self, FormatError> {
        let origins = Origins::new(parts.origins, &parts.waker, parts.seed);
        Ok(Self {
            prefetch: Prefetch::new(parts.stream.profile),
            nodes: Nodes::new(parts.stream, parts.tree, parts.index)?,
            copies: parts.copies,
            fetcher: Fetcher::new(parts.packs, origins, parts.budget),
            journal: parts.journal,
            account: parts.account,
            needed: Needed::Unknown,
            parked: BTreeMap::new(),
            scratch: None,
            unpacker: None,
            stats: RepairStats::default(),
            complaints: Throttle::default(),
            reviewed_at: None,
            answers: Vec::new(),
            cancelled: Vec::new(),
        })
    }

    pub fn stats(&self) -> RepairStats {
        self.stats
    }

    /// `ask` comes from a client, and may be nonsense.
    pub fn ask(&mut self, now: Instant, asker: Asker, ask: Ask) {
        self.cancel(asker);
        let (span, slots) = match ask {
            Ask::Recall => {
                // A healer that stands by then knows why the one at work is not getting on.
                let outage = self.fetcher.origins.outage().filter(|_| !self.parked.is_empty());
                self.answers.extend(outage.map(|why| (asker, Answer::Waiting(why.to_owned()))));
                let checkpoint = self.journal.recall();
                return self.answer(asker, Answer::Checkpoint(checkpoint));
            }
            Ask::Record(checkpoint) => {
                let result = self.record(checkpoint);
                let answer =
                    result.map_or_else(|why| Answer::Failed(why.to_string()), |()| Answer::Done);
                return self.answer(asker, answer);
            }
            Ask::Hashes { span, .. } => (span, Slots::NONE),
            Ask::Blocks { span, slots } | Ask::Mend { span, slots, .. } => (span, slots),
            Ask::Survey { span, wrong, stray } => (span, wrong | stray),
        };
        let geometry = &self.nodes.geometry;
        let returned = if let Ask::Blocks { .. } = ask { slots.len() } else { 0 };
        if span >= geometry.spans()
            || !(slots & !geometry.children(NodeId::leaf(span))).is_empty()
            || returned > MAX_BLOCKS_PER_ASK
            || self.askers(asker.client).count() >= MAX_OPEN_ASKS
        {
            let refusal = "the request is outside the image or over a limit".to_owned();
            return self.answer(asker, Answer::Failed(refusal));
        }
        match ask {
            Ask::Blocks { .. } | Ask::Hashes { urgent: true, .. } => self.start_prefetch(now),
            // The profile knows better than a guess, which would only take the link from it.
            Ask::Mend { scope: Scope::Ahead, .. }
                if asker.client != prefetch::CLIENT && self.prefetch.is_under_way() =>
            {
                let left = slots.len() as u8;
                return self.answer(asker, Answer::Mended { repaired: 0, left, failure: None });
            }
            _ => {}
        }
        let job = Job {
            asker,
            ask,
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
        };
        self.proceed(now, job);
    }

    pub fn cancel(&mut self, asker: Asker) {
        if let Some(job) = self.parked.remove(&asker) {
            self.release(&job);
        }
    }

    pub fn disconnect(&mut self, client: ClientId) {
        let askers: Vec<_> = self.askers(client).collect();
        askers.into_iter().for_each(|asker| self.cancel(asker));
    }

    /// Call until it gives `None`, after every other call.
    pub fn next_fetch(&mut self, now: Instant) -> Option<Fetch> {
        self.fetcher.next_fetch(now)
    }

    /// Does a bounded amount of the mender's own work. Call at [`Mender::wake_at`], once all that
    /// has arrived has been reported.
    pub fn tick(&mut self, now: Instant) {
        self.prefetch_some(now);
        if self.reviewed_at.is_none_or(|at| now >= at + POLL / 2) {
            self.reviewed_at = Some(now);
            self.cancel_stalled_fetches(now);
            self.reassure_healers(now);
        }
    }

    pub fn wake_at(&self, now: Instant) -> Option<Instant> {
        self.fetcher.wake_at(now).into_iter().chain(self.prefetch.wake_at(now)).min()
    }

    /// Lets go of other images' files, and of the megabyte that repairs work in, since most disks
    /// need none for days. Call when there has been nothing to do for a while.
    pub fn rest(&mut self) {
        self.copies.let_go();
        // A block is asked of an origin only while the dictionary is there to unpack it.
        if self.fetcher.is_idle() {
            (self.scratch, self.unpacker) = (None, None);
            self.nodes.forget_dictionary();
        }
    }

    /// A healer that only waits for a slow link, or for its turn, must not give up.
    fn reassure_healers(&mut self, now: Instant) {
        if !self.fetcher.has_advanced(now) {
            return;
        }
        let mut last = None;
        for job in self.parked.values().filter(|job| job.urgency() == Urgency::Background) {
            if last.replace(job.asker.client) != Some(job.asker.client) {
                self.answers.push((job.asker, Answer::Fetched(job.fetched)));
            }
        }
    }

    /// Says who the next writes are for, which decides what they may displace.
    fn work_for(&self, now: Instant, urgency: Urgency) {
        let is_background = urgency == Urgency::Background;
        let priority = if is_background { Priority::Background } else { Priority::Guest };
        self.account.iter().for_each(|account| account.work_for(now, priority));
    }

    fn answer(&mut self, asker: Asker, answer: Answer) {
        match asker.client {
            prefetch::CLIENT => self.prefetch.inbox.push((asker.ticket, answer)),
            _ => self.answers.push((asker, answer)),
        }
    }

    fn askers(&self, client: ClientId) -> impl Iterator<Item = Asker> {
        let all = Asker { client, ticket: 0 }..=Asker { client, ticket: Ticket::MAX };
        self.parked.range(all).map(|(asker, _)| *asker)
    }

    fn record(&mut self, checkpoint: Checkpoint) -> io::Result<()> {
        match checkpoint {
            Checkpoint { pass: Pass::Survey, span: 0 } => {
                // An empty disk has nothing to save, and would only pay for the filter.
                self.needed = match self.copies.own.disk.next_data(0) {
                    u64::MAX => Needed::Unknown,
                    _ => Needed::start(self.nodes.geometry.blocks()),
                };
            }
            Checkpoint { pass: Pass::Survey, .. } => {}
            Checkpoint { pass: Pass::Fetch | Pass::Copy, .. } => self.needed.finish(),
            Checkpoint { pass: Pass::Whole, .. } => {
                let own = &self.copies.own;
                // Only now is what lies past the end, and what was saved, of no more use.
                if own.disk.size()? != self.nodes.geometry.size() {
                    own.disk.resize(self.nodes.geometry.size())?;
                }
                own.disk.sync()?;
                self.nodes.sync()?;
                let _ = own.cache.resize(0);
                self.needed = Needed::Unknown;
            }
        }
        self.journal.record(checkpoint)
    }

    /// Takes `job` as far as it can go now, and then parks or answers it.
    fn proceed(&mut self, now: Instant, mut job: Job) {
        self.work_for(now, job.urgency());
        let advanced = self.walk(now, &mut job).and_then(|arrived| match job.ask {
            _ if !arrived => Ok(false),
            Ask::Blocks { .. } | Ask::Mend { .. } => self.find_blocks(now, &mut job),
            _ => Ok(true),
        });
        match advanced {
            Ok(true) => self.finish(job),
            Ok(false) => self.park(job),
            Err(reason) => self.fail(job, reason),
        }
    }

    /// Walks toward the job's leaf. False if it has to wait for a node.
    fn walk(&mut self, now: Instant, job: &mut Job) -> Result<bool, String> {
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
            self.want(now, job, frame, Role::Blocked)?;
            for frame in self.companions(job, parent.as_deref(), id) {
                // The job does not depend on them, so their failure is not its own.
                let _ = self.want(now, job, frame, Role::Expecting);
            }
            return Ok(false);
        }
        Ok(true)
    }

    /// The frames that lie right after a missing node, and are worth the same request.
    fn companions(&mut self, job: &Job, parent: Option<&Node>, id: NodeId) -> Vec<Frame> {
        let Some(parent) = parent else {
            return self.nodes.missing_dictionary().into_iter().collect();
        };
        if !matches!(job.ask, Ask::Hashes { urgent: false, .. }) {
            return Vec::new();
        }
        (id.slot() + 1..FANOUT as usize)
            .filter_map(|slot| self.nodes.frame_of(Some(parent), id.parent().child(slot)))
            .filter(|frame| !self.nodes.is_stored(frame))
            .collect()
    }

    fn want(
        &mut self,
        now: Instant,
        job: &mut Job,
        frame: Frame,
        role: Role,
    ) -> Result<(), String> {
        self.fetcher.want(now, frame, job.urgency(), Waiter { asker: job.asker, role })?;
        job.frames.push(frame);
        Ok(())
    }

    fn release(&mut self, job: &Job) {
        for frame in &job.frames {
            self.fetcher.forget(frame, |waiter| waiter.asker == job.asker);
        }
    }

    fn park(&mut self, mut job: Job) {
        if let Some(reason) = self.fetcher.origins.outage().filter(|_| !job.knows_of_outage) {
            job.knows_of_outage = true;
            self.answer(job.asker, Answer::Waiting(reason.to_owned()));
        }
        self.parked.insert(job.asker, job);
    }

    fn fail(&mut self, job: Job, reason: String) {
        self.release(&job);
        self.answer(job.asker, Answer::Failed(reason));
    }

    fn finish(&mut self, mut job: Job) {
        self.release(&job);
        let answer = match job.ask {
            Ask::Hashes { .. } => {
                for (id, node) in self.nodes.geometry.path(job.span).zip(&job.path) {
                    if !node.index.stored().is_empty() {
                        let restored = self.nodes.restore(id, &node.hashes);
                        job.unstored = job.unstored.or(restored.err().map(|why| why.to_string()));
                        job.data.extend(node.hashes.0);
                    }
                }
                Answer::Data(job.data)
            }
            Ask::Survey { wrong, stray, .. } => {
                self.survey(&job, wrong, stray);
                Answer::Done
            }
            Ask::Mend { .. } => {
                let failure = job.failure.or(job.unstored.take());
                Answer::Mended { repaired: job.repaired, left: job.left, failure }
            }
            _ => {
                self.answers
                    .extend((job.fetched > 0).then_some((job.asker, Answer::Fetched(job.fetched))));
                Answer::Data(job.data)
            }
        };
        if let Some(reason) = job.unstored {
            self.answer(job.asker, Answer::Unstored(reason));
        }
        self.answer(job.asker, answer);
    }
}
