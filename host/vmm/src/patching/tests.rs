//! The state machines on plain memory, with vCPUs that are wherever a test puts them.

use std::cell::Cell;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use rekindle_devices::virtio::GuestRam;
use rekindle_patch::orders::{self, Report};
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
    pauses: Cell<u32>,
}

impl Vcpus for Cpus {
    fn while_paused<T>(&self, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        self.pauses.update(|count| count + 1);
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
        indirect: None,
    };
    let patch = Patch {
        target: Target::Kernel { init_task: LINKED, build_id_at: LINKED + 8 },
        build_id: vec![7; 20],
        code: vec![number; 5000],
        data: vec![number; 8],
        fixups: Vec::new(),
        sites: functions.iter().map(site).collect(),
    };
    let release = format!("fix{number}:1").parse().unwrap();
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
    refuses(&mut guest, patch(2, &[0x200, 0x102]), &cpus, "conflicts with fix1:1");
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
    let cpus =
        Cpus { stack_pointer: Some(STACKS + 0xf00), stays_for: 1000.into(), ..Cpus::default() };
    refuses(&mut guest, patch(1, &[0x100]), &cpus, "a vCPU stays");
    guest.1.apply(patch(2, &[0x200]), &guest.0, &cpus).unwrap();
}

#[test]
fn what_the_guest_undoes_is_seen_and_not_overwritten() {
    for (address, reason) in [(PHYSICAL + 0x200, "changed f200"), (0x1001, "patch's code")] {
        let (memory, mut patches) = guest();
        let cpus = Cpus::default();
        patches.apply(patch(1, &[0x100, 0x200]), &memory, &cpus).unwrap();
        assert_eq!(patches.list(Some(&memory))[0].state, PatchState::Applied);
        memory.write_obj(0x90u8, GuestAddress(address)).unwrap();
        let listed = &patches.list(Some(&memory))[0];
        assert!(listed.state == PatchState::Undone && listed.in_force.is_none());
        assert!(listed.error.as_ref().unwrap().contains(reason));
        patches.revert(&[1; 32], &memory, &cpus).unwrap();
        let after = dump(&memory);
        assert_eq!(after[PHYSICAL as usize + 0x100..][..5], ORIGINAL);
        assert_eq!(after[address as usize], 0x90);
    }
}

fn next_version(number: u8, functions: &[u64]) -> VerifiedPatch {
    let mut next = patch(number, functions);
    next.release = "fix1:2".parse().unwrap();
    next
}

#[test]
fn a_kernel_patch_moves_to_its_next_version_in_one_pause_or_stays() {
    let mut guest = guest();
    let cpus = Cpus::default();
    let at = |memory: &GuestRam, offset| dump(memory)[PHYSICAL as usize + offset..][..5].to_vec();
    guest.1.apply(patch(1, &[0x100, 0x200]), &guest.0, &cpus).unwrap();
    let first = at(&guest.0, 0x200);
    refuses(&mut guest, next_version(2, &[0x200, 0x400]), &cpus, "f400 does not start");

    let (memory, mut patches) = guest;
    patches.apply(next_version(2, &[0x200, 0x300]), &memory, &cpus).unwrap();
    assert_eq!(cpus.pauses.get(), 2);
    assert!(at(&memory, 0x200)[0] == 0xe9 && at(&memory, 0x200) != first);
    assert_eq!(at(&memory, 0x100), ORIGINAL);
    assert_eq!(in_force(patches.list(Some(&memory))), "fix1:2");
    patches.revert(&[2; 32], &memory, &cpus).unwrap();
    assert_eq!([0x200, 0x300].map(|offset| at(&memory, offset)), [ORIGINAL; 2]);
}

fn in_force(patches: Vec<Listed>) -> String {
    patches.into_iter().filter_map(|patch| Some(patch.in_force?.to_string())).collect()
}

