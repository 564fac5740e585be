//! Guests: their files, the jobs that they run, and a place where KVM can boot them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use crate::{Cmd, Process, project_root, wait_until};

/// For any one wait on a guest, which may be running under emulation on a busy machine.
pub const LIMIT: Duration = Duration::from_secs(900);

/// A quiet console, and a panic that ends the VM.
pub const ARGUMENTS: &str = "console=ttyS0 quiet panic=-1";

/// One of the files of `images/guests/make`, such as `kernel` or `a`. It must not be changed.
pub fn file(name: &str) -> PathBuf {
    // Not a `Cmd`, since apt may need the user's proxy.
    let make = Command::new(project_root().join("images/guests/make")).arg(name).output().unwrap();
    assert!(make.status.success(), "{}", String::from_utf8_lossy(&make.stderr));
    String::from_utf8(make.stdout).unwrap().trim_end().into()
}

/// Writes a copy of `initrd` to `output`, with which the guest runs `script` and then powers off.
/// With a root device, systemd runs it once the system is up; without, busybox does.
pub fn add_job(initrd: &Path, script: &str, output: &Path) {
    let job = output.with_extension("sh");
    fs::write(&job, script).unwrap();
    let add = Cmd::new("sh").args(["-c", r#""$0" "$1" <"$2" >"$3""#]);
    add.arg(project_root().join("images/guests/add-job")).args([initrd, &job, output]).ok();
}

/// [`Process::wait_for_line`] for a long wait. It looks seldom, since under emulation each look takes
/// time from the guest.
#[track_caller]
pub fn wait_for_line(vm: &mut Process, marker: &str) -> String {
    wait_until(&format!("the guest to say {marker:?}"), LIMIT, || {
        std::thread::sleep(Duration::from_millis(500));
        vm.stdout().contains(marker) || !vm.is_running()
    });
    vm.wait_for_line(marker)
}

/// Runs one case of this test program where KVM can boot a guest, and tells it of `fixture` through
/// `variable`. Each case gets a machine of its own, so that emulated ones run side by side.
pub fn run_with_kvm(case: &str, variable: &str, fixture: &Path) -> Result<(), String> {
    let attempt = || {
        let mut command = Command::new(project_root().join("scripts/with-kvm"));
        command.arg(std::env::current_exe().unwrap()).args(["--exact", case]);
        let output = command.env(variable, fixture).output().unwrap();
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        if output.status.success() && said.contains(" 1 passed;") { Ok(()) } else { Err(said) }
    };
    // The emulator sometimes halts, or resets a running guest without a word from its kernel. On
    // real KVM, and for any other failure, there is no second try.
    let is_emulators_fault = |said: &str| {
        said.contains("did not finish under emulation")
            || said.contains("run under emulation") && said.contains("triple fault")
    };
    for _ in 0..2 {
        match attempt() {
            Err(said) if is_emulators_fault(&said) => {
                eprintln!("{said}\nwarning: the emulator failed under {case}; trying again");
            }
            outcome => return outcome,
        }
    }
    attempt()
}
