//! Plain `ssh` gets in to a sound VM, and to no other.

use std::fs::{self, File};
use std::time::Duration;

use rekindle_e2e::attested::{ARGUMENTS, QUICK, WHOLE, Web};
use rekindle_e2e::lab::Lab;
use rekindle_e2e::{guest, wait_until};
use serde_json::json;

use crate::Fixture;
use crate::site::{Site, attester_of, status};

/// Leaves `/tmp/intruder` in tmpfs, where no release has it.
const MAKE_INTRUDER: &str = "cp /bin/echo /tmp/intruder && echo >>/tmp/intruder";

#[track_caller]
fn nobody_gets_in(lab: &Lab, web: &Web) {
    let before = status(web);
    assert_eq!(web.ssh(lab, "echo in").exits(255).stdout, "");
    let after = status(web);
    assert_eq!(after["signatures"], before["signatures"]);
    assert!(after["refused_signatures"].as_u64() > before["refused_signatures"].as_u64());
}

/// The guest runs `script`, which prints the digest of `file` and then runs it.
fn running_it_ends_logins(lab: &Lab, site: &Site, web: &Web, file: &str, script: &str) {
    let said = web.ssh(lab, script).exits(0).stdout;
    let digest = said.split(' ').next().unwrap();
    assert_eq!(status(web)["state"], "violated");
    nobody_gets_in(lab, web);
    assert_eq!(status(web)["violation"]["file"], file);
    site.attest(web).run().refuses(4, &[digest, file]);
    let report = site.attest(web).arg("--json").run().exits(4).json();
    assert_eq!(
        (&report["violation"]["digest"], &report["conforms"]),
        (&json!(digest), &json!(false))
    );
}

pub fn an_unlisted_program_in_tmpfs_ends_logins(Fixture(lab): &Fixture) {
    let site = Site::new(lab);
    let web = site.boot(QUICK, 1, &[]);
    // The key comes from the verifier, as a tenant would get it.
    let line = site.attest(&web).flag("--known-host", "web").ok().stdout;
    let login = web.ssh_command(
        lab,
        line.trim().strip_prefix("web ").unwrap(),
        "cat /sys/class/tpm/tpm0/tpm_version_major",
    );
    assert_eq!(login.ok().stdout, "2\n");

    // A signer can allow more, and nobody else can.
    let (script, stranger) = (site.host.path("script"), site.host.path("stranger"));
    fs::write(&script, "#!/bin/sh\necho allowed\n").unwrap();
    site.host.rekindle("keygen").arg(&stranger).ok();
    let allow = |key| {
        let allow = site.host.rekindle("allow").arg(&script).flag("--name", "web");
        allow.flag("--key", key).flag("--to", attester_of(&web)).run()
    };
    allow(&stranger).refuses(4, &["refuses the permit"]);
    allow(&site.host.key).exits(0);
    let key = web.told("SSH host key: ");
    let upload = web.ssh_command(lab, &key, "cat >/tmp/x && chmod +x /tmp/x && /tmp/x");
    assert_eq!(upload.stdin(File::open(&script).unwrap()).ok().stdout, "allowed\n");
    assert_eq!(site.attest(&web).arg("--json").ok().json()["release"], QUICK);

    let script =
        format!("{MAKE_INTRUDER} && sha256sum /tmp/intruder && /tmp/intruder && rm /tmp/intruder");
    // The kernel names it from the initrd's root, in which this guest stays.
    running_it_ends_logins(lab, &site, &web, "/sysroot/tmp/intruder", &script);

    web.vm
        .save("Full", &site.host.path("snapshot"))
        .refuses("a microVM with a TPM has no snapshots");
}

pub fn under_systemd_a_changed_program_on_the_disk_ends_logins(Fixture(lab): &Fixture) {
    let site = Site::new(lab);
    let web = site.boot(WHOLE, 1, &[]);
    web.ssh(lab, "systemctl is-system-running --wait; /usr/bin/id").exits(0);
    web.fetch_page();
    site.attest(&web).ok();
    let script = "id >/dev/null && echo >>/usr/bin/id && sha256sum /usr/bin/id && id";
    running_it_ends_logins(lab, &site, &web, "/usr/bin/id", script);
}

pub fn a_violation_can_pause_or_stop_the_vm(Fixture(lab): &Fixture) {
    let site = Site::new(lab);
    let intrude = |web: &Web| {
        let script = format!("{MAKE_INTRUDER} && /tmp/intruder it-ran");
        web.ssh_command(lab, &web.told("SSH host key: "), &script).spawn()
    };
    let mut web = site.boot(QUICK, 1, &["--on-violation", "pause"]);
    let mut login = intrude(&web);
    wait_until("the pause", guest::LIMIT, || {
        std::thread::sleep(Duration::from_millis(250));
        web.vm.api.get("/")["state"] == "Paused"
    });
    assert_eq!(login.stdout(), "");
    let digest = status(&web)["violation"]["digest"].as_str().unwrap().to_owned();
    site.attest(&web).run().refuses(4, &[&digest, "/tmp/intruder", "does not allow"]);
    web.vm.set_state("Resumed").done();
    assert_eq!(login.wait().exits(0).stdout, "it-ran\n");
    nobody_gets_in(lab, &web);
    web.vm.process.kill();

    let mut web = site.boot(QUICK, 2, &["--on-violation", "stop"]);
    let login = intrude(&web);
    let log = web.vm.process.wait().exits(4).stderr;
    assert!(log.contains(&format!("has run \"/sysroot/tmp/intruder\", sha256 {digest},")), "{log}");
    assert_eq!(login.stdout(), "");
}

pub fn an_impostor_with_the_same_key_cannot_sign(Fixture(lab): &Fixture) {
    let site = Site::new(lab);
    site.host.rekindle("keygen").arg("ssh-key").ok();
    let key = site.host.path("ssh-key");
    let with_key = ["--ssh-key", key.to_str().unwrap()];
    let mut sound = site.boot(QUICK, 1, &with_key);
    sound.ssh(lab, "true").exits(0);
    // The host itself changes.
    site.tpm.tool("pcrextend").arg(format!("7:sha256={}", "22".repeat(32))).ok();
    nobody_gets_in(lab, &sound);
    site.attest(&sound).run().refuses(4, &["the host's PCR 7"]);
    sound.vm.process.kill();

    let site = Site::new(lab);
    let ours = "ima_template_fmt=d-ng ima_hash=sha256 rdinit=/rekindle-witness";
    let cmdline = format!("{ours} {ARGUMENTS} stay_in_initrd init=/bin/sh");
    let impostor = site.boot(QUICK, 2, &[&with_key[..], &["--cmdline", &cmdline]].concat());
    assert_eq!(impostor.told("SSH host key: "), sound.told("SSH host key: "));
    nobody_gets_in(lab, &impostor);
}
