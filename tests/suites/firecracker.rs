//! The monitor in Firecracker's place: each feature from inside a guest, with the sandbox on.
//!
//! `FIRECRACKER_BIN` may name a stock Firecracker, with its `jailer` beside it.

#[path = "firecracker/clients.rs"]
mod clients;
#[path = "firecracker/devices.rs"]
mod devices;
#[path = "firecracker/fixture.rs"]
mod fixture;
#[path = "firecracker/machine.rs"]
mod machine;
#[path = "firecracker/network.rs"]
mod network;
#[path = "firecracker/openapi.rs"]
mod openapi;
#[path = "firecracker/process.rs"]
mod process;
#[path = "firecracker/table.rs"]
mod table;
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
    network::tap_with_offloads_limits_and_mmds_v2,
    machine::threads_huge_pages_a_template_and_a_serial_file,
    machine::an_msr_template_and_a_console_that_nobody_reads,
    machine::a_terminal_is_raw_while_the_guest_runs,
    clients::fctools_runs_a_vm_on_a_damaged_disk,
    clients::rekindle_run_has_a_network_drives_and_a_terminal,
];

const WITHOUT_KVM: &[Case<Fixture>] = cases![
    table::sequences_without_a_machine,
    openapi::the_table_uses_all_that_is_described,
    process::the_binary_is_static,
    process::the_log_has_firecrackers_format_and_a_stopped_reader_blocks_nothing,
    process::a_stalled_vhost_user_server_blocks_no_other_request,
    process::signals_give_firecrackers_statuses,
];

const STOCK_WITH_KVM: &[Case<Fixture>] = cases![
    table::stock_sequences_with_a_machine,
    clients::stock_firecracker_boots_a_damaged_disk_through_blk,
    clients::stock_jailer_runs_the_monitor_on_a_damaged_disk,
];

const STOCK_WITHOUT_KVM: &[Case<Fixture>] = cases![table::stock_sequences_without_a_machine];

fn main() -> ExitCode {
    if fixture::stock_firecracker().is_some() {
        return suite::run(
            &[STOCK_WITH_KVM, WITH_KVM].concat(),
            &[STOCK_WITHOUT_KVM, WITHOUT_KVM].concat(),
        );
    }
    for (name, _) in STOCK_WITH_KVM.iter().chain(STOCK_WITHOUT_KVM) {
        eprintln!("left out, since FIRECRACKER_BIN is not set: {name}");
    }
    suite::run(WITH_KVM, WITHOUT_KVM)
}
