//! The state machines on plain memory, with vCPUs that are wherever a test puts them.

use std::cell::Cell;

use proptest::prelude::*;
use rekindle_devices::virtio::GuestRam;
use rekindle_patch::orders::Report;
use rekindle_patch::{Site, Target};
use vm_memory::{Bytes, GuestAddress};

use super::*;
use crate::arch::{Position, Stack};

const LINKED: u64 = 0xffff_ffff_8100_0000;
const RUNNING: u64 = LINKED + (6 << 20);
const PHYSICAL: u64 = 0x10000;
const RAM: usize = 0x40000;
const ORIGINAL: [u8; 5] = [1, 2, 3, 4, 5];

/// Its one vCPU stays at `instruction` for so many pauses.
#[derive(Default)]
struct Cpus {
    instruction: u64,
    stack_pointer: Option<u64>,
    stays_for: Cell<u32>,
}

impl Vcpus for Cpus {
    fn while_paused<T>(&self, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        work()
    }

    fn positions(&self, _: bool) -> Result<Vec<Position>, Error> {
        let stack =
            self.stack_pointer.map(|pointer| Stack { pointer, page_table: 0x30000, levels: 4 });
        let position = Position { instruction: self.instruction, stack };
        Ok(Vec::from_iter((self.stays_for.get() > 0).then_some(position)))
    }

    fn let_run(&self) -> bool {
        self.stays_for.update(|count| count - 1);
        true
    }
}

fn patch(number: u8, functions: &[u64]) -> VerifiedPatch {
    let site = |&offset: &u64| Site {
        function: format!("f{offset:x}"),
        symbol: LINKED.wrapping_add(offset),
        skip: 0,
        expected: ORIGINAL.map(Some),
        is_one_instruction: false,
        entry: 0,
    };
    let patch = Patch {
        target: Target::Kernel { init_task: LINKED, build_id_at: LINKED + 8 },
        build_id: vec![7; 20],
        code: vec![number; 5000],
        data: vec![number; 8],
        fixups: Vec::new(),
        sites: functions.iter().map(site).collect(),
    };
    let release = format!("fix:{number}").parse().unwrap();
    VerifiedPatch { release, id: [number; 32], file_bytes: 1, patch, manifest: None }
}

fn guest() -> (GuestRam, KernelPatches) {
    let memory = GuestRam::from_ranges(&[(GuestAddress(0), RAM)]).unwrap();
    let put = |at, bytes: &[u8]| memory.write_slice(bytes, GuestAddress(at)).unwrap();
    put(PHYSICAL + 8, &[7; 20]);
    [0x100, 0x200, 0x300].into_iter().for_each(|offset| put(PHYSICAL + offset, &ORIGINAL));
    put(0x1000, &[0xcc; 0x3000]);
    let offer = Offer {
        init_task: RUNNING,
        init_task_physical: PHYSICAL,
        text: 0xffff_ffff_c000_0000,
        data: 0xffff_ffff_c100_0000,
        text_pages: vec![0x3000, 0x1000, 0x2000],
        data_pages: vec![0x5000],
        ..Offer::default()
    };
    let mut patches = KernelPatches::default();
    patches.accept(offer, &memory, &Cpus::default());
    (memory, patches)
}

fn dump(memory: &GuestRam) -> Vec<u8> {
    let mut bytes = vec![0; RAM];
    memory.read_slice(&mut bytes, GuestAddress(0)).map(|()| bytes).unwrap()
}

#[track_caller]
fn refuses(
    guest: &mut (GuestRam, KernelPatches),
    verified: VerifiedPatch,
    cpus: &Cpus,
    reason: &str,
) {
    let before = dump(&guest.0);
    let refusal = guest.1.apply(verified, &guest.0, cpus).unwrap_err().to_string();
    assert!(refusal.contains(reason), "{refusal}");
    assert!(dump(&guest.0) == before, "the guest was touched");
}

#[test]
fn a_refused_patch_leaves_the_guest_untouched() {
    let mut guest = guest();
    let cpus = Cpus::default();
    guest.1.apply(patch(1, &[0x100]), &guest.0, &cpus).unwrap();
    let mut other_build = patch(2, &[0x200]);
    other_build.patch.build_id[19] = 8;
    refuses(&mut guest, other_build, &cpus, "another build");
    refuses(&mut guest, patch(1, &[0x100]), &cpus, "applied already");
    refuses(&mut guest, patch(2, &[0x200, 0x102]), &cpus, "conflicts with fix:1");
    refuses(&mut guest, patch(2, &[0x200, 0x400]), &cpus, "f400 does not start as expected");
    refuses(&mut guest, patch(2, &[0x200, RAM as u64 - PHYSICAL - 2]), &cpus, "outside the guest");
    guest.1.apply(patch(2, &[0x200]), &guest.0, &cpus).unwrap();
    guest.1.revert(&[2; 32], &guest.0, &cpus).unwrap();
    refuses(&mut guest, patch(3, &[0x300]), &cpus, "too large");
    guest.1.apply(patch(2, &[0x200]), &guest.0, &cpus).unwrap();
}

