//! A repository of Debian, and of small images whose initrd says what it was booted with.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use rekindle_e2e::{Cmd, Release, World, guest, image, suite};
use rekindle_format::{Boot, Digest, Geometry, Stream};

pub const COMPRESSIONS: [&str; 3] = ["gzip", "zstd", "xz"];
/// Images with an MBR, whose logical partition has this file system.
pub const FILE_SYSTEMS: [(&str, &str); 4] = [
    ("ext4", "mke2fs -qt ext4 -d files part"),
    ("fat", "mkfs.fat -F 32 -s 1 part; mcopy -si part files/* ::"),
    ("btrfs", "mkfs.btrfs -qr files part"),
    (
        "xfs",
        r"printf 'x\n0 0\nd--755 0 0\n' >proto
          for f in vmlinuz-1 initrd.img-1; do echo $f ---644 0 0 files/$f; done >>proto
          echo '$' >>proto; mkfs.xfs -qp proto part",
    ),
];
pub const PARTITION_UUID: &str = "01234567-89ab-cdef-0123-456789abcdef";

const JOB: &str = r#"
    echo "arguments: $(cat /proc/cmdline)"
    echo "kernel: $(uname -r)"
    if grep -q wreck /proc/cmdline; then dd if=/dev/zero of=/dev/vda bs=1M count=8 conv=fsync; fi
    if grep -q linger /proc/cmdline; then read -r _; echo "disk: $(sha256sum </dev/vda)"; fi
"#;

