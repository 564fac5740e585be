//! The service patches that the guest's agent is to hold, and what it says of them.
//!
//! A report stands only while the agent answers the roll call. That is a new generation of the same
//! orders: the agent brings its reports up to date, and then reads them.

use std::time::{Duration, Instant};

use rekindle_format::ImageRef;
use rekindle_patch::orders::{self, Order, PatchId, REVISION, Report};
use rekindle_patch::resident::Resident;
use serde::{Deserialize, Serialize};

use super::{Listed, PatchState, VerifiedPatch};
use crate::error::{Error, ensure};

/// After so long without a word, the agent counts as gone.
pub const ROLL_CALL_TIMEOUT: Duration = Duration::from_secs(10);
const BETWEEN_ROLL_CALLS: Duration = Duration::from_secs(5);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Services {
    entries: Vec<Entry>,
    generation: u64,
    /// One has read the orders, and so may have acted on them.
    #[serde(rename = "has_agent")]
    has_had_agent: bool,
    #[serde(default)]
    revision: u32,
    /// The module patches processes as they start.
    #[serde(default)]
    is_preloading: bool,
    #[serde(default)]
    preloads_generation: u64,
    #[serde(skip)]
    roll_call: RollCall,
    /// The orders and the preloads as the guest reads them, once it has asked.
    #[serde(skip)]
    encoded: Vec<u8>,
    #[serde(skip)]
    encoded_preloads: Vec<u8>,
}

#[derive(Clone, Copy, Default)]
enum RollCall {
    #[default]
    Due,
    /// Since the call, or the agent's last sign of life.
    Open(Instant),
    Answered(Instant),
    Unanswered,
}

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    #[serde(rename = "fetched")]
    verified: VerifiedPatch,
    generation: u64,
    /// Otherwise it stays until the agent has taken it out.
    is_wanted: bool,
    report: Option<Report>,
    /// The version that it replaces, until the agent has done that.
    #[serde(default)]
    previous: Option<VerifiedPatch>,
    /// Meanwhile each process has one of the two, which is as good as this release.
    #[serde(default)]
    stands_for: Option<ImageRef>,
}

impl Entry {
    /// An agent that has failed at once has put back what was there before.
    fn has_rolled_back(&self) -> bool {
        self.report.as_ref().is_some_and(|report| report.error.is_some() && report.processes == 0)
    }

    fn for_new_processes(&self) -> Option<&VerifiedPatch> {
        let patch =
            if self.has_rolled_back() { self.previous.as_ref() } else { Some(&self.verified) };
        patch.filter(|_| self.is_wanted)
    }
}

impl Services {
    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn preloads_generation(&self) -> u64 {
        self.preloads_generation
    }

    pub fn has_agent(&self) -> bool {
        self.has_had_agent && !matches!(self.roll_call, RollCall::Unanswered)
    }

    /// An older agent might not find what the module has put in, and so could not take it out.
    pub fn is_preloading(&self) -> bool {
        self.is_preloading && self.revision >= REVISION
    }

    pub fn all(&self) -> impl Iterator<Item = &VerifiedPatch> {
        self.entries.iter().map(|entry| &entry.verified)
    }

    /// Returns the order's generation. It replaces another version of the patch for the same build.
    pub fn apply(&mut self, verified: VerifiedPatch) -> Result<u64, Error> {
        let is_leaving = |entry: &Entry| !entry.is_wanted && entry.verified.id == verified.id;
        let replaced = self.entries.iter().position(|it| verified.replaces(&it.verified));
        let stays = |&(index, it): &(usize, &Entry)| Some(index) != replaced && !is_leaving(it);
        let others = self.entries.iter().enumerate().filter(stays);
        verified.check_conflicts(others.map(|(_, entry)| &entry.verified))?;
        let is_new_kind = replaced.is_some() || verified.patch.has_indirect_sites();
        ensure!(
            !is_new_kind || !self.has_had_agent || self.revision >= REVISION,
            "the guest's rekindle-patcher is too old to replace a patch or an indirect function"
        );
        let is_busy = replaced.is_some_and(|index| self.entries[index].previous.is_some());
        ensure!(!is_busy, "the guest's agent is still replacing an earlier version");

        let replaced = replaced.map(|index| self.entries.remove(index));
        self.entries.retain(|entry| !is_leaving(entry));
        let stands_for = replaced.as_ref().and_then(|old| self.in_force(old));
        let previous = replaced.map(|old| old.verified);
        let generation = self.change();
        let report = None;
        self.entries.push(Entry {
            verified,
            generation,
            is_wanted: true,
            report,
            previous,
            stands_for,
        });
        Ok(generation)
    }