fn report(number: u8, generation: u64, error: Option<&str>) -> Report {
    let processes = if error.is_some() { 0 } else { 4 };
    let error = error.map(str::to_owned);
    Report { id: [number; 32], generation, processes, error, ..Report::greeting() }
}

/// With an agent, a module that preloads, and the first patch applied.
fn serving(now: Instant) -> Services {
    let mut services = Services::default();
    services.read_preloads(0, 0);
    services.note(Report::greeting(), now);
    services.read_orders(0, 1, now);
    let generation = services.apply(patch(1, &[0x100])).unwrap();
    services.note(report(1, generation, None), now);
    assert_eq!(services.conclude(generation).unwrap(), 4);
    services
}

#[test]
fn a_service_patch_that_fails_is_taken_back_and_stale_reports_are_dropped() {
    let now = Instant::now();
    let mut services = serving(now);
    let generation = services.apply(patch(2, &[0x200])).unwrap();
    services.note(report(2, generation + 1, None), now);
    assert!(services.is_unanswered(generation));
    assert!(services.conclude(generation).unwrap_err().to_string().contains("does not answer"));
    services.note(report(2, generation, None), now);
    assert_eq!(services.list()[1].state, PatchState::Reverting);
    services.note(report(2, services.generation(), None), now);
    assert_eq!(services.list().len(), 1);
}

#[test]
fn a_report_stands_only_while_the_agent_answers() {
    let began = Instant::now();
    let after = |seconds| began + Duration::from_secs(seconds);
    let mut services = serving(began);
    assert!(!services.tick(after(4), true) && services.tick(after(5), true));
    // A paused guest cannot answer, and runs nothing.
    services.tick(after(100), false);
    services.tick(after(109), true);
    assert_eq!(in_force(services.list()), "fix1:1");

    services.tick(after(110), true);
    let listed = services.list().remove(0);
    assert_eq!((listed.state, listed.processes), (PatchState::Unconfirmed, Some(None)));
    assert!(!services.has_agent() && listed.in_force.is_none());
    services.read_orders(0, 1, after(111));
    assert_eq!(in_force(services.list()), "fix1:1");
    // A new agent has yet to look.
    services.note(Report::greeting(), after(112));
    assert_eq!(services.list()[0].state, PatchState::Waiting);
}

#[test]
fn a_service_patch_whose_next_version_fails_comes_back() {
    let now = Instant::now();
    let mut services = serving(now);
    let order = |services: &mut Services| {
        let mut all = orders::decode(&services.read_orders(0, usize::MAX, now).1).unwrap();
        assert_eq!(all.len(), 1);
        let order = all.remove(0);
        (order.id[0], order.replaces.map(|(id, _)| id[0]), order.is_wanted)
    };
    let first = services.read_preloads(0, usize::MAX).1;
    let generation = services.apply(next_version(2, &[0x100])).unwrap();
    assert_eq!(order(&mut services), (2, Some(1), true));
    assert_eq!(in_force(services.list()), "fix1:1");
    assert_ne!(services.read_preloads(0, usize::MAX).1, first);

    services.note(report(2, generation, Some("it is being debugged")), now);
    assert!(services.read_preloads(0, usize::MAX).1 == first, "new processes get no patch");
    assert_eq!(in_force(services.list()), "fix1:1");
    assert!(services.conclude(generation).unwrap_err().to_string().contains("debugged"));
    assert_eq!(order(&mut services), (1, Some(2), true));
    assert!(services.read_preloads(0, usize::MAX).1 == first);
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
        let cpus = Cpus { instruction, stack_pointer: Some(pointer), stays_for: 1000.into(), ..Cpus::default() };
        patches.apply_at_boot(patch(1, &[0x100])).unwrap();
        patches.accept(offer, &memory, &cpus);
        let is_applied = patches.apply(patch(2, &[symbol]), &memory, &cpus).is_ok();
        prop_assert_eq!(patches.list(Some(&memory)).len(), 1 + usize::from(is_applied));
    }
}
