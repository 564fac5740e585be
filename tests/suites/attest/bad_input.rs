//! The attester and the commands, with no guest.

use std::fs;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rekindle_devices::tpm::attester::{self, BootReport, Notice, Request};
use rekindle_e2e::attested::{publish_command, write_policy};
use rekindle_e2e::{MIB, World, guest, image, wait_until};
use rekindle_format::Digest;

use crate::Fixture;

/// `TPM2_PCR_Read` of PCR 9, and `TPM2_PCR_Reset` of it.
const READ: &[u8] = b"\x80\x01\0\0\0\x14\0\0\x01\x7e\0\0\0\x01\0\x0b\x03\0\x02\0";
const RESET: &[u8] = b"\x80\x02\0\0\0\x1b\0\0\x01\x3d\0\0\0\x09\0\0\0\x09\x40\0\0\x09\0\0\0\0\0";

pub fn an_attester_serves_one_boot_and_takes_its_tpm_with_it(Fixture(lab): &Fixture) {
    let host = lab.world();
    let (socket, mut rng) = (host.path("socket"), fastrand::Rng::with_seed(1));
    let policy = write_policy(&host, "policy", "");
    let mut process =
        host.rekindle("attester").flag("--socket", &socket).flag("--policy", policy).spawn();
    process.wait_for_line("listening on ");
    let children =
        fs::read_to_string(format!("/proc/{0}/task/{0}/children", process.id())).unwrap();
    let mut stream = UnixStream::connect(&socket).unwrap();
    attester::greet(&mut stream).unwrap();
    assert!(UnixStream::connect(&socket).is_err());

    let ask = |request: &Request, payload: &[u8]| {
        attester::send(&stream, request, payload).unwrap();
        attester::receive::<Notice>(&stream).unwrap()
    };
    let is_refused = |(notice, _): (Notice, _)| matches!(notice, Notice::Refused { .. });
    assert!(is_refused(ask(&Request::Tpm, READ)));
    let boot = Request::Boot(Box::new(BootReport {
        manifest: None,
        root: None,
        keeps_overlay: false,
        kernel: Digest::ZERO_BLOCK,
        relocations: None,
        initrd: None,
        cmdline: String::new(),
    }));
    let (Notice::Violated(why), _) = ask(&boot, b"") else { panic!("no violation") };
    assert_eq!(why.reason, "the VM was not booted from a release");
    assert_eq!(attester::receive::<Notice>(&stream).unwrap().0, Notice::Done);
    assert!(is_refused(ask(&boot, b"")));

    // No command of a guest's changes what was measured, or upsets the TPM.
    let pcr = || *ask(&Request::Tpm, READ).1.last_chunk::<32>().unwrap();
    let before = pcr();
    assert_ne!(before, [0; 32]);
    assert_ne!(ask(&Request::Tpm, RESET).1[6..10], [0; 4]);
    for _ in 0..2000 {
        let mut command =
            [RESET, &Vec::from_iter((0..rng.usize(..40)).map(|_| rng.u8(..3)))].concat();
        (command[5], command[9]) = (command.len() as u8, rng.u8(0x1f..0x99));
        let at = rng.usize(..command.len() * 2);
        command.get_mut(at).into_iter().for_each(|byte| *byte = rng.u8(..));
        assert!(ask(&Request::Tpm, &command).1.len() >= 10);
    }
    assert_eq!(pcr(), before);

    rustix::process::kill_process(
        rustix::process::Pid::from_raw(process.id() as i32).unwrap(),
        rustix::process::Signal::KILL,
    )
    .unwrap();
    process.wait();
    wait_until("the end of swtpm", Duration::from_secs(60), || {
        fs::read(format!("/proc/{}/cmdline", children.trim())).unwrap_or_default().is_empty()
    });
}

pub fn mistakes_are_named(Fixture(lab): &Fixture) {
    let host = lab.world();
    let attester = || host.rekindle("attester").flag("--socket", "socket");
    let with = |more: &str| attester().flag("--policy", write_policy(&host, "policy", more));
    attester().flag("--swtpm", "/absent").run().refuses(1, &["/absent", "install swtpm"]);
    with("min_verison = 1").run().refuses(1, &["line 3", "min_verison"]);
    with("").flag("--ssh-key", &host.key).run().refuses(1, &["one of the policy's signers"]);
    with("").flag("--permit", &host.public_key).run().refuses(1, &["cannot use a permit"]);
    let listening = with("").flag("--listen", "127.0.0.1:0");
    listening.flag("--host-tpm", host.path("absent")).run().refuses(1, &["absent"]);
    let attest = host.rekindle("attest").flag("--policy", "policy").flag("--evidence", "policy");
    attest.flag("--nonce", "00".repeat(32)).run().refuses(1, &["not Rekindle's evidence"]);

    let noise = host.path("noise");
    image::noise(&noise, MIB, 1);
    let publisher = World::new();
    let publish = || publish_command(&publisher, &noise);
    let with_initrd = || publish().flag("--initrd", guest::file("network-initrd"));
    publish().run().refuses(1, &["no initrd"]);
    publish().flag("--initrd", &noise).run().refuses(1, &["initrd cannot be listed"]);
    with_initrd().flag("--cmdline", "ima_hash=sha1").run().refuses(1, &["leave ima_hash=sha1 out"]);
    with_initrd().run().refuses(1, &["no ext4"]);
}
