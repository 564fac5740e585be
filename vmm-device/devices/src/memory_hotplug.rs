//! virtio-mem: RAM that the guest plugs and unplugs in blocks, up to the size that the host asks for.
//!
//! The region is divided into slots, and the guest can reach a slot only while a block of it is
//! plugged. Attaching a slot and freeing a block are slow, so the device needs a thread to itself.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use serde::de::Error;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use virtio_bindings::virtio_ids::VIRTIO_ID_MEM;
use vm_memory::{GuestAddress, GuestMemoryBackend};

use crate::counters::Latency;
use crate::memory::{AddressSpace, Mapping, discard};
use crate::queue::{Broken, Queues};
use crate::service::{NextTurn, Service};
use crate::virtio::GuestRam;

const F_UNPLUGGED_INACCESSIBLE: u32 = 1;

const PLUG: u16 = 0;
const UNPLUG: u16 = 1;
const UNPLUG_ALL: u16 = 2;
const STATE: u16 = 3;

const ACK: u16 = 0;
const NACK: u16 = 1;
const ERROR: u16 = 3;

const PLUGGED: u16 = 0;
const UNPLUGGED: u16 = 1;
const MIXED: u16 = 2;

crate::counters!(Counters {
    queue_event_count,
    plug_agg: Latency,
    plug_count,
    plug_bytes,
    plug_fails,
    unplug_agg: Latency,
    unplug_count,
    unplug_bytes,
    unplug_fails,
    unplug_discard_fails,
    unplug_all_agg: Latency,
    unplug_all_count,
    unplug_all_fails,
    state_agg: Latency,
    state_count,
    state_fails,
});

/// In bytes. The region is whole slots, and a slot is whole blocks.
#[derive(Clone, Debug)]
pub struct Settings {
    pub region: Range<u64>,
    pub block_size: u64,
    pub slot_size: u64,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    requested: u64,
    usable: u64,
    /// Runs of blocks.
    plugged: Vec<Range<usize>>,
}

pub struct MemoryHotplug {
    settings: Settings,
    requested: u64,
    /// The part of the region in which the guest may plug, so that it cannot spread over all slots.
    usable: u64,
    /// By block.
    plugged: Vec<bool>,
    /// By slot.
    attached: Vec<bool>,
    space: Option<(Arc<dyn AddressSpace>, Mapping)>,
    pub counters: Arc<Counters>,
}

impl MemoryHotplug {
    pub fn new(settings: Settings) -> Self {
        let size = settings.region.end - settings.region.start;
        Self {
            requested: 0,
            usable: 0,
            plugged: vec![false; (size / settings.block_size) as usize],
            attached: vec![false; (size / settings.slot_size) as usize],
            space: None,
            counters: Arc::default(),
            settings,
        }
    }

    /// Before the guest runs. The region is one of `memory`'s.
    pub fn attach(&mut self, space: Arc<dyn AddressSpace>, memory: &GuestRam) -> io::Result<()> {
        let region = memory.find_region(GuestAddress(self.settings.region.start));
        self.space = Some((space, region.ok_or(io::ErrorKind::NotFound)?.get_mmap()));
        self.update_slots(0..self.plugged.len())
    }

    pub fn requested_size(&self) -> u64 {
        self.requested
    }

    pub fn plugged_size(&self) -> u64 {
        self.plugged.iter().filter(|&&is_plugged| is_plugged).count() as u64
            * self.settings.block_size
    }

    /// The guest's addresses that hold nothing, in order.
    pub fn unplugged(&self) -> Vec<Range<u64>> {
        let address = |block| self.settings.region.start + self.bytes(&(0..block));
        self.runs(false).map(|run| address(run.start)..address(run.end)).collect()
    }

    fn runs(&self, are_plugged: bool) -> impl Iterator<Item = Range<usize>> {
        let mut end = 0;
        self.plugged.chunk_by(bool::eq).filter_map(move |run| {
            end += run.len();
            (run[0] == are_plugged).then_some(end - run.len()..end)
        })
    }

    /// False unless `size` is whole blocks that fit the region.
    pub fn request(&mut self, size: u64) -> bool {
        let is_valid = size.is_multiple_of(self.settings.block_size) && size <= self.size();
        if is_valid {
            self.requested = size;
            self.usable = self.usable.max(size.next_multiple_of(self.settings.slot_size));
        }
        is_valid
    }

    fn size(&self) -> u64 {
        self.settings.region.end - self.settings.region.start
    }

    fn bytes(&self, blocks: &Range<usize>) -> u64 {
        blocks.len() as u64 * self.settings.block_size
    }

    /// `None` unless they lie in the usable part.
    fn blocks(&self, address: u64, count: u16) -> Option<Range<usize>> {
        let block_size = self.settings.block_size;
        let offset = address.checked_sub(self.settings.region.start)?;
        let first = offset / block_size;
        let end = first + u64::from(count);
        let is_valid =
            count > 0 && offset.is_multiple_of(block_size) && end <= self.usable / block_size;
        is_valid.then_some(first as usize..end as usize)
    }