    pub fn revert(&mut self, id: &PatchId) -> u64 {
        let generation = self.change();
        self.entries.retain(|entry| self.has_had_agent || entry.verified.id != *id);
        for entry in self.entries.iter_mut().filter(|entry| entry.verified.id == *id) {
            entry.generation = generation;
            entry.is_wanted = false;
            entry.report = None;
        }
        generation
    }

    /// Of both the orders and the preloads.
    fn change(&mut self) -> u64 {
        self.encoded_preloads = Vec::new();
        self.preloads_generation = self.preloads_generation.wrapping_add(1);
        self.advance()
    }

    fn advance(&mut self) -> u64 {
        self.encoded = Vec::new();
        self.generation = self.generation.wrapping_add(1);
        self.generation
    }

    /// Whether the guest must be notified.
    pub fn call_roll(&mut self, now: Instant) -> bool {
        let may_call = self.has_agent() && !self.is_calling_roll();
        if may_call {
            self.roll_call = RollCall::Open(now);
            self.advance();
        }
        may_call
    }

    pub fn is_calling_roll(&self) -> bool {
        matches!(self.roll_call, RollCall::Open(_))
    }

    /// Calls the roll when that is due, and gives up on an agent that is silent while the guest runs.
    /// Returns whether the guest must be notified.
    pub fn tick(&mut self, now: Instant, is_running: bool) -> bool {
        match self.roll_call {
            RollCall::Open(_) if !is_running => self.roll_call = RollCall::Open(now),
            RollCall::Open(since) if now >= since + ROLL_CALL_TIMEOUT => {
                self.roll_call = RollCall::Unanswered;
            }
            RollCall::Open(_) | RollCall::Unanswered => {}
            RollCall::Answered(at) if now < at + BETWEEN_ROLL_CALLS => {}
            _ => return is_running && !self.entries.is_empty() && self.call_roll(now),
        }
        false
    }

    /// With their generation.
    pub fn read_orders(&mut self, offset: u64, limit: usize, now: Instant) -> (u64, Vec<u8>) {
        self.has_had_agent = true;
        if offset == 0 {
            self.roll_call = RollCall::Answered(now);
        }
        if self.encoded.is_empty() {
            let order = |Entry { verified, generation, is_wanted, previous, .. }| Order {
                id: verified.id,
                generation,
                is_wanted,
                patch: verified.patch,
                replaces: previous.map(|old| (old.id, old.patch)),
                is_preloaded: self.is_preloading(),
            };
            self.encoded = orders::encode(&Vec::from_iter(self.entries.iter().cloned().map(order)));
        }
        (self.generation, part(&self.encoded, offset, limit))
    }

    /// With their generation.
    pub fn read_preloads(&mut self, offset: u64, limit: usize) -> (u64, Vec<u8>) {
        if !std::mem::replace(&mut self.is_preloading, true) {
            self.change();
        }
        if self.encoded_preloads.is_empty() {
            let wanted = self.entries.iter().filter_map(Entry::for_new_processes);
            let wanted = wanted.filter(|_| self.is_preloading());
            let table =
                wanted.flat_map(|it| Resident { id: &it.id, patch: &it.patch }.to_preload());
            let table = Vec::from_iter(table);
            self.encoded_preloads = [&(table.len() as u64).to_le_bytes()[..], &table].concat();
        }
        (self.preloads_generation, part(&self.encoded_preloads, offset, limit))
    }

