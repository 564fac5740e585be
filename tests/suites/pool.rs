//! The pool of verified blocks: under drives, under clones, and under a monitor that was taken over.

#[path = "pool/clones.rs"]
mod clones;
#[path = "pool/drives.rs"]
mod drives;
#[path = "pool/fixture.rs"]
mod fixture;
#[path = "pool/isolation.rs"]
mod isolation;
#[path = "pool/limits.rs"]
mod limits;

use std::process::ExitCode;

use fixture::Fixture;
use rekindle_e2e::cases;
use rekindle_e2e::suite::{self, Case};

const WITH_KVM: &[Case<Fixture>] = cases![
    clones::twenty_share_their_memory_and_outlive_damage_and_the_daemon,
    clones::only_what_one_writes_is_changed_and_a_planted_page_is_not_taken,
];

const WITHOUT_KVM: &[Case<Fixture>] = cases![
    drives::any_read_of_the_pool_under_an_overlay_is_right,
    drives::hits_need_neither_the_file_nor_the_daemon,
    drives::damage_under_the_pool_is_healed_with_no_origin,
    drives::a_damaged_block_never_enters_it,
    drives::borrowed_blocks_enter_it_too,
    drives::a_command_without_a_daemon_has_one_and_drops_the_page_cache,
    limits::it_keeps_its_limit_and_an_idle_image_gives_way,
    limits::it_gives_memory_back_under_pressure,
    limits::without_it_drives_run_and_doctor_says_what_is_lost,
    isolation::each_way_to_write_to_it_fails,
    isolation::holes_that_it_reads_are_served_to_nobody_and_do_not_outlast_it,
    isolation::a_monitor_gets_only_the_release_that_it_opened,
];

fn main() -> ExitCode {
    match std::env::var_os(fixture::TAKE_VARIABLE) {
        Some(folder) => fixture::take(folder.into()),
        None => suite::run(WITH_KVM, WITHOUT_KVM),
    }
}
