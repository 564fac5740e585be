//! Applies and reverts kernel patches, all of one or none.
//!
//! Code goes into the module's memory while the guest runs, since nothing leads there yet. The pause is
//! only for the jumps. A task may sleep inside a patch long after its revert, so its memory is never
//! given to another; the same patch gets the same place again, with its data as it was left.

use std::time::{Duration, Instant};

use rekindle_devices::virtio::GuestRam;
use rekindle_kernel::ShuffleMap;
use rekindle_patch::orders::PatchId;
use rekindle_patch::{ALIGNMENT, JUMP, Linked, LoadAddresses, Target, is_inside};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use vm_memory::Bytes;

use super::offer::Area;
use super::{Listed, Offer, PatchState, VerifiedPatch};
use crate::arch::{Position, TRAP};
use crate::error::{Context, Error, ensure};

const MAX_PAUSES: u32 = 50;

pub trait Vcpus {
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
    /// Where the functions went, if they were shuffled: see [`ShuffleMap`].
    #[serde(with = "hex")]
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
    #[serde(rename = "fetched")]
    verified: VerifiedPatch,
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

/// One that has been written.
struct Jump {
    address: u64,
    bytes: [u8; JUMP],
    original: [u8; JUMP],
}

impl KernelPatches {
    pub fn set_moves(&mut self, moves: ShuffleMap) {
        self.moves = moves.0;
    }

    pub fn all(&self) -> impl Iterator<Item = &VerifiedPatch> {
        self.entries.iter().map(|entry| &entry.verified)
    }

    pub fn has_memory(&self) -> bool {
        !self.offer.text_pages.is_empty()
    }

    pub fn apply_at_boot(&mut self, verified: VerifiedPatch) -> Result<(), Error> {
        verified.check_conflicts(self.all())?;
        self.entries.push(Entry { verified, state: State::Waiting });
        Ok(())
    }

    /// An offer comes from a kernel that has no patches yet, so it gets all that are listed.
    pub fn accept(&mut self, offer: Offer, memory: &GuestRam, cpus: &impl Vcpus) {
        self.offer = offer;
        self.places = Vec::new();
        self.free = Place::default();
        for Entry { verified, .. } in std::mem::take(&mut self.entries) {
            let state = match self.has_memory() {
                false => Ok(State::Waiting),
                true => self.install(&verified, None, memory, cpus).map(|(state, _)| state),
            };
            let state = state.unwrap_or_else(|why| State::Failed(why.to_string()));
            self.entries.push(Entry { verified, state });
        }
    }

    /// Returns how long the guest stood still. Another version of the patch goes in the same pause.
    pub fn apply(
        &mut self,
        verified: VerifiedPatch,
        memory: &GuestRam,
        cpus: &impl Vcpus,
    ) -> Result<Duration, Error> {
        ensure!(self.has_memory(), "the guest has not loaded the module rekindle");
        let old = self.all().find(|old| verified.replaces(old)).map(|old| old.id);
        verified.check_conflicts(self.all().filter(|other| Some(other.id) != old))?;
        let (state, pause) = self.install(&verified, old.as_ref(), memory, cpus)?;
        self.entries.retain(|entry| Some(entry.verified.id) != old);
        self.entries.push(Entry { verified, state });
        Ok(pause)
    }

    /// Entries that the guest has changed since are left as they are.
    pub fn revert(
        &mut self,
        id: &PatchId,
        memory: &GuestRam,
        cpus: &impl Vcpus,
    ) -> Result<Duration, Error> {
        let mut pause = Duration::ZERO;
        let jumps = self.jumps_of(id)?;
        if !jumps.is_empty() {
            let began = Instant::now();
            // A jump is one instruction, so no vCPU is inside one.
            cpus.while_paused(|| self.take_out(&jumps, memory))?;
            pause = began.elapsed();
        }
        self.entries.retain(|entry| entry.verified.id != *id);
        Ok(pause)
    }

