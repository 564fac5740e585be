//! Attestation, with Debian's stock kernel, OpenSSH on both sides, and `tpm2-tools` as a second opinion.

#[path = "attest/bad_input.rs"]
mod bad_input;
#[path = "attest/forgery.rs"]
mod forgery;
#[path = "attest/login.rs"]
mod login;
#[path = "attest/site.rs"]
mod site;

use std::path::PathBuf;
use std::process::ExitCode;

use rekindle_e2e::lab::Lab;
use rekindle_e2e::{attested, cases, suite};

pub struct Fixture(Lab);

impl suite::Fixture for Fixture {
    fn at(folder: PathBuf) -> Self {
        Self(Lab(folder))
    }

    fn prepare(&self) {
        attested::prepare(&self.0);
    }
}

fn main() -> ExitCode {
    suite::run::<Fixture>(
        cases![
            login::under_systemd_a_changed_program_on_the_disk_ends_logins,
            login::an_unlisted_program_in_tmpfs_ends_logins,
            login::a_violation_can_pause_or_stop_the_vm,
            login::an_impostor_with_the_same_key_cannot_sign,
            forgery::false_evidence_is_refused,
        ],
        cases![
            bad_input::an_attester_serves_one_boot_and_takes_its_tpm_with_it,
            bad_input::mistakes_are_named,
        ],
    )
}
