//! The `main` of a suite that boots guests.
//!
//! Its first run prepares a fixture. It then runs itself again for each case that needs KVM, where
//! that works. Each such case gets a machine of its own, so that emulated ones run side by side.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::time::{Duration, Instant};

use libtest_mimic::{Arguments, Trial};

use crate::{Cmd, Scratch, project_root};

/// Tells a later run where the first one has left the fixture.
const FIXTURE_VARIABLE: &str = "REKINDLE_FIXTURE";
/// Names a folder of lock files, one for each core, that suites which run side by side share.
const CORES_VARIABLE: &str = "REKINDLE_CORES";
/// How `scripts/with-kvm` ends when the machine that it emulates has crashed or frozen.
const MACHINE_DIED: (i32, &str) = (125, "error: the emulated machine died");

pub type Case<F> = (&'static str, fn(&F));

/// A list of [`Case`]s, each written as `module::function`.
#[macro_export]
macro_rules! cases {
    ($($module:ident::$case:ident),* $(,)?) => {
        &[$((concat!(stringify!($module), "::", stringify!($case)), $module::$case)),*]
    };
}

/// What a suite's cases share and only read, in one folder. The suite fails if a case changes it.
pub trait Fixture: Send + Sync + 'static {
    fn at(folder: PathBuf) -> Self;

    /// Fills the folder.
    fn prepare(&self);
}

/// The slowest cases should come first.
pub fn run<F: Fixture>(with_kvm: &[Case<F>], without_kvm: &[Case<F>]) -> ExitCode {
    let mut arguments = Arguments::from_args();
    // An emulated machine takes a core, and up to 3 GiB.
    arguments.test_threads.get_or_insert(2);
    if let Some(folder) = std::env::var_os(FIXTURE_VARIABLE) {
        let trials = trials(with_kvm, Arc::new(F::at(folder.into())));
        return libtest_mimic::run(&arguments, trials.collect()).exit_code();
    }

    let scratch = Scratch::default();
    let fixture = Arc::new(F::at(scratch.root().to_owned()));
    let nested = with_kvm.iter().map(|&(name, _)| {
        let folder = scratch.root().to_owned();
        Trial::test(name, move || Ok(on_a_core(name, || run_with_kvm(name, &folder))?))
    });
    let trials: Vec<_> = nested.chain(trials(without_kvm, fixture.clone())).collect();
    if !arguments.list && trials.iter().any(|trial| !arguments.is_filtered_out(trial)) {
        on_a_core("the fixture", || fixture.prepare());
    }
    let prepared = change_times(scratch.root());
    let conclusion = libtest_mimic::run(&arguments, trials);
    // A case that writes there disturbs its neighbour, but only on a rare run.
    let changed = &change_times(scratch.root()) ^ &prepared;
    let changed = BTreeSet::from_iter(changed.iter().filter_map(|it| Some(it.split_once(' ')?.1)));
    assert!(changed.is_empty(), "a case has changed the shared fixture: {changed:#?}");
    conclusion.exit_code()
}

/// Whether this run includes the case of that full name. A fixture can skip what only others need.
pub fn includes(case: &str) -> bool {
    !Arguments::from_args().is_filtered_out(&Trial::test(case, || Ok(())))
}

/// Waits for a free core, and says how long `work` then took, which is what decides a case's set.
fn on_a_core<T>(what: &str, work: impl FnOnce() -> T) -> T {
    let Some(folder) = std::env::var_os(CORES_VARIABLE) else { return work() };
    let free_core = || {
        let mut cores = fs::read_dir(&folder).unwrap().map(|core| File::open(core?.path()));
        cores.find_map(|core| Some(core.unwrap()).filter(|core| core.try_lock().is_ok()))
    };
    let _core = loop {
        match free_core() {
            Some(core) => break core,
            None => std::thread::sleep(Duration::from_millis(200)),
        }
    };
    let began = Instant::now();
    let result = work();
    eprintln!("{what} took {} s", began.elapsed().as_secs());
    result
}

/// A line for each file in the folder: when its inode last changed, and its path.
fn change_times(folder: &Path) -> BTreeSet<String> {
    let find = Cmd::new("find").args([".", "-printf", r"%C@ %p\n"]).current_dir(folder);
    find.ok().stdout.lines().map(str::to_owned).collect()
}

fn trials<F: Fixture>(cases: &[Case<F>], fixture: Arc<F>) -> impl Iterator<Item = Trial> {
    cases.iter().map(move |&(name, case)| {
        let fixture = fixture.clone();
        Trial::test(name, move || {
            on_a_core(name, || case(&fixture));
            Ok(())
        })
    })
}

fn run_with_kvm(case: &str, fixture: &Path) -> Result<(), String> {
    let said = run_again_with_kvm(&["--exact", case], FIXTURE_VARIABLE, fixture)?;
    if said.contains(" 1 passed;") { Ok(()) } else { Err(said) }
}

/// Runs this program where KVM works, with `folder` in the variable. Either result is what it said.
pub fn run_again_with_kvm(
    arguments: &[&str],
    variable: &str,
    folder: &Path,
) -> Result<String, String> {
    let attempt = || {
        let mut command = Command::new(project_root().join("scripts/with-kvm"));
        command.arg(std::env::current_exe().unwrap()).args(arguments);
        let output = command.env(variable, folder).env_remove(CORES_VARIABLE).output().unwrap();
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        (output.status.code(), said)
    };
    let (mut status, mut said) = attempt();
    // The one second try: the emulated host died under a case that had not failed. Whatever happens
    // to a guest, a triple fault or a hang included, fails the case.
    if status == Some(MACHINE_DIED.0) && said.contains(MACHINE_DIED.1) && !said.contains("panicked")
    {
        eprintln!("{said}\nRESTARTED: {arguments:?}, since its emulated host died");
        (status, said) = attempt();
    }
    if status == Some(0) { Ok(said) } else { Err(said) }
}
