//! A guest that does anything to virtio-mem and pmem, on a hypervisor that may run out of slots.
//!
//! An input is a line with the device's state in a snapshot, which may be empty, and then a script.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use rekindle_devices::limiter::{Limits, Rate};
use rekindle_devices::memory::{AddressSpace, Mapping};
use rekindle_devices::memory_hotplug::{MemoryHotplug, Settings};
use rekindle_devices::pmem::Pmem;
use rekindle_devices::service::Service;
use vm_memory::{Bytes, GuestAddress};

use crate::Parser;
use crate::driver::{self, ASK, HOST, WAIT, script};
use crate::input::Input;

pub(super) const PARSERS: &[Parser] =
    &[Parser { run: hotplug, seeds: hotplug_seeds }, Parser { run: pmem, seeds: pmem_seeds }];

const BLOCK: u64 = 4096;
const SLOT: u64 = 4 * BLOCK;
const START: u64 = 1 << 20;
const REGION: Range<u64> = START..START + 8 * SLOT;
const SETTINGS: Settings = Settings { region: REGION, block_size: BLOCK, slot_size: SLOT };
const MAX_SLOTS: usize = 5;

/// The end of each attached range, by its start. It refuses what KVM would.
#[derive(Default)]
struct Space(Mutex<BTreeMap<u64, u64>>);

impl Space {
    fn attached(&self) -> Vec<Range<u64>> {
        self.0.lock().unwrap().iter().map(|(&start, &end)| start..end).collect()
    }
}

impl AddressSpace for Space {
    fn find_room(&self, _: u64) -> u64 {
        REGION.end
    }

    fn attach(&self, address: u64, mapping: Mapping, offset: u64, len: u64) -> io::Result<()> {
        assert!(offset + len <= mapping.size() as u64 && len.is_multiple_of(BLOCK));
        let end = address.checked_add(len).ok_or(io::ErrorKind::InvalidInput)?;
        let attached = self.attached();
        assert!(attached.iter().all(|other| other.end <= address || end <= other.start));
        if attached.len() == MAX_SLOTS || !address.is_multiple_of(BLOCK) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        self.0.lock().unwrap().insert(address, end);
        Ok(())
    }

    fn detach(&self, address: u64) {
        self.0.lock().unwrap().remove(&address).expect("it was attached");
    }
}

/// Returns the script, unless the state is refused.
fn restore<'a>(device: &mut impl Service, data: &'a [u8]) -> Option<&'a [u8]> {
    let (saved, rest) = data.split_at(data.iter().position(|&byte| byte == b'\n')?);
    if !saved.is_empty() {
        device.restore(serde_json::from_slice(saved).ok()?).ok()?;
    }
    Some(&rest[1..])
}

fn seeds(states: [&str; 2], script: &[u8]) -> Vec<Vec<u8>> {
    states.map(|saved| [saved.as_bytes(), b"\n", script].concat()).into()
}

