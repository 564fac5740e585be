//! Boots Debian's stock kernel at addresses that the monitor chose.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use rekindle_e2e::suite::{self, Case};
use rekindle_e2e::{Cmd, World, guest};

/// The drive shows only if the modules for virtio have loaded and work.
const JOB: &str = r#"
    echo "text: $(grep -m1 ' _text$' /proc/kallsyms | cut -c-16)"
    echo "physical: $(awk '/Kernel code/ {print $1}' /proc/iomem | cut -d- -f1)"
    echo "flags: $(od -An -tx1 -j529 -N1 /sys/kernel/boot_params/data)"
    echo "modules: $(grep -c ^virtio_blk /proc/modules) $(head -c4 /dev/vda)"
"#;
const LINKED: Place = Place { text: 0xffff_ffff_8100_0000, physical: 0x100_0000, is_told: false };

struct Fixture(PathBuf);

impl suite::Fixture for Fixture {
    fn at(folder: PathBuf) -> Self {
        Self(folder)
    }

    fn prepare(&self) {
        let path = |name| self.0.join(name);
        guest::add_job(&guest::file("initrd"), JOB, &path("initrd"));
        fs::write(path("data"), "data").unwrap();
        let publisher = World { repo: path("repo"), ..World::new() };
        let publish = publisher.publish_command(path("data"), "debian");
        let publish =
            publish.flag("--kernel", guest::file("kernel")).flag("--initrd", path("initrd"));
        publish.limit(guest::LIMIT).ok();
        fs::copy(&publisher.public_key, path("key.pub")).unwrap();

        // binutils finds where the ELF file ends, independently of us.
        let split = r#"
            field() { readelf -h "$0" | sed -n "s/.*$1 section headers: *\([0-9]*\).*/\1/p"; }
            end=$(($(field 'Start of') + 64 * $(field 'Number of')))
            head -c $end "$0" >vmlinux; tail -c +$((end + 1)) "$0" >vmlinux.relocs"#;
        Cmd::new("sh").args(["-ec", split]).arg(guest::file("vmlinux")).current_dir(&self.0).ok();
    }
}

#[derive(Debug, PartialEq)]
struct Place {
    text: u64,
    physical: u64,
    /// The flag that makes the kernel randomize its other regions.
    is_told: bool,
}

impl Fixture {
    fn host(&self) -> World {
        World { repo: self.0.join("repo"), public_key: self.0.join("key.pub"), ..World::new() }
    }
}

fn boot(host: &World, flags: &[PathBuf], more: &str) -> Place {
    let run = host.host("run", "debian", &host.repo).args(flags).args(["--memory", "256"]);
    // The self-tests of the kernel's ciphers take seconds under emulation.
    let arguments = format!("{} stay_in_initrd cryptomgr.notests {more}", guest::ARGUMENTS);
    let mut vm = run.flag("--cmdline", arguments).limit(guest::LIMIT).spawn();
    let mut number =
        |marker| u64::from_str_radix(guest::wait_for_line(&mut vm, marker).trim(), 16).unwrap();
    let (text, physical, flags) = (number("text: "), number("physical: "), number("flags: "));
    assert_eq!(vm.wait_for_line("modules: "), "1 data");
    let record = vm.wait().exits(0).start_record();
    assert_eq!(record["boot"]["kaslr_us"].is_u64(), !more.contains("nokaslr"), "{record}");
    Place { text, physical, is_told: flags & 2 != 0 }
}

fn most_of_ten_boots_differ(fixture: &Fixture) {
    let host = fixture.host();
    let places: Vec<_> = (0..10).map(|_| boot(&host, &[], "")).collect();
    let distinct = |of: fn(&Place) -> u64| places.iter().map(of).collect::<BTreeSet<_>>().len();
    // With 90 physical slots, fewer than six come once in a million runs.
    assert!(distinct(|at| at.text) > 5 && distinct(|at| at.physical) > 5, "{places:x?}");
    assert!(places.iter().all(|at| at.is_told && at.text % (2 << 20) == 0), "{places:x?}");
}

fn nokaslr_keeps_the_linked_address(fixture: &Fixture) {
    let host = fixture.host();
    for _ in 0..2 {
        assert_eq!(boot(&host, &[], "nokaslr"), LINKED);
    }
}

fn an_elf_kernel_takes_relocations_from_beside_it(fixture: &Fixture) {
    let (host, path) = (fixture.host(), |name| fixture.0.join(name));
    let flags = ["--kernel".into(), path("vmlinux"), "--initrd".into(), path("initrd")];
    // One boot in 500 draws the linked address.
    assert!((0..3).any(|_| boot(&host, &flags, "").text != LINKED.text));
}

const CASES: &[Case<Fixture>] = &[
    ("most_of_ten_boots_differ", most_of_ten_boots_differ),
    ("nokaslr_keeps_the_linked_address", nokaslr_keeps_the_linked_address),
    (
        "an_elf_kernel_takes_relocations_from_beside_it",
        an_elf_kernel_takes_relocations_from_beside_it,
    ),
];

fn main() -> ExitCode {
    suite::run(CASES, &[])
}
