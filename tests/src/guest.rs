//! Guests: their files, and the jobs that they run.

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

/// [`Process::wait_for_line`] for a long wait.
#[track_caller]
pub fn wait_for_line(vm: &mut Process, marker: &str) -> String {
    wait_for_text(vm, marker);
    vm.wait_for_line(marker)
}

/// It looks seldom, since under emulation each look takes time from the guest.
#[track_caller]
pub fn wait_for_text(vm: &mut Process, marker: &str) {
    wait_until(&format!("the guest to say {marker:?}"), LIMIT, || {
        let is_over = vm.stdout().contains(marker) || !vm.is_running();
        if !is_over {
            std::thread::sleep(Duration::from_millis(500));
        }
        is_over
    });
    assert!(vm.stdout().contains(marker), "no {marker:?} from {}", vm.kill());
}
