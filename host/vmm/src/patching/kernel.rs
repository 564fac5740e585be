//! Applies and reverts kernel patches, all of one or none.
//!
//! Code goes into the module's memory while the guest runs, since nothing leads there yet. The pause is
//! only for the jumps. A task may sleep inside a patch long after its revert, so its memory is never
//! given to another; the same patch gets the same place again, with its data as it was left.

use std::time::{Duration, Instant};

use rekindle_devices::virtio::GuestRam;
use rekindle_kernel::Moves;
use rekindle_patch::orders::PatchId;
use rekindle_patch::{ALIGNMENT, JUMP, Linked, Places, Target, is_inside};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use vm_memory::Bytes;

use super::offer::Area;
use super::{Fetched, Offer, Position};
use crate::error::{Context, Error, ensure};

const MAX_PAUSES: u32 = 50;
const TRAP: u8 = 0xcc;

pub trait Processors {
    /// Runs `work` while no vCPU does.
    fn while_paused<T>(&self, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error>;

    /// Within [`Self::while_paused`].
    fn positions(&self, with_stacks: bool) -> Result<Vec<Position>, Error>;

    /// Lets the guest run for a moment. False if the operator has paused it.
    fn let_run(&self) -> bool;
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct KernelPatches {
    offer: Offer,
    /// Where the functions went, if they were shuffled: see [`Moves`].
    #[serde(with = "rekindle_patch::bytes")]
    moves: Vec<u8>,
    places: Vec<(PatchId, Place)>,
    free: Place,
    entries: Vec<Entry>,
}

/// Offsets in the module's two areas.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Place {
    code: u32,
    data: u32,
}

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    fetched: Fetched,
    state: State,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum State {
    /// For the module.
    Waiting,
    /// With the bytes that each jump has replaced.
    Applied(Vec<[u8; JUMP]>),
    Failed(String),
}

impl KernelPatches {
    pub fn set_moves(&mut self, moves: Moves) {
        self.moves = moves.0;
    }

    pub fn all(&self) -> impl Iterator<Item = &Fetched> {
        self.entries.iter().map(|entry| &entry.fetched)
    }

    pub fn apply_at_boot(&mut self, fetched: Fetched) -> Result<(), Error> {
        fetched.check_beside(self.all())?;
        self.entries.push(Entry { fetched, state: State::Waiting });
        Ok(())
    }

    /// An offer comes from a kernel that has no patches yet, so it gets all that are listed.
    pub fn accept(&mut self, offer: Offer, memory: &GuestRam, cpus: &impl Processors) {
        (self.offer, self.places, self.free) = (offer, Vec::new(), Place::default());
        for Entry { fetched, .. } in std::mem::take(&mut self.entries) {
            let state = match self.offer.text_pages.is_empty() {
                true => Ok(State::Waiting),
                false => self.install(&fetched, memory, cpus).map(|(state, _)| state),
            };
            let state = state.unwrap_or_else(|why| State::Failed(why.to_string()));
            self.entries.push(Entry { fetched, state });
        }
    }

    /// Returns how long the guest stood still.
    pub fn apply(
        &mut self,
        fetched: Fetched,
        memory: &GuestRam,
        cpus: &impl Processors,
    ) -> Result<Duration, Error> {
        ensure!(!self.offer.text_pages.is_empty(), "the guest has not loaded the module rekindle");
        fetched.check_beside(self.all())?;
        let (state, pause) = self.install(&fetched, memory, cpus)?;
        self.entries.push(Entry { fetched, state });
        Ok(pause)
    }

