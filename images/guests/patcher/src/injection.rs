//! Puts one patch into one process, takes one out, or does both while the process stands still.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use rekindle_patch::resident::{LABEL_MAGIC, Resident};
use rekindle_patch::{Indirect, JUMP, Part, Site, is_inside};

use crate::bindings;
use crate::process::{Process, number};
use crate::stopped::{self, StoppedThreads};

const MAX_TRIES: u32 = 100;
/// How far up a stack a signal's handler may have left the address that it interrupted.
const STACK_SEARCHED: u64 = 64 << 10;
/// Linux lets no process map anything lower.
const LOWEST_ADDRESS: u64 = 64 << 10;

/// Patches for one build.
pub struct Goal<'a> {
    pub wanted: Option<Resident<'a>>,
    pub unwanted: Vec<Resident<'a>>,
}

struct Injection<'a> {
    process: &'a Process,
    /// How far the target is from its linked addresses.
    bias: u64,
    goal: &'a Goal<'a>,
}

/// What each address is to hold.
type Plan = BTreeMap<u64, Vec<u8>>;

struct Edit {
    address: u64,
    old: Vec<u8>,
    new: Vec<u8>,
}

/// Whether anything had to change.
pub fn set(process: &Process, bias: u64, build_id: &[u8], goal: &Goal) -> io::Result<bool> {
    // A fork has the patch already, and is not disturbed. Nor is what the module has patched.
    if (Injection { process, bias, goal }).edits()?.is_some_and(|edits| edits.is_empty()) {
        return Ok(false);
    }
    for attempt in 0..MAX_TRIES {
        let operate = |stopped: &StoppedThreads| {
            if !process.is_current() {
                return Err(io::Error::other("it has started another program"));
            }
            // Its mappings may have changed until now.
            let process = Process::open(process.pid)?;
            let is_loaded = process.copies_of(build_id).contains(&bias);
            let injection = Injection { process: &process, bias, goal };
            if is_loaded { injection.operate(stopped) } else { Ok(true) }
        };
        if stopped::with(process.pid, operate)? {
            return Ok(true);
        }
        std::thread::sleep(Duration::from_micros(100) * attempt);
    }
    Err(io::Error::other("a thread stays in the bytes that are to be replaced"))
}

fn original(site: &Site) -> Vec<u8> {
    site.expected.map(Option::unwrap_or_default).into()
}

