//! A published snapshot of a guest that can check its own memory, and what the cases share.

use std::fs::{self, File};
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use rekindle_disk::protocol::{Connection, Control, OpenRequest, Purpose, Refusal, client};
use rekindle_e2e::blk::Client;
use rekindle_e2e::fleet::Host;
use rekindle_e2e::function::{self, Vm};
use rekindle_e2e::suite::{self, Fixture as _};
use rekindle_e2e::{Cmd, Process, World, guest, image, pool, project_root, wait_until};
use rustix::mm::{Advice, MapFlags, ProtFlags};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags};
use serde_json::json;

/// Makes this program take the snapshot, into that folder.
pub const TAKE_VARIABLE: &str = "REKINDLE_TAKE_SNAPSHOT";
pub const LIMIT: Duration = Duration::from_secs(120);
pub const NO_HEALER: &[&str] = &["--read-only", "--heal", "off"];

const CASES_WITH_CLONES: [&str; 2] = [
    "clones::twenty_share_their_memory_and_outlive_damage_and_the_daemon",
    "clones::only_what_one_writes_is_changed_and_a_planted_page_is_not_taken",
];

pub struct Fixture(pub PathBuf);

impl suite::Fixture for Fixture {
    fn at(folder: PathBuf) -> Self {
        Self(folder)
    }

    fn prepare(&self) {
        let compile = |source: &str, program| {
            let source = project_root().join("tests/suites/pool").join(source);
            Cmd::new("gcc")
                .args(["-O2", "-static"])
                .flag("-o", self.0.join(program))
                .arg(source)
                .ok();
        };
        compile("writer.c", "writer");
        if !CASES_WITH_CLONES.into_iter().any(suite::includes) {
            return;
        }
        fs::create_dir_all(self.0.join("root/dev")).unwrap();
        compile("guest.c", "root/init");
        symlink(guest::file("small-vmlinux"), self.0.join("kernel")).unwrap();
        let publisher = World { repo: self.0.join("repo"), ..World::new() };
        fs::copy(&publisher.public_key, self.0.join("key.pub")).unwrap();
        publisher.publish(self.0.join("root"), "root");
        suite::run_again_with_kvm(&[], TAKE_VARIABLE, &self.0)
            .unwrap_or_else(|said| panic!("{said}"));
        function::forget_processor_rate(&self.0.join("state"));
        let publish = publisher.publish_command(self.0.join("state"), "warm").arg("--plaintext");
        publish.flag("--memory", self.0.join("state.memory")).ok();
    }
}

impl Fixture {
    pub fn world(&self) -> World {
        World { repo: self.0.join("repo"), public_key: self.0.join("key.pub"), ..World::new() }
    }
}

pub fn take(folder: PathBuf) -> ExitCode {
    let fixture = Fixture::at(folder);
    let world = fixture.world();
    let _daemon = world.daemon(&world.repo);
    let mut vm = monitor(&world, "first");
    let arguments = format!("{} init=/init", guest::ARGUMENTS);
    let image = json!({"name": "root", "heal": "off"});
    for (path, body) in [
        (
            "/boot-source",
            json!({"kernel_image_path": fixture.0.join("kernel"), "boot_args": arguments}),
        ),
        ("/machine-config", json!({"vcpu_count": 1, "mem_size_mib": 64})),
        (
            "/drives/root",
            json!({"drive_id": "root", "is_root_device": true, "is_read_only": true, "image": image}),
        ),
        ("/vsock", json!({"guest_cid": 3, "uds_path": "vsock"})),
    ] {
        vm.api.put(path, &body).done();
    }
    vm.api.start_instance().response().done();
    guest::wait_for_text(&mut vm.process, "the guest is ready");
    assert_eq!(vm.ask("check"), "0 wrong, own 0");
    vm.save("Full", &fixture.0.join("state")).done();
    ExitCode::SUCCESS
}

pub fn monitor(world: &World, name: &str) -> Vm {
    let socket = world.state.join("daemon.sock");
    Vm::launch(world.monitor_command().flag("--daemon-socket", socket), world.path(name))
}

