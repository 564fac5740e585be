//! Boots releases by their own kernels, which the recovery VM takes out of them.

#[path = "recovery/bad_input.rs"]
mod bad_input;
#[path = "recovery/booting.rs"]
mod booting;
#[path = "recovery/fixture.rs"]
mod fixture;

use std::process::ExitCode;

use fixture::Fixture;
use rekindle_e2e::cases;
use rekindle_e2e::suite::{self, Case};

const WITH_KVM: &[Case<Fixture>] = cases![
    booting::debian_needs_only_its_name_and_then_no_recovery_vm,
    booting::each_compression_is_unpacked_from_a_partition,
    booting::each_file_system_is_read_in_a_logical_partition,
    bad_input::a_release_that_cannot_boot_is_refused_with_the_cause,
    booting::a_healed_image_boots_with_its_origin_down,
    booting::an_update_staged_under_a_running_vm_is_what_the_next_boot_shows,
    booting::an_overlay_keeps_its_kernel_and_cannot_change_it,
    booting::the_operator_overrides_kernel_and_command_line,
];

const WITHOUT_KVM: &[Case<Fixture>] = cases![
    bad_input::publish_refuses_boot_files_that_no_host_could_use,
    bad_input::a_start_is_refused_before_any_vm_runs,
];

fn main() -> ExitCode {
    suite::run(WITH_KVM, WITHOUT_KVM)
}
