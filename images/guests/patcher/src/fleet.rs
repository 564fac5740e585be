//! Brings all processes in line with one order, and keeps them so.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use rekindle_patch::orders::{Order, Report};
use rekindle_patch::resident::Resident;

use crate::injection::{self, Goal};
use crate::process::{self, MapsStamp, Process};

/// A process may fork before its turn. Forks that are still missed after these are caught next time.
const MAX_PASSES: usize = 16;

#[derive(Clone, PartialEq)]
enum Verdict {
    /// It never runs a program, so it is not looked at again.
    KernelThread,
    Lacks,
    Has,
    Failed(String),
}

#[derive(Default)]
pub struct Fleet {
    known: BTreeMap<i32, (Option<MapsStamp>, Verdict)>,
    has_begun: bool,
    /// Why the order could not be carried out at first. It is not tried again.
    refusal: Option<String>,
}

impl Fleet {
    /// At first, all processes get a patch or none does. One that fails later is only reported.
    pub fn carry_out(&mut self, order: &Order) -> Report {
        if self.refusal.is_none() {
            let new = Resident { id: &order.id, patch: &order.patch };
            let old = order.replaces.as_ref().map(|(id, patch)| Resident { id, patch });
            let goal = match order.is_wanted {
                true => Goal { wanted: Some(new), unwanted: Vec::from_iter(old) },
                false => {
                    Goal { wanted: None, unwanted: Vec::from_iter(old.into_iter().chain([new])) }
                }
            };
            let mut error = self.settle(order, &goal);
            if !self.has_begun && order.is_wanted && error.is_some() {
                self.known.clear();
                self.settle(order, &Goal { wanted: old, unwanted: vec![new] });
                self.known.clear();
                self.refusal = error.take();
            }
            self.has_begun = true;
            return self.report(order, error);
        }
        self.report(order, None)
    }

    fn report(&self, order: &Order, error: Option<String>) -> Report {
        let processes = self.known.values().filter(|(_, it)| *it == Verdict::Has).count() as u32;
        let error = error.or(self.refusal.clone());
        Report {
            id: order.id,
            generation: order.generation,
            processes,
            error,
            ..Report::greeting()
        }
    }

    /// Returns the first failure.
    fn settle(&mut self, order: &Order, goal: &Goal) -> Option<String> {
        for _ in 0..MAX_PASSES {
            match process::all() {
                Ok(all) if self.pass(&all, order, goal) => {}
                Ok(_) => break,
                Err(why) => return Some(format!("cannot list the processes: {why}")),
            }
        }
        self.known.iter().find_map(|(pid, (_, verdict))| match verdict {
            Verdict::Failed(why) => Some(format!("process {pid}: {why}")),
            _ => None,
        })
    }

    /// Whether it changed any.
    fn pass(&mut self, all: &BTreeSet<i32>, order: &Order, goal: &Goal) -> bool {
        self.known.retain(|pid, _| all.contains(pid));
        let mut has_changed = false;
        for &pid in all {
            let known = self.known.get(&pid);
            if known.is_some_and(|(_, verdict)| *verdict == Verdict::KernelThread) {
                continue;
            }
            let Ok(stamp) = process::stamp(pid) else {
                self.known.remove(&pid);
                continue;
            };
            if known.is_some_and(|(old, _)| *old == stamp) {
                continue;
            }
            let verdict = match stamp.map(|_| treat(pid, order, goal, &mut has_changed)) {
                None => Verdict::KernelThread,
                Some(Ok(Some(verdict))) => verdict,
                // It has not ended or run another program meanwhile, so the failure stands.
                Some(Err(why)) if process::stamp(pid).is_ok_and(|now| is_same(now, stamp)) => {
                    Verdict::Failed(why.to_string())
                }
                Some(_) => {
                    self.known.remove(&pid);
                    continue;
                }
            };
            self.known.insert(pid, (stamp, verdict));
        }
        has_changed
    }
}

fn is_same(one: Option<MapsStamp>, other: Option<MapsStamp>) -> bool {
    one.map(|it| it.program) == other.map(|it| it.program)
}

/// `None` while the target is still being loaded.
fn treat(pid: i32, order: &Order, goal: &Goal, changed: &mut bool) -> io::Result<Option<Verdict>> {
    let process = Process::open(pid)?;
    let copies = process.copies_of(&order.patch.build_id);
    for &bias in &copies {
        if !order.patch.sites.iter().all(|site| process.is_code(bias.wrapping_add(site.symbol))) {
            return Ok(None);
        }
        *changed |= injection::set(&process, bias, &order.patch.build_id, goal)?;
    }
    Ok(Some(if goal.wanted.is_some() && !copies.is_empty() {
        Verdict::Has
    } else {
        Verdict::Lacks
    }))
}