    /// Entries that the guest has changed since are left as they are.
    pub fn revert(
        &mut self,
        id: &PatchId,
        memory: &GuestRam,
        cpus: &impl Processors,
    ) -> Result<Duration, Error> {
        let mut pause = Duration::ZERO;
        if let Some(Entry { fetched, state: State::Applied(originals) }) =
            self.entries.iter().find(|entry| entry.fetched.id == *id)
        {
            let (linked, began) = (self.link(fetched, self.place_of(id))?, Instant::now());
            // A jump is one instruction, so no vCPU is inside one.
            cpus.while_paused(|| {
                for ((address, jump), original) in linked.jumps.iter().zip(originals) {
                    if self.read(memory, *address)? == *jump {
                        self.write(memory, *address, original)?;
                    }
                }
                Ok(())
            })?;
            pause = began.elapsed();
        }
        self.entries.retain(|entry| entry.fetched.id != *id);
        Ok(pause)
    }

    /// It looks at the guest's memory, to see whether each is still there.
    pub fn describe(&self, memory: &GuestRam) -> Vec<Value> {
        let describe = |Entry { fetched, state }: &Entry| match state {
            State::Waiting => fetched.describe("waiting", None),
            State::Failed(why) => fetched.describe("failed", Some(why)),
            State::Applied(_) => match self.check_intact(fetched, memory) {
                Ok(()) => fetched.describe("applied", None),
                Err(why) => fetched.describe("undone", Some(&why.to_string())),
            },
        };
        self.entries.iter().map(describe).collect()
    }

    pub fn failures(&self) -> impl Iterator<Item = (&Fetched, &str)> {
        self.entries.iter().filter_map(|entry| match &entry.state {
            State::Failed(why) => Some((&entry.fetched, why.as_str())),
            _ => None,
        })
    }

    pub fn room(&self) -> Value {
        let left = |pages, used: u32| Area(pages).size().saturating_sub(used as usize);
        let code = left(&self.offer.text_pages, self.free.code);
        json!({ "code_bytes": code, "data_bytes": left(&self.offer.data_pages, self.free.data) })
    }

    fn check_intact(&self, fetched: &Fetched, memory: &GuestRam) -> Result<(), Error> {
        let place = self.place_of(&fetched.id);
        let linked = self.link(fetched, place)?;
        for (site, (address, jump)) in fetched.patch.sites.iter().zip(&linked.jumps) {
            let function = &site.function;
            ensure!(self.read(memory, *address)? == *jump, "the guest has changed {function}");
        }
        let code = Area(&self.offer.text_pages).read(memory, place.code, linked.code.len())?;
        ensure!(code == linked.code, "the guest has changed the patch's code");
        Ok(())
    }

    fn install(
        &mut self,
        fetched: &Fetched,
        memory: &GuestRam,
        cpus: &impl Processors,
    ) -> Result<(State, Duration), Error> {
        self.check_build(fetched, memory)?;
        let (patch, place) = (&fetched.patch, self.place_of(&fetched.id));
        let (text, data) = (Area(&self.offer.text_pages), Area(&self.offer.data_pages));
        let end =
            |start: u32, bytes: &[u8]| (start as usize + bytes.len()).next_multiple_of(ALIGNMENT);
        let (code_end, data_end) = (end(place.code, &patch.code), end(place.data, &patch.data));
        ensure!(
            code_end <= text.size() && data_end <= data.size(),
            "it is too large for what is left of the module's memory, which only a restart frees"
        );
        let linked = self.link(fetched, place)?;
        self.originals(fetched, &linked, memory)?;

        let is_new = !self.places.iter().any(|(id, _)| *id == fetched.id);
        text.write(memory, place.code, &linked.code)?;
        data.write(memory, place.data, if is_new { &linked.data } else { &[] })?;
        let outcome = self.redirect(fetched, &linked, memory, cpus);
        if is_new && outcome.is_ok() {
            self.places.push((fetched.id, place));
            self.free = Place { code: code_end as u32, data: data_end as u32 };
        } else if is_new {
            text.write(memory, place.code, &vec![TRAP; linked.code.len()])?;
            data.write(memory, place.data, &vec![0; linked.data.len()])?;
        }
        outcome
    }