/// A host whose origin has `size` bytes of noise as `web`, and those bytes.
pub fn host(size: u64, settings: &str) -> (Host, Vec<u8>) {
    let world = World::new();
    let source = world.path("web.img");
    image::noise(&source, size, 1);
    (Host::new(world, &source, settings), fs::read(source).unwrap())
}

pub fn held(host: &Host) -> u64 {
    pool::held_by(host.daemon.as_ref().unwrap())
}

pub fn used(host: &Host) -> u64 {
    host.status()["pool"]["used_bytes"].as_u64().unwrap()
}

#[track_caller]
pub fn read_all(client: &mut Client, expected: &[u8]) {
    assert!(client.read(0, expected.len()).unwrap() == expected);
}

/// Reads the drive until `blk` has had `bytes` of it from the pool.
#[track_caller]
pub fn read_until_pooled(client: &mut Client, blk: &Process, expected: &[u8], bytes: u64) {
    wait_until("reads from the pool", LIMIT, || {
        read_all(client, expected);
        pool::mapped_by(blk, "Rss") >= bytes
    });
}

/// The daemon's own disk file of an image that is in use.
pub fn disk_file(status: &serde_json::Value, name: &str) -> PathBuf {
    let is_it = |disk: &&serde_json::Value| disk["name"] == name && disk["drives"][0].is_number();
    status["disks"].as_array().unwrap().iter().find(is_it).unwrap()["disk"].as_str().unwrap().into()
}

/// A monitor of the test's own, which speaks the protocol of `docs/format.md`.
pub struct Impostor {
    _connection: Connection,
    link: OwnedFd,
}

impl Impostor {
    pub fn open(socket: &Path, image: &str, domain: Option<&str>) -> Result<Self, Refusal> {
        let request = OpenRequest {
            is_drive: true,
            takes_pool: true,
            domain: domain.map(str::to_owned),
            ..OpenRequest::new(image.parse().unwrap(), Purpose::Start)
        };
        let (reply, mut connection) = client::call(socket, &Control::Open(request), LIMIT)?;
        let Control::Opened(opened) = reply else { panic!("{reply:?}") };
        assert!(opened.has_pool);
        let link = connection.take_next_files(3 + opened.lenders.len()).unwrap().pop().unwrap();
        Ok(Self { _connection: connection, link })
    }

    /// Those that it has been sent since the last call.
    pub fn segments(&self) -> Vec<File> {
        let next = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut ancillary = RecvAncillaryBuffer::new(&mut space);
            let mut notice = [0; 8];
            let parts = &mut [IoSliceMut::new(&mut notice)];
            let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
            rustix::net::recvmsg(&self.link, parts, &mut ancillary, flags).ok()?;
            match ancillary.drain().next()? {
                RecvAncillaryMessage::ScmRights(mut files) => files.next().map(File::from),
                _ => None,
            }
        };
        std::iter::from_fn(next).collect()
    }

    /// Says that it has read each of these runs of blocks, given as the first and the count.
    pub fn report(&self, reads: &[[u32; 2]]) {
        let words = [u32::MAX; 4].iter().chain(reads.as_flattened());
        let bytes = Vec::from_iter(words.flat_map(|word| word.to_le_bytes()));
        rustix::net::send(&self.link, &bytes, SendFlags::NOSIGNAL).unwrap();
    }
}

/// Reads each hole through a mapping, so that the kernel has a page of zeros there for everyone.
#[expect(unsafe_code)]
pub fn plant_zeros(segment: &File) {
    let len = segment.metadata().unwrap().len() as usize;
    // SAFETY: It is a new mapping, which nothing refers to.
    unsafe {
        let at = rustix::mm::mmap(
            std::ptr::null_mut(),
            len,
            ProtFlags::READ,
            MapFlags::SHARED,
            segment,
            0,
        );
        rustix::mm::madvise(at.unwrap(), len, Advice::LinuxPopulateRead).unwrap();
    }
    assert!(segment.metadata().unwrap().blocks() * 512 >= len as u64);
}