    fn jumps_of(&self, id: &PatchId) -> Result<Vec<Jump>, Error> {
        let entry = self.entries.iter().find(|entry| entry.verified.id == *id);
        let Some(Entry { verified, state: State::Applied(originals) }) = entry else {
            return Ok(Vec::new());
        };
        let jumps = self.link(verified, self.place_of(id))?.jumps.into_iter().zip(originals);
        Ok(jumps.map(|((address, bytes), &original)| Jump { address, bytes, original }).collect())
    }

    fn take_out(&self, jumps: &[Jump], memory: &GuestRam) -> Result<(), Error> {
        for Jump { address, bytes, original } in jumps {
            if self.read(memory, *address)? == *bytes {
                self.write(memory, *address, original)?;
            }
        }
        Ok(())
    }

    /// With the guest's memory, it looks whether each is still there.
    pub fn list(&self, memory: Option<&GuestRam>) -> Vec<Listed> {
        let list = |Entry { verified, state }: &Entry| match state {
            State::Waiting => verified.list(PatchState::Waiting, None),
            State::Failed(why) => verified.list(PatchState::Failed, Some(why.clone())),
            State::Applied(_) => match memory.map(|memory| self.check_intact(verified, memory)) {
                Some(Err(why)) => verified.list(PatchState::Undone, Some(why.to_string())),
                _ => verified.list(PatchState::Applied, None),
            },
        };
        self.entries.iter().map(list).collect()
    }

    pub fn failures(&self) -> impl Iterator<Item = (&VerifiedPatch, &str)> {
        self.entries.iter().filter_map(|entry| match &entry.state {
            State::Failed(why) => Some((&entry.verified, why.as_str())),
            _ => None,
        })
    }

    pub fn room(&self) -> Value {
        let left = |pages, used: u32| Area(pages).size().saturating_sub(used as usize);
        let code = left(&self.offer.text_pages, self.free.code);
        json!({ "code_bytes": code, "data_bytes": left(&self.offer.data_pages, self.free.data) })
    }

    fn check_intact(&self, verified: &VerifiedPatch, memory: &GuestRam) -> Result<(), Error> {
        let place = self.place_of(&verified.id);
        let linked = self.link(verified, place)?;
        for (site, (address, jump)) in verified.patch.sites.iter().zip(&linked.jumps) {
            let function = &site.function;
            ensure!(self.read(memory, *address)? == *jump, "the guest has changed {function}");
        }
        let code = Area(&self.offer.text_pages).read(memory, place.code, linked.code.len())?;
        ensure!(code == linked.code, "the guest has changed the patch's code");
        Ok(())
    }

    fn install(
        &mut self,
        verified: &VerifiedPatch,
        old: Option<&PatchId>,
        memory: &GuestRam,
        cpus: &impl Vcpus,
    ) -> Result<(State, Duration), Error> {
        self.check_build(verified, memory)?;
        let old = old.map_or(Ok(Vec::new()), |id| self.jumps_of(id))?;
        let patch = &verified.patch;
        let place = self.place_of(&verified.id);
        let text = Area(&self.offer.text_pages);
        let data = Area(&self.offer.data_pages);
        let end =
            |start: u32, bytes: &[u8]| (start as usize + bytes.len()).next_multiple_of(ALIGNMENT);
        let code_end = end(place.code, &patch.code);
        let data_end = end(place.data, &patch.data);
        ensure!(
            code_end <= text.size() && data_end <= data.size(),
            "it is too large for what is left of the module's memory, which only a restart frees"
        );
        let linked = self.link(verified, place)?;
        self.originals(verified, &linked, &old, memory)?;

        let is_new = !self.places.iter().any(|(id, _)| *id == verified.id);
        text.write(memory, place.code, &linked.code)?;
        data.write(memory, place.data, if is_new { &linked.data } else { &[] })?;
        let outcome = self.redirect(verified, &linked, &old, memory, cpus);
        if is_new && outcome.is_ok() {
            self.places.push((verified.id, place));
            self.free = Place { code: code_end as u32, data: data_end as u32 };
        } else if is_new {
            text.write(memory, place.code, &vec![TRAP; linked.code.len()])?;
            data.write(memory, place.data, &vec![0; linked.data.len()])?;
        }
        outcome
    }

