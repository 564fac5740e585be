//! Attestation, with Debian's stock kernel, OpenSSH on both sides, and `tpm2-tools` as a second opinion.

#[path = "attest/bad_input.rs"]
mod bad_input;
#[path = "attest/entry.rs"]
mod entry;
#[path = "attest/forgery.rs"]
mod forgery;
#[path = "attest/guard.rs"]
mod guard;
#[path = "attest/login.rs"]
mod login;
#[path = "attest/patches.rs"]
mod patches;
#[path = "attest/permits.rs"]
mod permits;
#[path = "attest/site.rs"]
mod site;

use std::path::PathBuf;
use std::process::ExitCode;

use rekindle_e2e::lab::{self, Kernel, Lab};
use rekindle_e2e::suite::{self, Case};
use rekindle_e2e::{Cmd, attested, binary, cases, guest, project_root};

pub struct Fixture(Lab);

impl suite::Fixture for Fixture {
    fn at(folder: PathBuf) -> Self {
        Self(Lab(folder))
    }

    fn prepare(&self) {
        let lab = &self.0;
        let [tamper, probe, nginx] = ["tamper", "probe", "nginx"].map(|name| lab.path(name));
        let source = project_root().join("tests/suites/attest/tamper.c");
        Cmd::new("gcc").args(["-O2", "-s"]).arg(source).flag("-o", &tamper).ok();
        let dump = Cmd::new("debugfs").args(["-R", "dump /usr/sbin/nginx nginx"]);
        dump.arg(guest::file("a")).current_dir(&lab.0).ok();
        lab.publish_nginx_fix(&nginx);
        let modules = Cmd::new("find").arg(guest::file("kernel").with_file_name("lib"));
        let overlay = modules.args(["-name", "overlay.ko"]).ok().stdout.trim().into();
        let mut files = vec![tamper, overlay, binary("rekindle-patcher"), lab.path("nginx-fix")];
        files.push("/bin/busybox".into());
        if WITH_PATCHES.iter().any(|(name, _)| suite::includes(name)) {
            lab::build_probe(&probe);
            lab.publish_fixes(Kernel::Debian6_1, &[("function", lab::FUNCTION)]);
            lab.publish_variant("misplaced", "nginx-fix", |it| it.sites[0].symbol += 5);
            files.extend([probe, guest::file("module")]);
        }
        attested::prepare(lab, &files, &guest::file("witness"));
    }
}

const WITH_PATCHES: &[Case<Fixture>] = cases![
    patches::a_service_and_the_kernel_are_patched_and_verified,
    patches::without_a_required_patch_nobody_logs_in,
];

const WITHOUT_PATCHES: &[Case<Fixture>] = cases![
    login::under_systemd_a_changed_program_on_the_disk_ends_logins,
    guard::no_way_in_is_open_and_harmless_acts_conform,
    login::an_unlisted_program_in_tmpfs_ends_logins,
    permits::they_are_listed_and_revoked_and_a_run_drafts_a_policy,
    login::a_violation_can_pause_or_stop_the_vm,
    login::an_impostor_with_the_same_key_cannot_sign,
    permits::one_that_expires_after_its_file_has_run_stops_the_vm,
    guard::the_end_of_the_witness_is_a_violation,
    entry::only_a_policy_lets_the_host_in,
    forgery::false_evidence_is_refused,
];

fn main() -> ExitCode {
    suite::run(
        &[WITH_PATCHES, WITHOUT_PATCHES].concat(),
        cases![
            bad_input::an_attester_serves_one_boot_and_takes_its_tpm_with_it,
            bad_input::mistakes_are_named,
            permits::a_revoked_one_is_refused_by_name,
        ],
    )
}