#[test]
fn it_waits_for_a_vcpu_to_leave_the_bytes() {
    let mut guest = guest();
    let inside = |pauses: u32| Cpus {
        instruction: RUNNING + 0x204,
        stays_for: pauses.into(),
        ..Cpus::default()
    };
    refuses(&mut guest, patch(1, &[0x100, 0x200]), &inside(1000), "a vCPU stays");
    let cpus = inside(3);
    guest.1.apply(patch(1, &[0x100, 0x200]), &guest.0, &cpus).unwrap();
    assert_eq!(cpus.stays_for.get(), 0);
}

#[test]
fn an_interrupt_that_would_return_into_the_bytes_counts_too() {
    const STACKS: u64 = 0xffff_c900_0000_0000;
    let mut guest = guest();
    let words = [
        (0x30000 + 8 * (STACKS >> 39 & 511), 0x31001),
        (0x31000, 0x32001),
        (0x32000, 0x33001),
        // The interrupt's stack, a gap, and the task's.
        (0x33000, 0x34001),
        (0x33010, 0x35001),
        (0x34ff8, STACKS + 0x2800),
        (0x35900, RUNNING + 0x101),
        (0x35908, 0x10),
    ];
    words
        .into_iter()
        .for_each(|(at, word)| guest.0.write_obj::<u64>(word, GuestAddress(at)).unwrap());
    let cpus = Cpus { stack_pointer: Some(STACKS + 0xf00), stays_for: 1000.into(), instruction: 0 };
    refuses(&mut guest, patch(1, &[0x100]), &cpus, "a vCPU stays");
    guest.1.apply(patch(2, &[0x200]), &guest.0, &cpus).unwrap();
}

#[test]
fn what_the_guest_undoes_is_seen_and_not_overwritten() {
    for (address, reason) in [(PHYSICAL + 0x200, "changed f200"), (0x1001, "patch's code")] {
        let (memory, mut patches) = guest();
        let cpus = Cpus::default();
        patches.apply(patch(1, &[0x100, 0x200]), &memory, &cpus).unwrap();
        assert_eq!(patches.describe(&memory)[0]["state"], "applied");
        memory.write_obj(0x90u8, GuestAddress(address)).unwrap();
        let listed = &patches.describe(&memory)[0];
        assert!(listed["state"] == "undone" && listed["error"].as_str().unwrap().contains(reason));
        patches.revert(&[1; 32], &memory, &cpus).unwrap();
        let after = dump(&memory);
        assert_eq!(after[PHYSICAL as usize + 0x100..][..5], ORIGINAL);
        assert_eq!(after[address as usize], 0x90);
    }
}

#[test]
fn a_service_patch_that_fails_is_taken_back_and_stale_reports_are_dropped() {
    let mut services = Services::default();
    services.read_orders(0, 1);
    let generation = services.apply(patch(1, &[0x100])).unwrap();
    let report = |generation, processes| Report { id: [1; 32], generation, processes, error: None };
    services.note(report(generation + 1, 4));
    assert!(services.is_unanswered(generation));
    assert!(services.conclude(generation).unwrap_err().to_string().contains("does not answer"));
    services.note(report(generation, 4));
    assert_eq!(services.describe()[0]["state"], "reverting");
    services.note(report(services.generation(), 0));
    assert_eq!(services.describe().len(), 0);
}

proptest! {
    #[test]
    fn no_address_from_a_guest_or_a_patch_causes_a_panic(
        words in prop::array::uniform8(prop_oneof![any::<u64>(), 0..RAM as u64, u64::MAX - 9000..]),
        is_honest in prop::array::uniform2(any::<bool>()),
    ) {
        let (memory, mut patches) = guest();
        let [a, b, text, page, symbol, instruction, pointer, data] = words;
        let (init_task, init_task_physical) = if is_honest[0] { (RUNNING, PHYSICAL) } else { (a, b) };
        let text = if is_honest[1] { RUNNING + (1 << 30) } else { text };
        let text_pages = vec![page; 2];
        let data_pages = vec![page];
        let offer = Offer { init_task, init_task_physical, return_thunk: a, text, data, text_pages, data_pages };
        let cpus = Cpus { instruction, stack_pointer: Some(pointer), stays_for: 1000.into() };
        patches.apply_at_boot(patch(1, &[0x100])).unwrap();
        patches.accept(offer, &memory, &cpus);
        let is_applied = patches.apply(patch(2, &[symbol]), &memory, &cpus).is_ok();
        prop_assert_eq!(patches.describe(&memory).len(), 1 + usize::from(is_applied));
    }
}
