//! Publishes container images and tars, and runs a container image.
//!
//! Only `umoci unpack`, the reference, needs root; whatever is published is published without.

#[path = "oci/fixture.rs"]
mod fixture;
#[path = "oci/layers.rs"]
mod layers;
#[path = "oci/library.rs"]
mod library;
#[path = "oci/publisher.rs"]
mod publisher;
#[path = "oci/running.rs"]
mod running;
#[path = "oci/sources.rs"]
mod sources;

use std::process::ExitCode;

use fixture::Fixture;
use rekindle_e2e::cases;
use rekindle_e2e::suite::{self, Case};

const WITHOUT_KVM: &[Case<Fixture>] = cases![
    sources::the_file_system_is_clean,
    sources::every_form_of_an_image_gives_the_same_release,
    sources::a_registry_gives_the_same_release,
    sources::an_index_gives_its_amd64_image,
    sources::a_new_command_is_a_new_release,
    sources::damaged_parts_are_refused,
    sources::no_path_escapes,
    sources::a_root_file_system_tar_equals_its_folder,
    sources::run_says_what_is_missing,
];

const WITH_KVM: &[Case<Fixture>] = cases![
    running::the_entrypoint_runs_as_the_image_says,
    running::a_guest_that_never_powers_off_is_ended_and_loses_nothing,
    running::every_file_matches_umoci_unpack,
    running::a_larger_drive_is_filled_and_stays_clean,
    running::a_missing_program_is_named,
    library::one_process_holds_two_sandboxes,
];

fn main() -> ExitCode {
    suite::run(WITH_KVM, WITHOUT_KVM)
}
