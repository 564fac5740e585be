//! Boots the default kernel with its functions shuffled. `REKINDLE_BOOTS` sets how often.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use rekindle_e2e::lab::{self, Guest, Kernel, Lab};
use rekindle_e2e::suite::{self, Case};
use rekindle_e2e::{MIB, World, guest};
use rekindle_kernel::kallsyms::Kallsyms;
use rekindle_kernel::plan::Plan;
use rekindle_kernel::{Elf, Relocations, Shuffle, ShuffleMap};
use serde_json::json;

/// The stacks of two sleeping processes, with the offset into each function.
const TRACES: &str = "sleep 99 & a=$!; sleep 99 | cat & b=$!; \
    until grep -q nanosleep /proc/$a/stack && grep -q pipe_read /proc/$b/stack; do :; done; \
    cat /proc/$a/stack /proc/$b/stack";
const WARNINGS: &str = "dmesg | grep -o 'WARNING.*' | sed 's/.* at //'";

struct Fixture(Lab);

impl suite::Fixture for Fixture {
    fn at(folder: PathBuf) -> Self {
        Self(Lab(folder))
    }

    fn prepare(&self) {
        let (lab, publisher) = (&self.0, self.0.world());
        lab.make_guest("small", Kernel::Small, &[], &[]);
        let all = [lab::FUNCTION, lab::INLINED, lab::NEW_DATA].join("\n");
        lab.publish_fixes(Kernel::Small, &[("fix", &all)]);
        let publish = publisher.publish_command(lab.path("key.pub"), "small").limit(guest::LIMIT);
        let publish = publish.flag("--kernel", guest::file("small-sections"));
        publish.flag("--initrd", lab.path("small.initrd")).ok();
    }
}

fn boot(lab: &Lab, host: &World, name: &str, is_shuffled: bool) -> Guest {
    let mut guest = Guest::launch(host, name);
    guest.put("/rekindle/patching", json!({}));
    let dump = host.path(&format!("{name}.symbols"));
    fs::File::create(&dump).unwrap().set_len(8 * MIB).unwrap();
    guest.put(
        "/drives/dump",
        json!({"drive_id": "dump", "is_root_device": false, "path_on_host": dump}),
    );
    guest.boot(Guest::source(lab, "small", ""), 2, is_shuffled);
    guest
}

/// The kernel's lasting functions whose names are unique, by the guest's own account.
fn functions(guest: &mut Guest, host: &World, name: &str) -> HashMap<String, u64> {
    guest.run("dd if=/proc/kallsyms of=/dev/vda obs=64k conv=fsync");
    let dump = fs::read_to_string(host.path(&format!("{name}.symbols"))).unwrap();
    let lines = dump.lines().skip_while(|it| !it.ends_with(" _stext"));
    let mut named = HashMap::<_, Vec<_>>::new();
    for line in lines.take_while(|it| !it.ends_with(" _etext")) {
        named
            .entry(line[19..].to_owned())
            .or_default()
            .push(u64::from_str_radix(&line[..16], 16).unwrap());
    }
    // The trampolines of static calls are not functions.
    named.retain(|name, all| all.len() == 1 && !name.starts_with("__SCT__"));
    named.into_iter().map(|(name, all)| (name, all[0])).collect()
}

fn a_shuffled_guest_works_as_any_other(Fixture(lab): &Fixture) {
    let host = lab.world();
    let (_daemon, _) = host.daemon(&host.repo);
    let mut plain = boot(lab, &host, "plain", false);
    let (linked, traces) = (functions(&mut plain, &host, "plain"), plain.run(TRACES));
    assert!(traces.contains("hrtimer_nanosleep+") && traces.contains("do_syscall_64+"), "{traces}");
    let warnings = plain.run(WARNINGS);
    drop(plain);
    let mut order = Vec::from_iter(linked.keys());
    order.sort_by_key(|name| linked[*name]);
    order.dedup_by_key(|name| linked[*name]);

    let mut guest = boot(lab, &host, "shuffled", true);
    let shuffled = functions(&mut guest, &host, "shuffled");
    assert_eq!(shuffled.len(), linked.len());
    let moved = |name: &String| shuffled[name].wrapping_sub(linked[name]);
    let is_alone = |it: &&[&String]| moved(it[0]) != moved(it[1]) && moved(it[1]) != moved(it[2]);
    let (alone, all) = (order.windows(3).filter(is_alone).count(), order.len());
    eprintln!("{alone} of {all} functions moved on their own; warnings of any boot: {warnings}");
    assert!(alone * 10 >= all * 9, "{alone} of {all} functions moved on their own");

    assert_eq!(guest.run(TRACES), traces);
    assert_eq!(guest.run(WARNINGS), warnings);
    assert_eq!(guest.run("probe efault"), "EFAULT");
    guest.run("insmod /rekindle.ko");
    guest.start_probes("kernel");
    for _ in 0..5 {
        guest.await_probes("000");
        guest.patch("apply", "fix");
        guest.await_probes("111");
        guest.patch("revert", "fix");
    }
    guest.run("killall probe");
    let mut clone = guest.clone_by_snapshot(&host, "clone");
    clone.patch("apply", "fix");
    assert_eq!(clone.run("probe kernel; probe efault"), "111\nEFAULT");
}

