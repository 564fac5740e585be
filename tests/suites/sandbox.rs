//! `run`, `ps`, `logs`, `exec`, `cp` and `stop`, with ports and volumes, and the same over REST.

#[path = "sandbox/bad_input.rs"]
mod bad_input;
#[path = "sandbox/copying.rs"]
mod copying;
#[path = "sandbox/detached.rs"]
mod detached;
#[path = "sandbox/fixture.rs"]
mod fixture;
#[path = "sandbox/liar.rs"]
mod liar;
#[path = "sandbox/network.rs"]
mod network;
#[path = "sandbox/rest.rs"]
mod rest;
#[path = "sandbox/streams.rs"]
mod streams;
#[path = "sandbox/volumes.rs"]
mod volumes;

use std::process::ExitCode;

use fixture::Fixture;
use rekindle_e2e::cases;
use rekindle_e2e::suite::{self, Case};

const WITH_KVM: &[Case<Fixture>] = cases![
    network::nginx_serves_through_a_port,
    network::without_root_a_guest_reaches_only_what_is_public,
    volumes::the_hosts_files_are_shared_both_ways,
    volumes::a_named_volume_outlives_its_vm,
    detached::a_vm_is_entered_and_stopped,
    detached::a_vm_outlives_the_daemon_and_one_that_dies_is_shown,
    detached::an_init_is_asked_to_stop,
    detached::a_snapshot_of_a_program_is_entered_again,
    streams::bytes_pass_unchanged_and_apart,
    streams::an_image_needs_nothing_but_its_program,
    streams::a_terminal_follows_its_window_and_signals_arrive,
    copying::trees_go_in_and_come_out,
    rest::each_call_is_as_described,
];

const WITHOUT_KVM: &[Case<Fixture>] = cases![
    bad_input::mistakes_are_named_and_leave_nothing,
    bad_input::the_api_is_for_its_owner_alone,
    liar::a_guest_that_floods_and_lies_does_no_harm,
];

fn main() -> ExitCode {
    if liar::is_called_as_monitor() {
        return liar::play_monitor();
    }
    suite::run(WITH_KVM, WITHOUT_KVM)
}
