//! A VM's patches as the API lists them, and as the metrics count them.

use std::sync::Mutex;

use rekindle_devices::counters::Report;
use rekindle_format::ImageRef;
use serde::Serialize;
use serde_json::{Value, json};

use crate::sync::lock;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PatchState {
    Applied,
    /// The guest has overwritten it.
    Undone,
    /// The agent that reported it as applied no longer answers.
    Unconfirmed,
    Waiting,
    Reverting,
    Failed,
}

#[derive(Debug, Serialize)]
pub struct Listed {
    pub name: ImageRef,
    pub kind: &'static str,
    pub functions: Vec<String>,
    pub state: PatchState,
    pub error: Option<String>,
    /// A service patch has the field even while nobody knows the number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub processes: Option<Option<u32>>,
    /// The release whose code is known to run in its place.
    #[serde(skip)]
    pub in_force: Option<ImageRef>,
}

/// How many patches were in each state at the last look.
#[derive(Default)]
pub struct PatchCounts(Mutex<Vec<PatchState>>);

impl PatchCounts {
    pub fn set(&self, patches: &[Listed]) {
        *lock(&self.0) = patches.iter().map(|patch| patch.state).collect();
    }
}

impl Report for PatchCounts {
    fn report(&self) -> Value {
        let states = lock(&self.0);
        let count = |state| states.iter().filter(|it| **it == state).count();
        json!({
            "applied": count(PatchState::Applied),
            "undone": count(PatchState::Undone),
            "unconfirmed": count(PatchState::Unconfirmed),
            "waiting": count(PatchState::Waiting),
            "reverting": count(PatchState::Reverting),
            "failed": count(PatchState::Failed),
        })
    }
}
