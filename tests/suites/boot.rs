//! Boots Debian's kernel from sound, damaged and absent disks.

#[path = "boot/debian.rs"]
mod debian;
#[path = "boot/fixture.rs"]
mod fixture;
#[path = "boot/small.rs"]
mod small;

use std::process::ExitCode;

use fixture::Fixture;
use rekindle_e2e::cases;
use rekindle_e2e::suite::{self, Case};

const WITHOUT_KVM: &[Case<Fixture>] = cases![debian::qemu_boots_a_damaged_disk_through_blk];

const WITH_KVM: &[Case<Fixture>] = cases![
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

fn main() -> ExitCode {
    suite::run(WITH_KVM, WITHOUT_KVM)
}