fn each_boot_has_another_order(Fixture(lab): &Fixture) {
    let (host, boots) = (lab.world(), lab::setting("REKINDLE_BOOTS", 3));
    let distances = (0..boots).map(|number| {
        let mut guest = Guest::launch(&host, &number.to_string());
        guest.boot(Guest::source(lab, "small", ""), 1, true);
        assert_eq!(
            guest.run(
                "probe efault && insmod /rekindle.ko && cat /sys/class/misc/rekindle/patching"
            ),
            "EFAULT\n0"
        );
        let listed =
            guest.run("grep -m3 -E ' (vfs_read|vfs_write|do_exit)$' /proc/kallsyms | sort -k3");
        let addresses = listed.lines().map(|line| u64::from_str_radix(&line[..16], 16).unwrap());
        let [a, b, c] = Vec::from_iter(addresses)[..] else { panic!("{listed}") };
        (b.wrapping_sub(a), c.wrapping_sub(a))
    });
    assert_eq!(distances.collect::<BTreeSet<_>>().len(), boots);
}

/// From the release, so the plan is the one that `publish` made and signed.
fn run_shuffles_and_patches_at_boot(Fixture(lab): &Fixture) {
    let host = lab.world();
    let arguments = "console=ttyS0 quiet panic=-1 rdinit=/bin/busybox -- sh -c \
                     \"busybox insmod /rekindle.ko; echo sees $(/bin/probe kernel); busybox sleep 99\"";
    let run = host.host("run", "small", &host.repo).args(["--shuffle", "--patch", "fix"]);
    let mut vm = run.flag("--cmdline", arguments).limit(guest::LIMIT / 8).spawn();
    assert_eq!(guest::wait_for_line(&mut vm, "sees "), "111");
}

fn a_kernel_without_a_sound_plan_is_refused(Fixture(lab): &Fixture) {
    let host = lab.world();
    let mut stray = fs::read(lab.path("small.vmlinux")).unwrap();
    // The offset of the text, which follows the plan's magic and its count of pieces.
    let at = Elf::parse(&stray).unwrap().plan.unwrap().start as usize + 20;
    stray[at..at + 4].copy_from_slice(&(1_u32 << 30).to_le_bytes());
    fs::write(host.path("stray"), stray).unwrap();
    let guest = Guest::launch(&host, "vm");
    guest.put(
        "/machine-config",
        json!({"vcpu_count": 1, "mem_size_mib": 128, "shuffle_functions": true}),
    );
    for (kernel, arguments, reason) in [
        (guest::file("small-vmlinux"), "", "`rekindle publish --kernel` makes one"),
        (guest::file("small-kernel"), "", "`rekindle publish --kernel` makes one"),
        (host.path("stray"), "", "points outside it"),
        (lab.path("small.vmlinux"), "nokaslr", "exclude each other"),
    ] {
        guest.put("/boot-source", json!({"kernel_image_path": kernel, "boot_args": arguments}));
        guest.vm.api.start_instance().response().refuses(reason);
    }
}

/// No user of the index by name is built into this kernel, so no guest can check it.
fn symbols_can_still_be_found_by_name(Fixture(lab): &Fixture) {
    let file = fs::read(lab.path("small.vmlinux")).unwrap();
    let elf = Elf::parse(&file).unwrap();
    let part = |range: &std::ops::Range<u64>| &file[range.start as usize..range.end as usize];
    let mut image = vec![0; (elf.memory.end - elf.memory.start) as usize];
    let random = Vec::from_iter((0..1 << 16).map(|_| fastrand::u32(..)));
    let plan = Plan::parse(part(elf.plan.as_ref().unwrap())).unwrap();
    let mut shuffle = Shuffle::new(plan, image.len(), &random).unwrap();
    for segment in &elf.segments {
        let (at, stored) = ((segment.address - elf.memory.start) as usize, part(&segment.file));
        let read = |from: usize, to: &mut [u8]| {
            to.copy_from_slice(&stored[from..][..to.len()]);
            Ok::<_, ()>(())
        };
        shuffle.load(&mut image, at..at + stored.len(), read).unwrap();
    }
    let relocations = Relocations::parse(&file[elf.file_end as usize..]).unwrap();
    shuffle.finish(&mut image, &relocations, elf.memory.start, 0).unwrap();

    let by_name = |bytes: &[u8]| {
        let table = Kallsyms::find(bytes).unwrap();
        let symbols = table.symbols(bytes);
        assert!(symbols.is_sorted_by_key(|symbol| symbol.address));
        let numbers = bytes[table.sequence.unwrap()..].as_chunks().0[..table.count].iter();
        let named = numbers.map(|&[a, b, c]| &symbols[u32::from_be_bytes([0, a, b, c]) as usize]);
        Vec::from_iter(named.map(|symbol| (symbol.name.clone(), symbol.address)))
    };
    let moves = shuffle.moves(elf.memory.start);
    let follow = |(name, at): (String, u64)| (name, ShuffleMap::follow(&moves.0, at));
    assert!(by_name(&file).into_iter().map(follow).eq(by_name(&image)));
}

const WITH_KVM: &[Case<Fixture>] = &[
    ("a_shuffled_guest_works_as_any_other", a_shuffled_guest_works_as_any_other),
    ("run_shuffles_and_patches_at_boot", run_shuffles_and_patches_at_boot),
    ("each_boot_has_another_order", each_boot_has_another_order),
];
const WITHOUT_KVM: &[Case<Fixture>] = &[
    ("a_kernel_without_a_sound_plan_is_refused", a_kernel_without_a_sound_plan_is_refused),
    ("symbols_can_still_be_found_by_name", symbols_can_still_be_found_by_name),
];

fn main() -> ExitCode {
    suite::run(WITH_KVM, WITHOUT_KVM)
}