/// The guest gets no more than it was offered, reaches only slots in use, and keeps nothing in a
/// block that it has given back.
fn hotplug(data: &[u8]) -> bool {
    let mut device = MemoryHotplug::new(SETTINGS);
    let Some(script) = restore(&mut device, data) else { return false };
    let memory = driver::ram(Some(REGION));
    let space = Arc::new(Space::default());
    if device.attach(space.clone(), &memory).is_err() {
        return false;
    }
    let mut allowed = device.plugged_size().max(device.requested_size());
    let mut check = |device: &mut MemoryHotplug, size: &[u8]| {
        assert!(device.plugged_size() <= allowed);
        let unplugged = device.unplugged();
        let is_plugged = |block: &u64| !unplugged.iter().any(|range| range.contains(block));
        let slots = REGION.step_by(SLOT as usize).map(|start| start..start + SLOT);
        let in_use =
            slots.filter(|slot| slot.clone().step_by(BLOCK as usize).any(|it| is_plugged(&it)));
        assert_eq!(space.attached(), Vec::from_iter(in_use));
        for block in REGION.step_by(BLOCK as usize).filter(is_plugged) {
            memory.write_obj(1u8, GuestAddress(block)).unwrap();
        }
        let mut again = MemoryHotplug::new(SETTINGS);
        again.restore(device.save()).unwrap();
        assert_eq!((again.config_space(), again.unplugged()), (device.config_space(), unplugged));

        device.request(u64::from(Input(size).u8()) * BLOCK / 2);
        allowed = device.plugged_size().max(device.requested_size());
    };
    let is_sound = driver::play(&mut device, &memory, script, &mut check);
    check(&mut device, &[]);
    // A new driver starts with empty rings.
    let unplug_all = self::script(&[(ASK, 0, &request(UNPLUG_ALL, 0, 0))]);
    memory.write_slice(&[0; BLOCK as usize], GuestAddress(0)).unwrap();
    assert!(driver::play(&mut device, &memory, &unplug_all, |_, _| {}));
    assert_eq!((device.plugged_size(), space.attached()), (0, Vec::new()));
    for block in REGION.step_by(BLOCK as usize) {
        assert_eq!(memory.read_obj::<u8>(GuestAddress(block)).unwrap(), 0);
    }
    is_sound
}

const PLUG: u64 = 0;
const UNPLUG: u64 = 1;
const UNPLUG_ALL: u64 = 2;
const STATE: u64 = 3;

fn request(kind: u64, block: u64, count: u64) -> Vec<u8> {
    [kind, START + block * BLOCK, count].map(u64::to_le_bytes).concat()
}

fn hotplug_seeds() -> Vec<Vec<u8>> {
    let saved = r#"{"requested": 8192, "usable": 16384, "plugged": [{"start": 1, "end": 3}]}"#;
    let steps: [(u8, u8, &[u8]); _] = [
        (HOST, 0, &[60]),
        (ASK, 0, &request(PLUG, 3, 6)),
        (ASK, 0, &request(PLUG, 9, 20)),
        (HOST, 0, &[14]),
        (ASK, 0, &request(PLUG, 12, 2)),
        (ASK, 0, &request(UNPLUG, 8, 1)),
        (ASK, 0, &request(STATE, 0, 9)),
    ];
    seeds(["", saved], &script(&steps))
}

/// The guest sees what is attached and nothing else, and no request changes the file.
fn pmem(data: &[u8]) -> bool {
    let mut input = Input(data);
    let content = vec![7; input.u16().into()];
    let read_only = input.u8() & 1 != 0;
    let file = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    std::fs::write(&file, &content).unwrap();
    let ops = Some(Rate { size: 2, one_time_burst: None, refill_time: 100 });
    let limits = Limits { bandwidth: None, ops };
    let Ok(mut device) = Pmem::open(file.path(), read_only, Some(limits)) else { return false };
    let Some(script) = restore(&mut device, input.0) else { return false };
    let space = Arc::new(Space::default());
    let is_sound = device.attach(space.clone()).is_ok() && {
        let config = device.config_space();
        let mut config = Input(&config);
        let start = config.u64();
        let end =
            space.attached().iter().try_fold(start, |at, it| (it.start == at).then_some(it.end));
        assert_eq!(end, Some(start + config.u64()));
        driver::play(&mut device, &driver::ram(None), script, |_, _| {})
    };
    device.detach();
    assert_eq!(space.attached(), []);
    assert!(std::fs::read(&file).unwrap() == content);
    is_sound
}

fn pmem_seeds() -> Vec<Vec<u8>> {
    let flush = (ASK, 0, &[0; 4][..]);
    let steps = [flush, (ASK, 0, &[9; 4]), flush, flush, (WAIT, 0, &[200, 0])];
    let all = seeds(["", "[4294967296, 2097152]"], &script(&steps));
    (0..).zip(all).map(|(read_only, rest)| [&[1, 20, read_only], &rest[..]].concat()).collect()
}
