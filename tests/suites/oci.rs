//! Publishes container images, tars and compressed sources, and runs a container image.
//!
//! The first run of this program builds the image. It runs itself again for each case that needs KVM,
//! where that works, which may be an emulated machine. Only `umoci unpack`, the reference, needs
//! root; whatever is published is published without.

#[path = "oci/fixture.rs"]
mod fixture;
#[path = "oci/layers.rs"]
mod layers;
#[path = "oci/running.rs"]
mod running;
#[path = "oci/sources.rs"]
mod sources;

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use fixture::Fixture;
use libtest_mimic::{Arguments, Trial};
use rekindle_e2e::{Scratch, guest};

/// Tells a later run where the first one has left the fixture.
const FIXTURE_VARIABLE: &str = "REKINDLE_OCI_FIXTURE";

type Case = (&'static str, fn(&Fixture));

macro_rules! cases {
    ($module:ident: $($case:ident),* $(,)?) => {
        &[$((concat!(stringify!($module), "::", stringify!($case)), $module::$case)),*]
    };
}

const WITHOUT_KVM: &[Case] = cases![sources:
    the_file_system_is_clean,
    every_form_of_an_image_gives_the_same_release,
    a_registry_gives_the_same_release,
    an_index_gives_its_amd64_image,
    a_new_command_is_a_new_release,
    damaged_parts_are_refused,
    no_path_escapes,
    a_root_file_system_tar_equals_its_folder,
    compressed_disks_are_unpacked_or_refused,
    run_says_what_is_missing,
];

const WITH_KVM: &[Case] = cases![running:
    the_entrypoint_runs_as_the_image_says,
    every_file_matches_umoci_unpack,
    a_larger_drive_is_filled_and_stays_clean,
    a_missing_program_is_named,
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
        let fixture = Arc::new(Fixture(folder.into()));
        return libtest_mimic::run(&arguments, trials(WITH_KVM, &fixture)).exit_code();
    }

    let scratch = Scratch::default();
    let fixture = Arc::new(Fixture(scratch.root().to_owned()));
    let nested: Vec<_> = with_kvm(scratch.root()).collect();
    if !arguments.list {
        fixture.prepare();
        if nested.iter().any(|trial| !arguments.is_filtered_out(trial)) {
            fixture.prepare_to_run();
        }
    }
    let cases = nested.into_iter().chain(trials(WITHOUT_KVM, &fixture)).collect();
    libtest_mimic::run(&arguments, cases).exit_code()
}
