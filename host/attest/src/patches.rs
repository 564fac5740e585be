//! The live patches in a VM's event log.
//!
//! `patch` measures a manifest before any of its code enters the guest. `applied` says that the code is
//! known to run, and `revert` that it no longer is.

use std::collections::BTreeMap;

use rekindle_devices::tpm::attester::Violation;
use rekindle_format::{ImageRef, Manifest, Signed};

use crate::checker::PolicyChecker;
use crate::events::{Event, EventLog, RUN_PCR};

/// The events that lead from one set of patches in force to another.
pub(crate) fn changes(before: &[ImageRef], after: &[ImageRef]) -> Vec<Event> {
    let only = |key, these: &[ImageRef], others: &[ImageRef]| {
        let only = these.iter().filter(|patch| !others.contains(patch));
        Vec::from_iter(only.map(|patch| Event::new(RUN_PCR, key, patch)))
    };
    [only("revert", before, after), only("applied", after, before)].concat()
}

/// It fails unless the policy allows every patch that has been measured.
pub(crate) fn in_force(
    checker: &PolicyChecker,
    manifests: &[String],
    log: &EventLog,
) -> Result<Vec<ImageRef>, Violation> {
    let shown = manifests.iter().filter_map(|text| Signed::<Manifest>::parse(text.as_bytes()).ok());
    let mut shown = BTreeMap::from_iter(shown.map(|it| (it.id().to_string(), Some(it))));
    let mut measured = BTreeMap::new();
    let mut in_force = Vec::new();
    for (key, value) in log.entries() {
        match key {
            "patch" => {
                let missing = || Violation::new("the manifest of a measured patch is missing");
                // Each is checked once, however often it was applied.
                if let Some(signed) = shown.get_mut(value).ok_or_else(missing)?.take() {
                    let name = checker.patch(&signed)?;
                    measured.insert(name.to_string(), name);
                }
            }
            "applied" | "revert" => {
                in_force.retain(|patch| Some(patch) != measured.get(value));
                in_force.extend(measured.get(value).filter(|_| key == "applied").cloned());
            }
            _ => {}
        }
    }
    Ok(in_force)
}
