//! Debian with systemd, on a read-only root drive of 512 MiB.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rekindle_e2e::{Api, Cmd, Process, World, guest, image};
use serde_json::Value;

use crate::fixture::Fixture;

const REPORT: &str =
    r#"echo "init is: $(cat /proc/1/comm) $(systemctl is-active multi-user.target)""#;

/// It reads past the guest's page cache, so each byte comes from the device now.
const HASH_THE_DISK: &str = r#"
python3 -S <<'END'
import hashlib, mmap, os
disk, buffer, sha = os.open("/dev/vda", os.O_DIRECT), mmap.mmap(-1, 4 << 20), hashlib.sha256()
while count := os.readv(disk, [buffer]):
    sha.update(memoryview(buffer)[:count])
print("sha256:", sha.hexdigest())
END
"#;

/// Keeps OpenSSL from vector instructions, which an emulator runs at half the speed of plain ones.
const PLAIN_SHA: (&str, &str) = ("OPENSSL_ia32cap", "0:0");

enum Disk {
    Sound,
    Damaged,
    Absent,
}

impl Disk {
    /// Returns how many blocks it has damaged.
    fn make(&self, fixture: &Fixture, path: &Path) -> u64 {
        if !matches!(self, Self::Absent) {
            // In large reads: each one is a round trip for the emulated machine.
            let dd =
                Cmd::new("dd").args(["bs=1M", "conv=sparse"]).arg(format!("of={}", path.display()));
            dd.stdin(File::open(fixture.path("debian")).unwrap()).limit(guest::LIMIT).ok();
        }
        if matches!(self, Self::Damaged) { image::damage(path, 10, 1).len() as u64 } else { 0 }
    }
}

fn hashing_job() -> String {
    format!("{REPORT}\nexport {}={}{HASH_THE_DISK}", PLAIN_SHA.0, PLAIN_SHA.1)
}

/// Boots `job`, and lets the guest power off once the disk is whole. Checks the disk, and returns
/// the drive's last status.
fn boot(fixture: &Fixture, host: &World, job: &str, hashes: bool) -> Value {
    let (server, disk) = (host.serve(), host.path("disk"));
    let (console, mut keyboard) = io::pipe().unwrap();
    let job =
        format!("{job}\necho awaiting a line\nread -r line\necho \"typed: $line\"\nstty sane");
    let run = fixture.run(host, "debian", &server.url, &disk, &job).arg("--read-only");
    // Without a head start, an emulated guest may find the disk healed before its first read.
    let run = run.flag("--heal", if hashes { "delayed" } else { "on" });
    let run = run.flag("--cmdline", guest::ARGUMENTS).stdin(console);
    let (mut vm, api) = Api::start(run, &host.path("api.sock"));

    assert_guest_is_up(fixture, &mut vm, hashes);
    vm.wait_for_line("awaiting a line");
    let status = api.wait_until_whole("root");
    let record = api.get("/rekindle/start");
    assert!(record["phases_us"]["guest"].as_u64() > Some(0), "{record}");
    assert_eq!(status["reads"]["failed_requests"], 0);
    assert_eq!(status["root_hash"], fixture.text("debian.root-hash"));

    // More than the serial port's FIFO holds.
    let line = "goodbye".repeat(40);
    writeln!(keyboard, "{line}").unwrap();
    assert_eq!(vm.wait_for_line("typed: "), line);
    let output = vm.wait().exits(0);
    assert!(output.stderr.contains("the guest has powered off"), "{output}");
    assert_disk_is_right(fixture, host, &disk);

    let logged = output.start_record();
    assert_eq!(logged["drives"]["root"]["root_hash"], status["root_hash"]);
    assert_eq!(logged["phases_us"]["machine"], record["phases_us"]["machine"]);
    status
}

fn assert_guest_is_up(fixture: &Fixture, vm: &mut Process, hashes: bool) {
    assert_eq!(guest::wait_for_line(vm, "init is: "), "systemd active");
    if hashes {
        assert_eq!(guest::wait_for_line(vm, "sha256: "), fixture.text("debian.sha256"));
    }
}