    fn state(&self, blocks: &Range<usize>) -> u16 {
        match [true, false].map(|state| self.plugged[blocks.clone()].contains(&state)) {
            [true, true] => MIXED,
            [true, false] => PLUGGED,
            _ => UNPLUGGED,
        }
    }

    /// Of those that hold `blocks`.
    fn update_slots(&mut self, blocks: Range<usize>) -> io::Result<()> {
        let (space, mapping) = self.space.as_ref().ok_or(io::ErrorKind::NotConnected)?;
        let Settings { region, block_size, slot_size } = &self.settings;
        let per_slot = (slot_size / block_size) as usize;
        for slot in blocks.start / per_slot..blocks.end.div_ceil(per_slot) {
            let is_needed = self.plugged[slot * per_slot..][..per_slot].contains(&true);
            let offset = slot as u64 * slot_size;
            match (self.attached[slot], is_needed) {
                (false, true) => {
                    space.attach(region.start + offset, mapping.clone(), offset, *slot_size)?
                }
                (true, false) => space.detach(region.start + offset),
                _ => {}
            }
            self.attached[slot] = is_needed;
        }
        Ok(())
    }

    fn plug(&mut self, blocks: Range<usize>, memory: &GuestRam) -> u16 {
        if self.plugged_size() + self.bytes(&blocks) > self.requested {
            return NACK;
        }
        self.plugged[blocks.clone()].fill(true);
        if self.update_slots(blocks.clone()).is_err() {
            self.unplug(blocks, memory);
            return NACK;
        }
        self.counters.plug_bytes.add(self.bytes(&blocks));
        ACK
    }

    fn unplug(&mut self, blocks: Range<usize>, memory: &GuestRam) {
        self.plugged[blocks.clone()].fill(false);
        // Only attaching can fail.
        let _ = self.update_slots(blocks.clone());
        let start = self.settings.region.start + self.bytes(&(0..blocks.start));
        let is_freed = discard(memory, GuestAddress(start), self.bytes(&blocks));
        self.counters.unplug_discard_fails.add((!is_freed).into());
    }

    /// The response's type, and the blocks' state.
    fn handle(&mut self, kind: u16, blocks: Option<Range<usize>>, memory: &GuestRam) -> (u16, u16) {
        match (kind, blocks.map(|blocks| (self.state(&blocks), blocks))) {
            (PLUG, Some((UNPLUGGED, blocks))) => (self.plug(blocks, memory), 0),
            (UNPLUG, Some((PLUGGED, blocks))) => {
                self.counters.unplug_bytes.add(self.bytes(&blocks));
                self.unplug(blocks, memory);
                (ACK, 0)
            }
            (UNPLUG_ALL, _) => {
                self.unplug(0..self.plugged.len(), memory);
                self.usable = self.requested.next_multiple_of(self.settings.slot_size);
                (ACK, 0)
            }
            (STATE, Some((state, _))) => (ACK, state),
            _ => (ERROR, 0),
        }
    }

    fn count(&self, kind: u16, began: Instant, has_failed: bool) {
        let all = &self.counters;
        all.queue_event_count.add(1);
        let (latency, count, fails) = match kind {
            PLUG => (&all.plug_agg, &all.plug_count, &all.plug_fails),
            UNPLUG => (&all.unplug_agg, &all.unplug_count, &all.unplug_fails),
            UNPLUG_ALL => (&all.unplug_all_agg, &all.unplug_all_count, &all.unplug_all_fails),
            _ => (&all.state_agg, &all.state_count, &all.state_fails),
        };
        latency.record(began.elapsed());
        count.add(1);
        fails.add(has_failed.into());
    }
}

impl Service for MemoryHotplug {
    fn device_type(&self) -> u32 {
        VIRTIO_ID_MEM
    }

    fn features(&self) -> u64 {
        1 << F_UNPLUGGED_INACCESSIBLE
    }

    fn queue_sizes(&self) -> Vec<u16> {
        vec![256]
    }

    fn config_space(&self) -> Vec<u8> {
        let Settings { region, block_size, .. } = &self.settings;
        let node = 0;
        [
            *block_size,
            node,
            region.start,
            self.size(),
            self.usable,
            self.plugged_size(),
            self.requested,
        ]
        .map(u64::to_le_bytes)
        .concat()
    }

    fn save(&self) -> Value {
        json!(Saved {
            requested: self.requested,
            usable: self.usable,
            plugged: self.runs(true).collect()
        })
    }

