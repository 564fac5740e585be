//! Snapshots of a guest that serves requests and writes to its disk: from files, and published.

#[path = "snapshot/files.rs"]
mod files;
#[path = "snapshot/fixture.rs"]
mod fixture;
#[path = "snapshot/published.rs"]
mod published;
#[path = "snapshot/refusals.rs"]
mod refusals;

use std::process::ExitCode;

use fixture::Fixture;
use rekindle_e2e::cases;
use rekindle_e2e::suite::{self, Case};

const WITH_KVM: &[Case<Fixture>] = cases![
    files::two_clones_answer_pass_fsck_and_reseed,
    published::run_resumes_it_from_a_damaged_file,
    published::it_resumes_on_an_empty_host,
    files::a_diff_and_one_with_reads_pending_restore,
    published::a_lying_origin_pauses_it_until_the_page_comes,
    published::a_snapshot_of_it_has_the_pages_that_were_never_touched,
    files::two_vcpus_both_go_on,
    files::a_snapshot_of_format_version_1_resumes,
    files::an_outside_page_server_supplies_the_memory,
    refusals::bad_files_are_refused_and_a_failed_snapshot_loses_nothing,
];

const WITHOUT_KVM: &[Case<Fixture>] = cases![
    refusals::publish_refuses_what_does_not_belong_together,
    refusals::a_published_state_names_nothing_on_the_host,
    published::healing_it_needs_no_guest_and_brings_its_base,
];

fn main() -> ExitCode {
    match std::env::var_os(fixture::TAKE_VARIABLE) {
        Some(folder) => fixture::take(folder.into()),
        None => suite::run(WITH_KVM, WITHOUT_KVM),
    }
}