/// Releases of `broken`, from version 2 on: how each manifest lies, and what a host says to that.
pub type Lie = (fn(&mut Boot), &'static str);
pub const LIES: [Lie; 8] = [
    (|boot| boot.kernel.path = "/absent".into(), "/absent: file not found"),
    (|boot| boot.kernel.path = "/cut".into(), "/cut: its gzip data is damaged"),
    (|boot| boot.kernel.path = "/bomb".into(), "/bomb: it unpacks to more than"),
    (|boot| boot.kernel.path = "/circle".into(), "too many levels"),
    (|boot| (boot.kernel.path, boot.kernel.size) = ("/maze1".into(), 1), "loop"),
    (
        |boot| boot.kernel.sha256 = Digest::of(b"another"),
        "does not unpack to what the manifest says",
    ),
    (|boot| boot.partition = Some(1), "the disk has no partition 1"),
    (|boot| boot.stream = "zeros".into(), "the file system cannot be read"),
];

pub struct Fixture(PathBuf);

impl suite::Fixture for Fixture {
    fn at(folder: PathBuf) -> Self {
        Self(folder)
    }

    fn prepare(&self) {
        for name in ["small-kernel", "small-vmlinux", "vmlinux"] {
            symlink(guest::file(name), self.path(name)).unwrap();
        }
        guest::add_job(&guest::file("initrd"), JOB, &self.path("initrd"));
        let publisher = World { repo: self.path("repo"), ..World::new() };
        fs::copy(&publisher.public_key, self.path("key.pub")).unwrap();
        let publish = |source, name| {
            publisher
                .publish_command(self.path(source), name)
                .current_dir(&self.0)
                .limit(guest::LIMIT)
        };
        // It takes minutes to make, and one long case needs it.
        if suite::includes("booting::debian_needs_only_its_name_and_then_no_recovery_vm") {
            symlink(guest::file("bootable"), self.path("bootable")).unwrap();
            publish("bootable", "debian").flag("--cmdline", guest::ARGUMENTS).ok();
        }

        self.shell(&format!(
            "mkdir -p small/boot small/etc/kernel; touch small/etc/os-release; echo data >data
             cp small-kernel small/boot/vmlinuz-1; cp initrd small/boot/initrd.img-1
             echo {} stay_in_initrd from=disk >small/etc/kernel/cmdline",
            guest::ARGUMENTS
        ));
        publish("small", "small").ok();
        publish("small", "small").args(["--channel", "next", "--cmdline", &arguments("v=2")]).ok();
        let named = ["--kernel", "small-kernel", "--initrd", "initrd", "--cmdline"];
        publish("data", "named").args(named).arg(arguments("from=flag")).ok();
        publish("data", "data").ok();
        for (version, more) in [("v1", "linger v=1"), ("v2", "v=2")] {
            image::noise(&self.path(version), 64 << 10, more.len() as u64);
            publish(version, "updated").args(named).arg(arguments(more)).ok();
            let channel = publisher.repo.join("updated/channels/latest");
            fs::copy(channel, self.path(&format!("{version}.channel"))).unwrap();
        }

        self.shell("cp -r small/boot files");
        let is_needed = suite::includes("booting::each_file_system_is_read_in_a_logical_partition");
        for (name, make) in FILE_SYSTEMS.into_iter().filter(|_| is_needed) {
            self.shell(&format!(
                "truncate -s 300M part; {make}; dd if=part of=mbr bs=1M seek=2 conv=sparse
                 printf 'label: dos\\n2048,,E\\n4096,' | sfdisk -q --no-tell-kernel mbr"
            ));
            publish("mbr", name).flag("--cmdline", arguments(name)).ok();
            self.shell("rm part mbr");
        }

        let packers = ["gzip -1", "zstd --long=27", "xz --check=crc32 --x86 --lzma2=preset=0"];
        for (name, packer) in COMPRESSIONS.into_iter().zip(packers) {
            self.shell(&format!(
                "{packer} <small-vmlinux >small/boot/vmlinuz-1; rm -f gpt; truncate -s 34M gpt
                 printf 'label: gpt\\nstart=2048,uuid={PARTITION_UUID}' | sfdisk -q gpt
                 mke2fs -qFt ext4 -E offset=1048576 -d small gpt 31M"
            ));
            publish("gpt", name).ok();
        }

        // The maze's two links lead to each other in hundreds of steps. The bomb is 4 GiB of LZ4 blocks.
        self.shell(
            r#"mkdir -p broken/m/z; cd broken; cp ../small-kernel vmlinuz; ln -s circle circle
            gzip -1 <../small-vmlinux | head -c 100000 >cut
            head -c 8M /dev/zero | lz4 -l -9 >../block; for _ in $(seq 512); do cat ../block; done >bomb
            for n in 1 2; do ln -s "m/$(yes z/../ | head -190 | tr -d '\n')../maze$((3 - n))" maze$n; done"#,
        );
        publish("broken", "broken").flag("--initrd", "data").ok();
        let first = Release::open(&publisher.repo, "broken", 1).manifest;
        let zeros = Stream::zeros(&Geometry::new(1 << 20).unwrap());
        for (version, (lie, _)) in (2..).zip(LIES) {
            let mut manifest = first.clone();
            let boot = manifest.boot.as_mut().unwrap();
            (boot.stream, boot.kernel.path, boot.initrd) = ("disk".into(), "/vmlinuz".into(), None);
            lie(boot);
            manifest.streams.insert("zeros".into(), zeros.clone());
            manifest.version = version;
            publisher.sign(&manifest);
        }
    }
}

/// A command line for the small images.
pub fn arguments(more: &str) -> String {
    format!("{} stay_in_initrd {more}", guest::ARGUMENTS)
}

impl Fixture {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    fn shell(&self, script: &str) {
        Cmd::new("sh").args(["-ec", script]).current_dir(&self.0).limit(guest::LIMIT).ok();
    }

    /// A host that has nothing yet, and trusts the publisher.
    pub fn host(&self) -> World {
        World { repo: self.path("repo"), public_key: self.path("key.pub"), ..World::new() }
    }
}

/// With no default kernel to fall back on, and no healer to share an emulated CPU with.
pub fn run(host: &World, image: &str, origin: impl AsRef<std::ffi::OsStr>) -> Cmd {
    let run = host.host("run", image, origin).args(["--memory", "256", "--heal", "off"]);
    run.env("REKINDLE_GUEST_DIR", host.path("nowhere")).limit(guest::LIMIT)
}
