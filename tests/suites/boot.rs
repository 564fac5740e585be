//! Boots Debian's kernel from sound, damaged and absent disks.
//!
//! The first run of this program publishes the images. It runs itself again for each case that needs
//! KVM, where that works, which may be an emulated machine.

#[path = "boot/debian.rs"]
mod debian;
#[path = "boot/fixture.rs"]
mod fixture;
#[path = "boot/small.rs"]
mod small;

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use fixture::Fixture;
use libtest_mimic::{Arguments, Trial};
use rekindle_e2e::{Scratch, guest};

/// Tells a later run where the first one has left the fixture.
const FIXTURE_VARIABLE: &str = "REKINDLE_BOOT_FIXTURE";

type Case = (&'static str, fn(&Fixture));

macro_rules! cases {
    ($($module:ident::$case:ident),* $(,)?) => {
        &[$((concat!(stringify!($module), "::", stringify!($case)), $module::$case)),*]
    };
}

const WITHOUT_KVM: &[Case] = cases![debian::qemu_boots_a_damaged_disk_through_blk];

const WITH_KVM: &[Case] = cases![
    debian::the_healer_alone_finishes_the_disk_of_an_idle_guest,
    debian::boots_from_no_disk,
    debian::boots_from_a_damaged_disk,
    debian::boots_from_a_sound_disk,
    small::an_elf_kernel_gets_two_vcpus_and_plain_drives,
    small::a_reboot_ends_the_monitor,
    small::a_lie_about_one_block_fails_that_block_alone,
    small::guest_writes_go_to_the_overlay,
    small::the_api_sets_up_verified_drives_and_reports_on_them,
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

fn with_kvm(fixture: &Path) -> impl Iterator<Item = Trial> {
    WITH_KVM.iter().map(|&(name, _)| {
        let fixture = fixture.to_owned();
        Trial::test(name, move || Ok(guest::run_with_kvm(name, FIXTURE_VARIABLE, &fixture)?))
    })
}

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    // An emulated machine takes a core, and up to 3 GiB.
    arguments.test_threads.get_or_insert(2);
    if let Some(folder) = std::env::var_os(FIXTURE_VARIABLE) {
        let fixture = Arc::new(Fixture::at(folder.into()));
        return libtest_mimic::run(&arguments, trials(WITH_KVM, &fixture)).exit_code();
    }

    let scratch = Scratch::inside(env!("CARGO_TARGET_TMPDIR").as_ref());
    let fixture = Arc::new(Fixture::at(scratch.root().to_owned()));
    let cases: Vec<_> = with_kvm(scratch.root()).chain(trials(WITHOUT_KVM, &fixture)).collect();
    if !arguments.list && cases.iter().any(|case| !arguments.is_filtered_out(case)) {
        fixture.prepare();
    }
    libtest_mimic::run(&arguments, cases).exit_code()
}
