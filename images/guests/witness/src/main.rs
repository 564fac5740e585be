//! The first process of an attested guest. It has IMA measure all that runs from now on, leaves a
//! [`service`] behind, and becomes the initrd's own `/init`.
//!
//! If the machine has a TPM and measuring cannot begin, nothing else runs: it could forge measurements.

mod context;
mod service;

use std::fs;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use rustix::system::{RebootCommand, reboot};

use crate::context::about;

const SYS: &str = "/.witness-sys";
const DEV: &str = "/.witness-dev";
/// No file system is left out.
const MEASURED: [&str; 6] = [
    "func=BPRM_CHECK",
    "func=MMAP_CHECK mask=MAY_EXEC",
    "func=MODULE_CHECK",
    "func=FIRMWARE_CHECK",
    "func=KEXEC_KERNEL_CHECK",
    "func=KEXEC_INITRAMFS_CHECK",
];

fn main() -> ExitCode {
    let mut arguments = std::env::args_os();
    let why = if arguments.next().is_some_and(|name| name == service::NAME) {
        service::run()
    } else if rustix::process::getpid().is_init() {
        let why = begin().err().unwrap_or_else(|| {
            about("cannot run /init")(Command::new("/init").args(arguments).exec())
        });
        eprintln!("rekindle-witness: {why}");
        let _ = rustix::termios::tcdrain(io::stderr());
        let _ = reboot(RebootCommand::PowerOff);
        why
    } else {
        io::Error::other("it runs only as the first process of a guest")
    };
    eprintln!("rekindle-witness: {why}");
    ExitCode::FAILURE
}

fn begin() -> io::Result<()> {
    let has_tpm = with_mount("sysfs", SYS, |sys| {
        if !sys.join("firmware/acpi/tables").exists() {
            return Err(io::Error::other("the kernel does not use ACPI"));
        }
        let has_tpm = sys.join("firmware/acpi/tables/TPM2").exists();
        if has_tpm { load_policy(sys).map(|()| true) } else { Ok(false) }
    })?;
    if has_tpm { with_mount("devtmpfs", DEV, service::start) } else { Ok(()) }
}

fn load_policy(sys: &Path) -> io::Result<()> {
    // IMA looks for a TPM once, before any module is loaded.
    if !sys.join("class/tpm/tpm0").exists() {
        return Err(io::Error::other("the kernel has found no TPM; it needs CONFIG_TCG_CRB=y"));
    }
    let security = sys.join("kernel/security");
    // Measurements have no names, so those come from the audit records.
    let rules = MEASURED.map(|rule| format!("measure {rule}\naudit {rule}\n")).concat();
    mount("securityfs", &security, "securityfs", MountFlags::empty(), None)
        .map_err(io::Error::from)
        .and_then(|()| fs::write(security.join("ima/policy"), rules))
        .map_err(about("cannot load the policy; the kernel needs CONFIG_IMA=y"))
}

/// Afterwards `/init` finds the initrd as it expects it.
fn with_mount<T>(kind: &str, at: &str, work: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    fs::create_dir(at)?;
    let mounted = mount(kind, at, kind, MountFlags::empty(), None);
    mounted.map_err(|why| about(&format!("cannot mount {kind}"))(why.into()))?;
    let outcome = work(Path::new(at))?;
    unmount(at, UnmountFlags::DETACH)?;
    fs::remove_dir(at).map(|()| outcome)
}