    fn redirect(
        &self,
        fetched: &Fetched,
        linked: &Linked,
        memory: &GuestRam,
        cpus: &impl Processors,
    ) -> Result<(State, Duration), Error> {
        let with_stacks = fetched.patch.sites.iter().any(|site| !site.is_one_instruction);
        let is_cut = |address| linked.jumps.iter().any(|(site, _)| is_inside(*site, address));
        let attempt = || {
            if cpus.positions(with_stacks)?.iter().any(|it| it.goes_on_at(memory, &is_cut)) {
                return Ok(None);
            }
            // Each write goes where a read has just succeeded, so none fails.
            let originals = self.originals(fetched, linked, memory)?;
            linked.jumps.iter().try_for_each(|(at, jump)| self.write(memory, *at, jump))?;
            Ok(Some(originals))
        };
        let mut pause = Duration::ZERO;
        for _ in 0..MAX_PAUSES {
            let began = Instant::now();
            let originals = cpus.while_paused(attempt)?;
            pause += began.elapsed();
            match originals {
                Some(originals) => return Ok((State::Applied(originals), pause)),
                None if cpus.let_run() => {}
                None => break,
            }
        }
        Err(Error::new("a vCPU stays in the bytes that are to be replaced"))
    }

    fn originals(
        &self,
        fetched: &Fetched,
        linked: &Linked,
        memory: &GuestRam,
    ) -> Result<Vec<[u8; JUMP]>, Error> {
        let sites = fetched.patch.sites.iter().zip(&linked.jumps);
        let checked = sites.map(|(site, (address, _))| {
            let (found, function) = (self.read(memory, *address)?, &site.function);
            ensure!(
                site.expects(&found),
                "{function} does not start as expected; is it being traced?"
            );
            Ok(found)
        });
        checked.collect()
    }

    fn check_build(&self, fetched: &Fetched, memory: &GuestRam) -> Result<(), Error> {
        let Target::Kernel { init_task, build_id_at } = fetched.patch.target else {
            return Err(Error::new("it is not for a kernel"));
        };
        let address = build_id_at.wrapping_sub(init_task).wrapping_add(self.offer.init_task);
        let mut found = vec![0; fetched.patch.build_id.len()];
        let is_read = memory.read_slice(&mut found, self.offer.physical(address)).is_ok();
        ensure!(
            is_read && found == fetched.patch.build_id,
            "it is for another build of the kernel"
        );
        Ok(())
    }

    /// The one that it has had, or else the next.
    fn place_of(&self, id: &PatchId) -> Place {
        self.places.iter().find(|(other, _)| other == id).map_or(self.free, |(_, place)| *place)
    }

    fn link(&self, fetched: &Fetched, place: Place) -> Result<Linked, Error> {
        let offset = match fetched.patch.target {
            Target::Kernel { init_task, .. } => self.offer.init_task.wrapping_sub(init_task),
            Target::Service => 0,
        };
        // Per-CPU variables count from zero, wherever the kernel is.
        let symbol = |linked: u64| match linked as i64 {
            0.. => linked,
            _ => Moves::follow(&self.moves, linked).wrapping_add(offset),
        };
        let places = Places {
            code: self.offer.text.wrapping_add(place.code.into()),
            data: self.offer.data.wrapping_add(place.data.into()),
            return_thunk: self.offer.return_thunk,
            symbol: &symbol,
        };
        fetched.patch.link(&places).map_err(|why| Error::new(why.to_string()))
    }

    fn read(&self, memory: &GuestRam, address: u64) -> Result<[u8; JUMP], Error> {
        let (mut bytes, at) = ([0; JUMP], self.offer.physical(address));
        memory.read_slice(&mut bytes, at).context("it names an address outside the guest")?;
        Ok(bytes)
    }

    fn write(&self, memory: &GuestRam, address: u64, bytes: &[u8; JUMP]) -> Result<(), Error> {
        memory.write_slice(bytes, self.offer.physical(address)).context("cannot write a jump")
    }
}
