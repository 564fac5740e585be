//! One run of the healer over a disk: it finds what is wrong, and has the daemon repair it.
//!
//! The run makes the passes of [`Pass`] in order, a span at a time, and each pass skips the spans
//! that are known to be sound. A span that cannot be repaired does not stop the others.

mod damage_map;
mod scan;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rekindle_format::{BLOCK_BYTES, Digest, FANOUT, Geometry};

use self::damage_map::DamageMap;
use crate::protocol::{
    Checkpoint, ClientMessage, HealState, HealStatus, Pass, Request, RequestId, Response, Scope,
};
use crate::{BlockBuffer, ImageFiles, Leaf, Tree};

/// Enough to keep a long link full.
const MAX_OPEN: usize = 16;
/// While the guest is busy: so many requests at once, and so long between two spans.
const MAX_OPEN_WHILE_BUSY: usize = 2;
const PAUSE_WHILE_BUSY: Duration = Duration::from_millis(20);
/// For a guest that reads flat out, the pause grows with its requests per second, up to a limit.
const PAUSE_PER_REQUEST_RATE: Duration = Duration::from_micros(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(400);
const SPANS_PER_THREAD: usize = 32;
const RECORD_EVERY: Duration = Duration::from_millis(200);
/// A run that someone waits for stops after so many failures in a row.
const HOPELESS_FAILURES: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    /// Count the wrong blocks, and change nothing.
    Check,
    /// Look at every block, and repair the wrong ones.
    Heal,
    /// The same, from where the last healer of this disk stopped.
    Resume,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct HealerSettings {
    /// Bytes repaired per second.
    pub rate: Option<u64>,
    /// How long to go on with no sign of progress; for ever if `None`.
    pub timeout: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// There is more to do at once.
    Again,
    /// Nothing to do until an answer comes, or until the given time.
    Wait(Option<Instant>),
    Finished(Result<(), String>),
}

pub struct Healer {
    files: ImageFiles,
    tree: Tree,
    goal: Goal,
    settings: HealerSettings,
    /// The pass, and the next span in it.
    at: Checkpoint,
    damage_map: DamageMap,
    open: BTreeMap<RequestId, Request>,
    last_request_id: RequestId,
    /// The first span that this pass could not deal with, and why.
    failure: Option<(u64, String)>,
    failures_in_a_row: u32,
    outcome: Option<Result<(), String>>,
    waiting_for: Option<String>,
    last_response: Instant,
    last_span: Instant,
    last_record: Instant,
    /// The rate limit allows no repair before this.
    paid_until: Instant,
    /// One for each thread.
    scratches: Vec<BlockBuffer>,
    /// What the helpers have found in the spans just after the cursor.
    ahead: BTreeMap<u64, scan::ScanResult>,
    /// The guest's requests per second, as the caller last saw them.
    pub guest_rate: u32,
    /// For the daemon; the caller empties it after each call.
    pub outbox: Vec<ClientMessage>,
}

impl Healer {
    pub fn new(
        now: Instant,
        geometry: Geometry,
        root_hash: Digest,
        files: ImageFiles,
        goal: Goal,
        settings: HealerSettings,
    ) -> Self {
        let mut healer = Self {
            files,
            damage_map: DamageMap::new(&geometry),
            tree: Tree::new(geometry, root_hash, 1),
            goal,
            settings,
            at: Checkpoint::default(),
            open: BTreeMap::new(),
            last_request_id: 0,
            failure: None,
            failures_in_a_row: 0,
            outcome: None,
            waiting_for: None,
            last_response: now,
            last_span: now,
            last_record: now,
            paid_until: now,
            scratches: vec![BlockBuffer::new(FANOUT as usize)],
            ahead: BTreeMap::new(),
            guest_rate: 0,
            outbox: Vec::new(),
        };
        match goal {
            Goal::Resume => healer.send(now, Request::Recall),
            Goal::Heal | Goal::Check => healer.record(now),
        }
        healer
    }

    /// Lets it look over the disk with so many more threads, which live within one step.
    pub fn add_helpers(&mut self, count: usize) {
        self.scratches.extend((0..count).map(|_| BlockBuffer::new(FANOUT as usize)));
    }

    pub fn progress(&self) -> HealStatus {
        HealStatus {
            state: if self.at.pass == Pass::Survey {
                HealState::Checking
            } else {
                HealState::Healing
            },
            waiting_for: self.waiting_for.clone(),
            ..self.damage_map.totals.clone()
        }
    }

    /// Does at most one span's work, or with helpers a few milliseconds' for each.
    pub fn step(&mut self, now: Instant, guest_is_busy: bool) -> Step {
        let give_up_at = self.settings.timeout.map(|timeout| self.last_response + timeout);
        if !self.open.is_empty() && give_up_at.is_some_and(|limit| now >= limit) {
            let reason = self.waiting_for.as_deref().unwrap_or("no answer came");
            let timeout = self.settings.timeout.unwrap_or_default();
            self.outcome = Some(Err(format!("gave up after {timeout:?}: {reason}")));
        }
        if let Some(outcome) = &self.outcome {
            return Step::Finished(outcome.clone());
        }
        self.at.span = self.damage_map.next_suspect(self.at.span);
        let pass_is_over = self.at.span == self.tree.geometry().spans();
        let most_open = if guest_is_busy { MAX_OPEN_WHILE_BUSY } else { MAX_OPEN };
        let blocked = |request: &Request| {
            matches!(request, Request::Hashes { .. } | Request::Recall) || pass_is_over
        };
        if self.open.len() >= most_open || self.open.values().any(blocked) {
            return Step::Wait(give_up_at);
        }
        if pass_is_over {
            self.next_pass(now);
            return Step::Again;
        }
        let pause =
            (PAUSE_PER_REQUEST_RATE * self.guest_rate).clamp(PAUSE_WHILE_BUSY, LONGEST_PAUSE);
        let pause = if guest_is_busy { pause } else { Duration::ZERO };
        let start_at = self.paid_until.max(self.last_span + pause);
        if now < start_at {
            return Step::Wait(Some(start_at));
        }
        self.last_span = now;
        // A record at the very start says that a survey begins, so it is made only once.
        if now >= self.last_record + RECORD_EVERY && self.checkpoint() != Checkpoint::default() {
            self.record(now);
        }
        match self.tree.load(self.at.span, &*self.files.tree) {
            Some(leaf) => self.visit(now, &leaf),
            None => self.send(now, Request::Hashes { span: self.at.span, urgent: false }),
        }
        Step::Again
    }

    pub fn handle_response(&mut self, now: Instant, request_id: RequestId, response: Response) {
        match response {
            Response::Waiting(reason) => return self.waiting_for = Some(reason),
            Response::Fetched(_) => return self.last_response = now,
            _ => {}
        }
        let Some(request) = response.is_final().then(|| self.open.remove(&request_id)).flatten()
        else {
            return;
        };
        self.last_response = now;
        if matches!(request, Request::Hashes { .. } | Request::Repair { .. }) {
            self.waiting_for = None;
        }
        match (request, response) {
            (Request::Recall, Response::Checkpoint(checkpoint)) => self.resume(now, checkpoint),
            (Request::Record(Checkpoint { pass: Pass::Whole, .. }), Response::Done) => {
                self.outcome = Some(Ok(()));
            }
            (Request::Record(_) | Request::Survey { .. }, Response::Done) => {}
            (Request::Hashes { span, .. }, response) => {
                let leaf = match response {
                    Response::Data(path) => self.tree.accept(span, &path).ok_or_else(nonsense),
                    Response::Failed(reason) => Err(reason),
                    _ => Err(nonsense()),
                };
                match leaf {
                    Ok(leaf) => self.visit(now, &leaf),
                    Err(reason) => {
                        self.at.span = span + 1;
                        self.fail(span, reason);
                    }
                }
            }
            (Request::Repair { span, .. }, Response::Repaired { repaired, left, failure }) => {
                self.damage_map.set(span, left);
                let refund = self.price(left.into());
                self.paid_until = self.paid_until.checked_sub(refund).unwrap_or(now);
                if repaired > 0 {
                    self.failures_in_a_row = 0;
                }
                if let Some(reason) = failure {
                    self.fail(span, reason);
                }
            }
            (
                Request::Repair { span, .. } | Request::Survey { span, .. },
                Response::Failed(reason),
            ) => {
                self.fail(span, reason);
            }
            (_, Response::Failed(reason)) => self.outcome = Some(Err(reason)),
            _ => self.outcome = Some(Err(nonsense())),
        }
    }

    fn resume(&mut self, now: Instant, checkpoint: Checkpoint) {
        let spans = self.tree.geometry().spans();
        self.at = Checkpoint { span: checkpoint.span.min(spans), ..checkpoint };
        match checkpoint.pass {
            Pass::Survey | Pass::Fetch => self.record(now),
            Pass::Copy => (0..self.at.span).for_each(|span| self.damage_map.set(span, 0)),
            Pass::Whole => {
                (0..spans).for_each(|span| self.damage_map.set(span, 0));
                self.outcome = Some(Ok(()));
            }
        }
    }

    /// Checks the span at the cursor, asks for what this pass does about it, and moves on.
    fn visit(&mut self, now: Instant, leaf: &Leaf) {
        let span = self.at.span;
        let end = scan::untouched_zeros_end(&*self.files.disk, span, leaf);
        if end > span {
            (span..end).for_each(|span| self.damage_map.set(span, 0));
            self.at.span = end;
            return;
        }
        let scan::ScanResult { wrong, stray } = self.scan(span, leaf);
        self.damage_map.set(span, wrong.len() as u8);
        self.at.span += 1;
        let scope = match self.at.pass {
            _ if self.goal == Goal::Check => return,
            Pass::Survey => return self.send(now, Request::Survey { span, wrong, stray }),
            _ if wrong.is_empty() => return,
            Pass::Fetch => Scope::Remote,
            Pass::Copy | Pass::Whole => Scope::All,
        };
        self.paid_until = self.paid_until.max(now) + self.price(wrong.len() as u64);
        self.send(now, Request::Repair { span, slots: wrong, scope });
    }

    fn scan(&mut self, span: u64, leaf: &Leaf) -> scan::ScanResult {
        let disk = &*self.files.disk;
        // The other passes change the disk as they go, and wait for the daemon rather than for this.
        if self.scratches.len() > 1
            && self.at.pass == Pass::Survey
            && !self.ahead.contains_key(&span)
        {
            let known = (span..self.tree.geometry().spans())
                .take(SPANS_PER_THREAD * self.scratches.len())
                .map_while(|span| Some((span, self.tree.load(span, &*self.files.tree)?)));
            let spans: Vec<_> = known.collect();
            let found = scan::scan_all(disk, self.tree.geometry(), &spans, &mut self.scratches);
            self.ahead = found.into_iter().collect();
        }
        self.ahead.remove(&span).unwrap_or_else(|| {
            scan::scan(disk, self.tree.geometry(), span, leaf, &mut self.scratches[0])
        })
    }

    fn next_pass(&mut self, now: Instant) {
        self.ahead.clear();
        let failure = self.failure.take().map(|(_, reason)| reason);
        let pass = match self.at.pass {
            Pass::Survey if self.goal != Goal::Check => Pass::Fetch,
            Pass::Fetch => Pass::Copy,
            Pass::Copy if failure.is_none() => Pass::Whole,
            _ => return self.outcome = Some(failure.map_or(Ok(()), Err)),
        };
        self.at = Checkpoint { pass, span: 0 };
        self.record(now);
    }

    fn record(&mut self, now: Instant) {
        if self.goal != Goal::Check {
            self.last_record = now;
            self.send(now, Request::Record(self.checkpoint()));
        }
    }

    fn checkpoint(&self) -> Checkpoint {
        let unfinished = self.open.values().filter_map(|request| match request {
            Request::Repair { span, .. } | Request::Survey { span, .. } => Some(*span),
            _ => None,
        });
        let failed = self.failure.as_ref().map(|(span, _)| *span);
        let span = unfinished.chain(failed).fold(self.at.span, u64::min);
        Checkpoint { span, ..self.at }
    }

    fn fail(&mut self, span: u64, reason: String) {
        self.failures_in_a_row += 1;
        if self.settings.timeout.is_some() && self.failures_in_a_row >= HOPELESS_FAILURES {
            self.outcome = Some(Err(reason));
        } else if self.failure.as_ref().is_none_or(|(first, _)| span < *first) {
            self.failure = Some((span, reason));
        }
    }

    /// How long the rate limit makes this many blocks take.
    fn price(&self, blocks: u64) -> Duration {
        let nanos = |rate: u64| blocks * BLOCK_BYTES * 1_000_000_000 / rate.max(1);
        Duration::from_nanos(self.settings.rate.map_or(0, nanos))
    }

    fn send(&mut self, now: Instant, request: Request) {
        if self.open.is_empty() {
            self.last_response = now;
        }
        self.last_request_id += 1;
        self.open.insert(self.last_request_id, request);
        self.outbox.push(ClientMessage::Request(self.last_request_id, request));
    }
}

fn nonsense() -> String {
    "the daemon's answer makes no sense".to_owned()
}
