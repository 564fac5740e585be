//! The service patches that the guest's agent is to hold, and what it says of them.

use rekindle_patch::orders::{self, Order, PatchId, Report};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::VerifiedPatch;
use crate::error::{Context, Error, ensure};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Services {
    entries: Vec<Entry>,
    generation: u64,
    pub has_agent: bool,
    /// The orders as the guest reads them, once it has asked.
    #[serde(skip)]
    encoded: Vec<u8>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    #[serde(rename = "fetched")]
    verified: VerifiedPatch,
    generation: u64,
    /// Otherwise it stays until the agent has taken it out.
    is_wanted: bool,
    report: Option<Report>,
}

impl Services {
    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn all(&self) -> impl Iterator<Item = &VerifiedPatch> {
        self.entries.iter().map(|entry| &entry.verified)
    }

    /// Returns the order's generation.
    pub fn apply(&mut self, verified: VerifiedPatch) -> Result<u64, Error> {
        let stays = |entry: &Entry| entry.is_wanted || entry.verified.id != verified.id;
        verified
            .check_conflicts(self.entries.iter().filter(|it| stays(it)).map(|it| &it.verified))?;
        self.entries.retain(stays);
        let generation = self.advance();
        self.entries.push(Entry { verified, generation, is_wanted: true, report: None });
        Ok(generation)
    }

    pub fn revert(&mut self, id: &PatchId) -> u64 {
        let generation = self.advance();
        // No agent has seen it.
        self.entries.retain(|entry| self.has_agent || entry.verified.id != *id);
        for entry in self.entries.iter_mut().filter(|entry| entry.verified.id == *id) {
            entry.generation = generation;
            entry.is_wanted = false;
            entry.report = None;
        }
        generation
    }

    fn advance(&mut self) -> u64 {
        self.encoded = Vec::new();
        self.generation = self.generation.wrapping_add(1);
        self.generation
    }

    /// With their generation.
    pub fn read_orders(&mut self, offset: u64, limit: usize) -> (u64, Vec<u8>) {
        self.has_agent = true;
        if self.encoded.is_empty() {
            let order = |Entry { verified, generation, is_wanted, .. }| Order {
                id: verified.id,
                generation,
                is_wanted,
                patch: verified.patch,
            };
            self.encoded = orders::encode(&Vec::from_iter(self.entries.iter().cloned().map(order)));
        }
        let rest = self.encoded.get(offset as usize..).unwrap_or_default();
        (self.generation, rest[..rest.len().min(limit)].to_vec())
    }

    /// One that answers no current order is dropped.
    pub fn note(&mut self, report: Report) {
        let is_asked =
            |it: &Entry| (it.generation, it.verified.id) == (report.generation, report.id);
        let Some(index) = self.entries.iter().position(is_asked) else { return };
        if self.entries[index].is_wanted || report.error.is_some() {
            self.entries[index].report = Some(report);
        } else {
            self.entries.remove(index);
            self.advance();
        }
    }

    fn entry(&self, generation: u64) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.generation == generation)
    }

    pub fn is_unanswered(&self, generation: u64) -> bool {
        self.entry(generation).is_some_and(|entry| entry.report.is_none())
    }

    /// How many processes have the patch, once the wait for an order is over. An order to apply that has
    /// not succeeded is taken back.
    pub fn conclude(&mut self, generation: u64) -> Result<u32, Error> {
        let Some(entry) = self.entry(generation) else { return Ok(0) };
        let id = entry.verified.id;
        let is_wanted = entry.is_wanted;
        let judge = || {
            let report = entry.report.as_ref();
            let report = report.context("the guest's agent does not answer")?;
            if let Some(why) = &report.error {
                return Err(Error::new(format!("the guest's agent says: {why}")));
            }
            ensure!(report.processes > 0, "it is for another build: no process has its build ID");
            Ok(report.processes)
        };
        judge().inspect_err(|_| _ = is_wanted.then(|| self.revert(&id)))
    }

    pub fn describe(&self) -> Vec<Value> {
        let describe = |Entry { verified, is_wanted, report, .. }: &Entry| {
            let error = report.as_ref().and_then(|report| report.error.as_deref());
            let state = match (is_wanted, report) {
                (false, _) => "reverting",
                (true, None) => "waiting",
                (true, Some(_)) if error.is_some() => "failed",
                (true, Some(_)) => "applied",
            };
            let mut value = verified.describe(state, error);
            value["processes"] = report.as_ref().map(|report| report.processes).into();
            value
        };
        self.entries.iter().map(describe).collect()
    }
}
