//! Boots Debian's kernel from sound, damaged and absent disks.
//!
//! The program runs twice. The first run publishes the images, runs the cases that need no KVM,
//! and starts the second where KVM works, which may be an emulated machine.

#[path = "boot/debian.rs"]
mod debian;
#[path = "boot/fixture.rs"]
mod fixture;
#[path = "boot/small.rs"]
mod small;

use std::process::ExitCode;
use std::sync::Arc;

use fixture::Fixture;
use libtest_mimic::{Arguments, Trial};
use rekindle_e2e::{Scratch, guest};

/// Tells the second run where the first one has left the fixture.
const FIXTURE_VARIABLE: &str = "REKINDLE_BOOT_FIXTURE";

type Case = (&'static str, fn(&Fixture));

macro_rules! cases {
    ($($module:ident::$case:ident),* $(,)?) => {
        &[$((concat!(stringify!($module), "::", stringify!($case)), $module::$case)),*]
    };
}

const WITHOUT_KVM: &[Case] = cases![debian::qemu_boots_a_damaged_disk_through_blk];

const WITH_KVM: &[Case] = cases![
    small::an_elf_kernel_gets_two_vcpus_and_plain_drives,
    small::a_reboot_ends_the_monitor,
    small::a_lie_about_one_block_fails_that_block_alone,
    small::guest_writes_go_to_the_overlay,
    small::the_api_sets_up_verified_drives_and_reports_on_them,
    debian::boots_from_a_sound_disk,
    debian::boots_from_a_damaged_disk,
    debian::boots_from_no_disk,
    debian::the_healer_alone_finishes_the_disk_of_an_idle_guest,
];

fn trials(cases: &[Case], fixture: &Arc<Fixture>) -> Vec<Trial> {
    let trial = |&(name, case): &Case| {
        let fixture = fixture.clone();
        Trial::test(name, move || {
            case(&fixture);
            Ok(())
        })
    };
    cases.iter().map(trial).collect()
}

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(1);
    if let Some(folder) = std::env::var_os(FIXTURE_VARIABLE) {
        let fixture = Arc::new(Fixture::at(folder.into()));
        return libtest_mimic::run(&arguments, trials(WITH_KVM, &fixture)).exit_code();
    }

    let scratch = Scratch::inside(env!("CARGO_TARGET_TMPDIR").as_ref());
    let fixture = Arc::new(Fixture::at(scratch.root().to_owned()));
    let [native, nested] = [WITHOUT_KVM, WITH_KVM].map(|cases| trials(cases, &fixture));
    let any_chosen =
        |trials: &[Trial]| trials.iter().any(|trial| !arguments.is_filtered_out(trial));
    let needs_kvm = any_chosen(&nested);
    if arguments.list || !(needs_kvm || any_chosen(&native)) {
        return libtest_mimic::run(&arguments, native.into_iter().chain(nested).collect())
            .exit_code();
    }

    fixture.prepare();
    let mut passed = !libtest_mimic::run(&arguments, native).has_failed();
    if needs_kvm {
        let second_run = guest::rerun_with_kvm().env(FIXTURE_VARIABLE, scratch.root()).status();
        passed &= second_run.unwrap().success();
    }
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