    fn restore(&mut self, saved: Value) -> serde_json::Result<()> {
        let Saved { requested, usable, plugged } = serde_json::from_value(saved)?;
        let outside = || Error::custom("its plugged memory does not fit its region");
        (self.request(usable) && self.request(requested)).then_some(()).ok_or_else(outside)?;
        let mut end = 0;
        for run in plugged {
            let is_in_order = std::mem::replace(&mut end, run.end) <= run.start;
            self.plugged.get_mut(run).filter(|_| is_in_order).ok_or_else(outside)?.fill(true);
        }
        Ok(())
    }

    /// One request, since it may be slow.
    fn serve(&mut self, queues: &mut Queues, now: Instant) -> Result<NextTurn, Broken> {
        let Some(buffer) = queues.take(0)? else { return Ok(None) };
        let mut request = [[0; 8]; 3];
        queues.read(&buffer, 0, request.as_flattened_mut())?;
        let [kind, address, count] = request.map(u64::from_le_bytes);
        let blocks = self.blocks(address, count as u16);
        let (outcome, state) = self.handle(kind as u16, blocks, queues.memory());
        self.count(kind as u16, now, outcome != ACK);
        queues.answer(0, buffer, [outcome, 0, 0, 0, state].map(u16::to_le_bytes).as_flattened())?;
        Ok(Some(now))
    }
}

#[cfg(test)]
mod tests {
    use vm_memory::Bytes;

    use super::*;
    use crate::service::testing::{Bench, Space};

    const BLOCK: u64 = 2 << 20;
    const START: u64 = 128 << 20;
    const SETTINGS: Settings =
        Settings { region: START..START + 16 * BLOCK, block_size: BLOCK, slot_size: 4 * BLOCK };

    fn start(saved: Option<Value>) -> (Bench<MemoryHotplug>, Arc<Space>) {
        let mut bench = Bench::new(MemoryHotplug::new(SETTINGS), 0);
        saved.into_iter().for_each(|saved| bench.device.restore(saved).unwrap());
        let space = Arc::new(Space::default());
        bench.device.attach(space.clone(), &bench.guest.memory).unwrap();
        (bench, space)
    }

    fn ask(bench: &mut Bench<MemoryHotplug>, kind: u16, address: u64, count: u64) -> (u16, u16) {
        bench.guest.ask(0, [kind.into(), address, count].map(u64::to_le_bytes).as_flattened(), 10);
        bench.run();
        let answer = bench.guest.returned(0).remove(0);
        (answer[0].into(), answer[8].into())
    }

    #[test]
    fn the_guest_plugs_what_was_requested_and_loses_what_it_unplugs() {
        let (mut bench, space) = start(None);
        assert_eq!(ask(&mut bench, PLUG, START, 1).0, ERROR);
        assert!(!bench.device.request(BLOCK + 1) && !bench.device.request(17 * BLOCK));
        assert!(bench.device.request(5 * BLOCK));
        assert_eq!(ask(&mut bench, PLUG, START, 6).0, NACK);
        assert_eq!(ask(&mut bench, PLUG, START + 8 * BLOCK, 1).0, ERROR);
        assert_eq!(ask(&mut bench, PLUG, START, 5).0, ACK);
        assert_eq!(ask(&mut bench, STATE, START + 4 * BLOCK, 2), (ACK, MIXED));
        assert_eq!(space.attached().len(), 2);

        let last = GuestAddress(START + 4 * BLOCK);
        bench.guest.memory.write_obj(7u8, last).unwrap();
        assert_eq!(ask(&mut bench, UNPLUG, last.0, 1).0, ACK);
        assert_eq!(bench.guest.memory.read_obj::<u8>(last).unwrap(), 0);
        assert_eq!(space.attached(), [(START, 4 * BLOCK)]);
    }

    #[test]
    fn after_any_requests_the_attached_slots_are_those_in_use_and_survive_a_snapshot() {
        let mut most = 0;
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut bench, space) = start(None);
            for _ in 0..100 {
                bench.device.request(random.u64(..40) * BLOCK);
                let address =
                    [START + random.u64(..17) * BLOCK, random.u64(..)][random.usize(..8) / 7];
                let kind = [PLUG, UNPLUG, random.u16(..5)][random.usize(..3)];
                ask(&mut bench, kind, address, random.u64(..5));
                let slots =
                    (START..).step_by(4 * BLOCK as usize).zip(bench.device.plugged.chunks(4));
                let in_use =
                    slots.filter(|slot| slot.1.contains(&true)).map(|slot| (slot.0, 4 * BLOCK));
                assert_eq!(space.attached(), Vec::from_iter(in_use), "seed {seed}");
                most = most.max(space.attached().len());
            }
            let (again, its_space) = start(Some(bench.device.save()));
            assert_eq!(again.device.config_space(), bench.device.config_space(), "seed {seed}");
            assert_eq!(its_space.attached(), space.attached(), "seed {seed}");
        }
        assert_eq!(most, 4);
        let outside = json!({"requested": 0, "usable": 0, "plugged": [{"start": 0, "end": 17}]});
        assert!(MemoryHotplug::new(SETTINGS).restore(outside).is_err());
    }
}
