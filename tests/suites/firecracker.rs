//! The monitor in Firecracker's place: each feature from inside a guest, with the sandbox on.
//!
//! `FIRECRACKER_BIN` may name a stock Firecracker, with its `jailer` beside it, and
//! `REKINDLE_EARLIER_VMM` the monitor of an earlier release.

#[path = "firecracker/clients.rs"]
mod clients;
#[path = "firecracker/devices.rs"]
mod devices;
#[path = "firecracker/filters.rs"]
mod filters;
#[path = "firecracker/fixture.rs"]
mod fixture;
#[path = "firecracker/machine.rs"]
mod machine;
#[path = "firecracker/network.rs"]
mod network;
#[path = "firecracker/openapi.rs"]
mod openapi;
#[path = "firecracker/platforms.rs"]
mod platforms;
#[path = "firecracker/process.rs"]
mod process;
#[path = "firecracker/table.rs"]
mod table;
#[path = "firecracker/transports.rs"]
mod transports;
#[path = "firecracker/vm.rs"]
mod vm;

use std::process::ExitCode;

use fixture::Fixture;
use rekindle_e2e::cases;
use rekindle_e2e::suite::{self, Case};

const WITH_KVM: &[Case<Fixture>] = cases![
    table::sequences_with_a_machine,
    devices::drives_of_each_kind_change_and_pause,
    devices::vsock_entropy_and_balloon,
    transports::each_device_over_mmio_survives_a_snapshot,
    transports::each_device_over_pci_survives_a_snapshot,
    transports::devices_come_and_go_on_pci,
    filters::filters_bind_the_vcpus_and_the_started_main_thread,
    platforms::flintlock_gets_a_macvtap_and_metadata,
    platforms::kata_swaps_its_pool_of_empty_drives,
    platforms::the_template_t2_starts_or_is_refused_by_name,
    network::tap_with_offloads_limits_and_mmds_v2,
    machine::threads_huge_pages_a_template_and_a_serial_file,
    machine::an_msr_template_and_a_console_that_nobody_reads,
    machine::a_files_vm_runs_before_the_first_answer_and_a_fault_is_counted,
    machine::a_terminal_is_raw_while_the_guest_runs,
    clients::fctools_runs_a_vm_on_a_damaged_disk,
    clients::rekindle_run_has_a_network_drives_and_a_terminal,
];

const WITHOUT_KVM: &[Case<Fixture>] = cases![
    table::sequences_without_a_machine,
    openapi::the_table_uses_all_that_is_described,
    filters::a_bad_filter_file_is_refused_and_a_good_one_binds_the_api,
    process::the_binary_is_static,
    process::the_log_has_firecrackers_format_and_a_stopped_reader_blocks_nothing,
    process::a_log_file_says_when_the_api_is_up_and_how_the_process_ends,
    process::a_stalled_vhost_user_server_blocks_no_other_request,
    process::a_drive_that_is_put_again_follows_its_vhost_user_server,
    process::signals_give_firecrackers_statuses,
];

const STOCK_WITH_KVM: &[Case<Fixture>] = cases![
    table::stock_sequences_with_a_machine,
    clients::stock_firecracker_boots_a_damaged_disk_through_blk,
    clients::stock_jailer_runs_the_monitor_on_a_damaged_disk,
];

const STOCK_WITHOUT_KVM: &[Case<Fixture>] = cases![table::stock_sequences_without_a_machine];

const EARLIER: &[Case<Fixture>] = cases![transports::a_snapshot_of_an_earlier_release_resumes];

fn given(
    is_set: bool,
    variable: &str,
    cases: &'static [Case<Fixture>],
) -> &'static [Case<Fixture>] {
    if is_set {
        return cases;
    }
    cases.iter().for_each(|(name, _)| eprintln!("left out, since {variable} is not set: {name}"));
    &[]
}

fn main() -> ExitCode {
    let stock = |cases| given(fixture::stock_firecracker().is_some(), "FIRECRACKER_BIN", cases);
    let earlier = given(fixture::earlier_monitor().is_some(), "REKINDLE_EARLIER_VMM", EARLIER);
    suite::run(
        &[stock(STOCK_WITH_KVM), earlier, WITH_KVM].concat(),
        &[stock(STOCK_WITHOUT_KVM), WITHOUT_KVM].concat(),
    )
}