fn assert_disk_is_right(fixture: &Fixture, host: &World, disk: &Path) {
    image::assert_same(disk, &fixture.path("debian"));
    // veritysetup cannot read a hash file from the emulated machine's shared file system.
    let tree = host.path("verity");
    image::copy(&fixture.path("debian.verity"), &tree);
    let verify = host.command("veritysetup").arg("verify").arg(disk).env(PLAIN_SHA.0, PLAIN_SHA.1);
    let verify = verify.arg(tree).arg(fixture.text("debian.root-hash"));
    verify.limit(guest::LIMIT).ok();
}

fn boot_and_hash(fixture: &Fixture, disk: &Disk) -> Value {
    let host = fixture.host();
    disk.make(fixture, &host.path("disk"));
    boot(fixture, &host, &hashing_job(), true)
}

pub fn boots_from_a_sound_disk(fixture: &Fixture) {
    let status = boot_and_hash(fixture, &Disk::Sound);
    assert_eq!(status["reads"]["damaged_blocks"], 0);
    assert_eq!(status["healing"]["repaired_blocks"], 0);
    let sources = &status["reads"]["sources"];
    assert!(sources["disk"]["bytes"].as_u64() > Some(200 << 20), "{sources}");
    assert_eq!((&sources["origin"]["bytes"], &sources["origin"]["stalls"]), (&0.into(), &0.into()));
}

pub fn boots_from_a_damaged_disk(fixture: &Fixture) {
    let status = boot_and_hash(fixture, &Disk::Damaged);
    assert_ne!(status["reads"]["damaged_blocks"], 0, "the guest met no damage");
}

pub fn boots_from_no_disk(fixture: &Fixture) {
    let status = boot_and_hash(fixture, &Disk::Absent);
    assert_ne!(status["reads"]["damaged_blocks"], 0, "the guest met no missing block");
    let origin = &status["reads"]["sources"]["origin"];
    assert!(["bytes", "stalls", "stalled_us"].iter().all(|field| origin[field].as_u64() > Some(0)));
}

pub fn the_healer_alone_finishes_the_disk_of_an_idle_guest(fixture: &Fixture) {
    let host = fixture.host();
    let damaged = Disk::Damaged.make(fixture, &host.path("disk"));
    let status = boot(fixture, &host, REPORT, false);
    assert!(status["healing"]["repaired_blocks"].as_u64().unwrap() > damaged / 2, "{status}");
}

pub fn qemu_boots_a_damaged_disk_through_blk(fixture: &Fixture) {
    let host = fixture.host();
    let (server, disk, socket) = (host.serve(), host.path("disk"), host.path("blk.sock"));
    Disk::Damaged.make(fixture, &disk);
    // With the healer off, it is the guest's reads that meet the damage, however slow QEMU is.
    let blk = host.host("blk", "debian", &server.url).args(["--read-only", "--heal", "off"]);
    let mut blk = blk.flag("--disk", &disk).flag("--socket", &socket).spawn();
    blk.wait_for_line("listening on ");

    let mut qemu = host
        .command("qemu-system-x86_64")
        .args("-nodefaults -display none -no-reboot -serial stdio -accel tcg -m 256".split(' '))
        .flag("-object", "memory-backend-memfd,id=ram,size=256M,share=on")
        .flag("-machine", "q35,memory-backend=ram")
        .flag("-chardev", format!("socket,id=blk,path={}", socket.display()))
        .flag("-device", "vhost-user-blk-pci,chardev=blk,num-queues=1")
        .flag("-kernel", fixture.path("kernel"))
        .flag("-initrd", fixture.initrd(&host, &hashing_job()))
        .flag("-append", format!("{} root=/dev/vda ro", guest::ARGUMENTS))
        .limit(guest::LIMIT)
        .spawn();
    assert_guest_is_up(fixture, &mut qemu, true);
    qemu.wait().exits(0);
    blk.kill();

    // A block of zeros is served without a look at the file, so reads leave damage there alone.
    let source = File::open(fixture.path("debian")).unwrap();
    for block in image::differences(&disk, &fixture.path("debian")) {
        let mut bytes = [1; 4096];
        source.read_exact_at(&mut bytes, block * 4096).unwrap();
        assert!(bytes == [0; 4096], "block {block} was read, but not repaired");
    }
}