    fn redirect(
        &self,
        verified: &VerifiedPatch,
        linked: &Linked,
        old: &[Jump],
        memory: &GuestRam,
        cpus: &impl Vcpus,
    ) -> Result<(State, Duration), Error> {
        let with_stacks = verified.patch.sites.iter().any(|site| !site.is_one_instruction);
        let is_cut = |address| linked.jumps.iter().any(|(site, _)| is_inside(*site, address));
        let attempt = || {
            if cpus.positions(with_stacks)?.iter().any(|it| it.resumes_at(memory, &is_cut)) {
                return Ok(None);
            }
            // Each write goes where a read has just succeeded, so none fails.
            let originals = self.originals(verified, linked, old, memory)?;
            self.take_out(old, memory)?;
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
        verified: &VerifiedPatch,
        linked: &Linked,
        old: &[Jump],
        memory: &GuestRam,
    ) -> Result<Vec<[u8; JUMP]>, Error> {
        let sites = verified.patch.sites.iter().zip(&linked.jumps);
        let checked = sites.map(|(site, (address, _))| {
            let found = self.read(memory, *address)?;
            let covered = old.iter().find(|it| it.address == *address && it.bytes == found);
            let found = covered.map_or(found, |jump| jump.original);
            let function = &site.function;
            ensure!(
                site.expects(&found),
                "{function} does not start as expected; is it being traced?"
            );
            Ok(found)
        });
        checked.collect()
    }

    pub fn check_build(&self, verified: &VerifiedPatch, memory: &GuestRam) -> Result<(), Error> {
        let Target::Kernel { init_task, build_id_at } = verified.patch.target else {
            return Err(Error::new("it is not for a kernel"));
        };
        let address = build_id_at.wrapping_sub(init_task).wrapping_add(self.offer.init_task);
        let mut found = vec![0; verified.patch.build_id.len()];
        let is_read = memory.read_slice(&mut found, self.offer.physical(address)).is_ok();
        ensure!(
            is_read && found == verified.patch.build_id,
            "it is for another build of the kernel"
        );
        Ok(())
    }

    /// The one that it has had, or else the next.
    fn place_of(&self, id: &PatchId) -> Place {
        self.places.iter().find(|(other, _)| other == id).map_or(self.free, |(_, place)| *place)
    }

    fn link(&self, verified: &VerifiedPatch, place: Place) -> Result<Linked, Error> {
        let offset = match verified.patch.target {
            Target::Kernel { init_task, .. } => self.offer.init_task.wrapping_sub(init_task),
            Target::Service => 0,
        };
        // Per-CPU variables count from zero, wherever the kernel is.
        let symbol = |linked: u64| match linked as i64 {
            0.. => linked,
            _ => ShuffleMap::follow(&self.moves, linked).wrapping_add(offset),
        };
        let places = LoadAddresses {
            code: self.offer.text.wrapping_add(place.code.into()),
            data: self.offer.data.wrapping_add(place.data.into()),
            return_thunk: self.offer.return_thunk,
            symbol: &symbol,
        };
        verified.patch.link(&places).map_err(|why| Error::new(why.to_string()))
    }

    fn read(&self, memory: &GuestRam, address: u64) -> Result<[u8; JUMP], Error> {
        let mut bytes = [0; JUMP];
        let at = self.offer.physical(address);
        memory.read_slice(&mut bytes, at).context("it names an address outside the guest")?;
        Ok(bytes)
    }

    fn write(&self, memory: &GuestRam, address: u64, bytes: &[u8; JUMP]) -> Result<(), Error> {
        memory.write_slice(bytes, self.offer.physical(address)).context("cannot write a jump")
    }
}
