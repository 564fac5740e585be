//! `checkpoint` and `fork`, with a database at work in the guest.

#[path = "checkpoint/failures.rs"]
mod failures;
#[path = "checkpoint/fixture.rs"]
mod fixture;
#[path = "checkpoint/moving.rs"]
mod moving;

use std::process::ExitCode;

use fixture::Fixture;
use rekindle_e2e::cases;
use rekindle_e2e::suite::{self, Case};

const WITH_KVM: &[Case<Fixture>] = cases![
    moving::the_last_of_fifty_resumes_alone,
    moving::a_database_moves_to_an_empty_host_and_is_forked,
    moving::a_guest_with_its_own_init_is_copied_too,
    failures::each_leaves_the_guest_running_and_the_next_complete,
    failures::a_host_says_why_it_will_not_resume,
];

fn main() -> ExitCode {
    suite::run(WITH_KVM, &[])
}