impl Injection<'_> {
    /// False if a thread is in the way.
    fn operate(&self, stopped: &StoppedThreads) -> io::Result<bool> {
        if self.is_any_thread_inside(stopped)? {
            return Ok(false);
        }
        let edits = match (self.edits()?, self.goal.wanted) {
            (None, Some(wanted)) => self.edits_with(Some(self.load(stopped, wanted)?))?,
            (edits, _) => edits,
        };
        let edits = edits.unwrap_or_default();
        let written = edits.iter().try_for_each(|it| self.process.write(it.address, &it.new));
        if written.is_err() {
            edits.iter().for_each(|it| _ = self.process.write(it.address, &it.old));
        }
        written.map(|()| true)
    }

    fn address_of(&self, site: &Site) -> u64 {
        self.bias.wrapping_add(site.symbol).wrapping_add(site.skip.into())
    }

    fn is_any_thread_inside(&self, stopped: &StoppedThreads) -> io::Result<bool> {
        let sites = self.goal.wanted.iter().flat_map(|wanted| &wanted.patch.sites);
        let sites = sites.filter(|site| !site.is_one_instruction);
        let sites = Vec::from_iter(sites.map(|site| self.address_of(site)));
        let is_cut = |address| sites.iter().any(|&site| is_inside(site, address));
        Ok(stopped.registers()?.iter().any(|thread| {
            let start = thread.rsp / 8 * 8;
            let size = self.process.mapping_at(start).map_or(0, |stack| stack.range.end - start);
            let stack = self.process.read(start, size.min(STACK_SEARCHED) as usize);
            let stack = stack.unwrap_or_default();
            is_cut(thread.rip)
                || stack.as_chunks().0.iter().any(|it| is_cut(u64::from_le_bytes(*it)))
        }))
    }

    /// A library that was loaded several times at one place may have left several.
    fn areas(&self, resident: Resident) -> impl Iterator<Item = u64> {
        let label = resident.label(self.bias);
        let mappings = self.process.mappings.iter().filter(|it| it.is_code && it.name.is_empty());
        let starts = mappings.map(|mapping| mapping.range.start);
        starts.filter(move |&at| self.process.read(at, label.len()).is_ok_and(|it| it == label))
    }

    /// `None` if the wanted patch must first be loaded.
    fn edits(&self) -> io::Result<Option<Vec<Edit>>> {
        let Some(wanted) = self.goal.wanted else { return self.edits_with(None) };
        let is_in_use = |&area: &u64| {
            let first = wanted.link(area, self.bias).ok().map(|linked| linked.jumps[0]);
            first.is_some_and(|(at, jump)| self.process.read(at, JUMP).is_ok_and(|it| it == jump))
        };
        self.edits_with(self.areas(wanted).max_by_key(is_in_use))
    }

    /// `area` is that of the wanted patch.
    fn edits_with(&self, area: Option<u64>) -> io::Result<Option<Vec<Edit>>> {
        let mut plan = Plan::new();
        for &unwanted in &self.goal.unwanted {
            self.areas(unwanted).try_for_each(|area| self.take_out(unwanted, area, &mut plan))?;
        }
        match (self.goal.wanted, area) {
            (Some(wanted), Some(area)) => self.put_in(wanted, area, &mut plan)?,
            (Some(wanted), None) => {
                let mut sites = wanted.patch.sites.iter();
                return sites.try_for_each(|site| self.check(site, &plan)).map(|()| None);
            }
            (None, _) => {}
        }
        let mut edits = Vec::new();
        for (address, new) in plan {
            let old = self.process.read(address, new.len())?;
            edits.extend((old != new).then_some(Edit { address, old, new }));
        }
        Ok(Some(edits))
    }

    /// Whether the function is as it was built, or is about to be again.
    fn check(&self, site: &Site, plan: &Plan) -> io::Result<()> {
        let address = self.address_of(site);
        match plan.contains_key(&address) || self.process.read(address, JUMP)? == original(site) {
            true => Ok(()),
            false => Err(io::Error::other(format!("{} has been changed already", site.function))),
        }
    }

    fn take_out(&self, resident: Resident, area: u64, plan: &mut Plan) -> io::Result<()> {
        let jumps = resident.link(area, self.bias).map_err(io::Error::other)?.jumps;
        for (site, (address, jump)) in resident.patch.sites.iter().zip(jumps) {
            if self.process.read(address, JUMP)? == jump {
                plan.insert(address, original(site));
                plan.extend(site.indirect.iter().map(|it| aim(resident, area, it, it.fallback)));
            }
        }
        Ok(())
    }

    fn put_in(&self, resident: Resident, area: u64, plan: &mut Plan) -> io::Result<()> {
        let jumps = resident.link(area, self.bias).map_err(io::Error::other)?.jumps;
        for (site, (address, jump)) in resident.patch.sites.iter().zip(jumps) {
            // Then all that has been bound since leads to the patch.
            if self.process.read(address, JUMP)? == jump {
                continue;
            }
            self.check(site, plan)?;
            plan.insert(address, jump.into());
            if let Some(indirect) = &site.indirect {
                let thunk = area + resident.offset(Part::Code) + u64::from(indirect.thunk);
                let slots = self.bound_slots(site, indirect)?;
                plan.extend(slots.into_iter().map(|slot| (slot, thunk.to_le_bytes().into())));
                plan.extend([aim(resident, area, indirect, indirect.replacement)]);
            }
        }
        Ok(())
    }

    /// Those that hold what the site's resolver has chosen, or what an earlier patch of it has.
    fn bound_slots(&self, site: &Site, indirect: &Indirect) -> io::Result<Vec<u64>> {
        let process = self.process;
        let resolver = self.bias.wrapping_add(site.symbol);
        let target = process.mapping_at(resolver).map(|mapping| &mapping.name);
        let is_bound = |slot: &u64| {
            let value = process.read(*slot, 8).ok().map(|bytes| number(&bytes, 0, 8));
            value.and_then(|value| process.mapping_at(value)).is_some_and(|mapping| {
                let label = || process.read(mapping.range.start, LABEL_MAGIC.len());
                let is_a_patch = || label().is_ok_and(|label| label == LABEL_MAGIC);
                mapping.is_code && (Some(&mapping.name) == target || is_a_patch())
            })
        };
        let own = indirect.own_slots.iter().map(|slot| self.bias.wrapping_add(*slot));
        let named = bindings::slots(process, &indirect.names, resolver)?;
        Ok(own.chain(named).filter(is_bound).collect())
    }

    /// Returns where, which is in the nearest gap below the target: a heap may grow above it.
    fn load(&self, stopped: &StoppedThreads, resident: Resident) -> io::Result<u64> {
        let process = self.process;
        let size = resident.size();
        let data = resident.offset(Part::Data);
        let site = resident.patch.sites.iter().map(|it| self.address_of(it)).min().unwrap_or(0);
        let ends =
            [LOWEST_ADDRESS].into_iter().chain(process.mappings.iter().map(|it| it.range.end));
        let gaps = ends.zip(process.mappings.iter().map(|it| it.range.start));
        let gap =
            gaps.filter(|&(start, end)| end <= site && end.saturating_sub(start) >= size).last();
        let area =
            gap.ok_or_else(|| io::Error::other("it has no room near the function"))?.1 - size;
        let linked = resident.link(area, self.bias).map_err(io::Error::other)?;

        let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE) as u64;
        let parts = [(area + data, size - data, libc::PROT_WRITE), (area, data, libc::PROT_EXEC)];
        for (address, size, access) in parts {
            let arguments = [address, size, (libc::PROT_READ | access) as u64, flags, u64::MAX, 0];
            if stopped.call(process, libc::SYS_mmap, arguments)? != address {
                return Err(io::Error::other("the kernel has mapped the patch elsewhere"));
            }
        }
        process.write(area + resident.offset(Part::Code), &linked.code)?;
        process.write(area + data, &linked.data)?;
        // Last, so that a labelled patch is whole.
        process.write(area, &resident.label(self.bias)).map(|()| area)
    }
}

/// The write that makes an indirect function's thunk lead to that place in the patch's code.
fn aim(resident: Resident, area: u64, indirect: &Indirect, to: u32) -> (u64, Vec<u8>) {
    let slot = area + resident.offset(Part::Data) + u64::from(indirect.slot);
    let to = area + resident.offset(Part::Code) + u64::from(to);
    (slot, to.to_le_bytes().into())
}