    /// One that answers no current order is dropped. Returns whether the guest must be notified.
    pub fn note(&mut self, report: Report, now: Instant) -> bool {
        if self.is_calling_roll() {
            self.roll_call = RollCall::Open(now);
        }
        let is_other_agent = report.generation == 0 || report.revision != self.revision;
        self.revision = report.revision;
        if report.generation == 0 {
            self.entries.iter_mut().for_each(|entry| entry.report = None);
        }
        let is_asked =
            |it: &Entry| (it.generation, it.verified.id) == (report.generation, report.id);
        let has_changed = self.entries.iter().position(is_asked).is_some_and(|index| {
            let entry = &mut self.entries[index];
            let had_rolled_back = entry.has_rolled_back();
            if report.error.is_none() {
                entry.previous = None;
                entry.stands_for = None;
            }
            let is_gone = !entry.is_wanted && report.error.is_none();
            entry.report = Some(report);
            let has_changed = is_gone || had_rolled_back != entry.has_rolled_back();
            is_gone.then(|| self.entries.remove(index));
            has_changed
        });
        (has_changed || is_other_agent).then(|| self.change()).is_some()
    }

    fn entry(&self, generation: u64) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.generation == generation)
    }

    pub fn is_unanswered(&self, generation: u64) -> bool {
        self.entry(generation).is_some_and(|entry| entry.report.is_none())
    }

    /// How many processes have the patch, once the wait for an order is over. An order to apply that has
    /// failed is taken back.
    pub fn conclude(&mut self, generation: u64) -> Result<u32, Error> {
        let Some(entry) = self.entry(generation) else { return Ok(0) };
        let why = match &entry.report {
            Some(Report { error: None, processes, .. }) => return Ok(*processes),
            Some(Report { error: Some(why), .. }) => format!("the guest's agent says: {why}"),
            None => "the guest's agent does not answer".to_owned(),
        };
        if entry.is_wanted {
            self.take_back(generation);
        }
        Err(Error::new(why))
    }

    /// Orders the opposite of an order to apply.
    pub fn take_back(&mut self, generation: u64) {
        let next = self.change();
        for entry in self.entries.iter_mut().filter(|entry| entry.generation == generation) {
            match &mut entry.previous {
                Some(previous) => std::mem::swap(previous, &mut entry.verified),
                None => entry.is_wanted = false,
            }
            entry.generation = next;
            entry.report = None;
        }
    }

    fn state_of(&self, entry: &Entry) -> PatchState {
        match &entry.report {
            _ if !entry.is_wanted => PatchState::Reverting,
            None => PatchState::Waiting,
            Some(report) if report.error.is_some() => PatchState::Failed,
            Some(_) if self.has_agent() => PatchState::Applied,
            Some(_) => PatchState::Unconfirmed,
        }
    }

    fn in_force(&self, entry: &Entry) -> Option<ImageRef> {
        match self.state_of(entry) {
            PatchState::Applied => Some(entry.verified.release.clone()),
            PatchState::Waiting | PatchState::Failed if self.has_agent() => {
                entry.stands_for.clone()
            }
            _ => None,
        }
    }

    pub fn list(&self) -> Vec<Listed> {
        let list = |entry: &Entry| {
            let report = entry.report.as_ref();
            let error = report.and_then(|report| report.error.clone());
            Listed {
                processes: Some(report.filter(|_| self.has_agent()).map(|it| it.processes)),
                in_force: self.in_force(entry),
                ..entry.verified.list(self.state_of(entry), error)
            }
        };
        self.entries.iter().map(list).collect()
    }
}

fn part(bytes: &[u8], offset: u64, limit: usize) -> Vec<u8> {
    let rest = bytes.get(offset as usize..).unwrap_or_default();
    rest[..rest.len().min(limit)].to_vec()
}
