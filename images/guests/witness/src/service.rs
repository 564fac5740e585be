//! What begins the measuring and, under a policy, stays running: it holds the guard, serves as the SSH
//! agent, and applies service patches.
//!
//! It has a root of its own, which outlasts the initrd and which nobody else can mount over.

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::thread;

use aya::EbpfLoader;
use rekindle_witness::Question;
use rustix::fs::CWD;
use rustix::mount::{MountFlags, OpenTreeFlags, UnmountFlags, mount, open_tree, unmount};

use crate::guard::Guard;
use crate::{entry, patches, ssh_agent, tpm};
use rekindle_agent::context::about;

pub const PROGRAM: &str = "/rekindle-witness";
/// The `@` has systemd spare it when it leaves an initrd.
pub const NAME: &str = "@rekindle-witness";
const ROOT: &str = "/.witness";
/// No file system is left out.
const MEASURED: [&str; 6] = [
    "func=BPRM_CHECK",
    "func=MMAP_CHECK mask=MAY_EXEC",
    "func=MODULE_CHECK",
    "func=FIRMWARE_CHECK",
    "func=KEXEC_KERNEL_CHECK",
    "func=KEXEC_INITRAMFS_CHECK",
];

/// A line on standard output says that `/init` may run.
pub fn run() -> io::Result<()> {
    let ready = || io::stdout().write_all(b"\n");
    let program = fs::read(PROGRAM)?;
    // Made while there is no `/sys`, it does not read the kernel's types a second time.
    let loader = EbpfLoader::new();
    let _root = enter_own_root().map_err(about("cannot mount its file systems"))?;
    if !has_tpm()? {
        return ready();
    }
    // An attester without a policy has no key.
    let Some(key) = tpm::ask(Question::HostKey, &[])? else {
        return load_policy().and_then(|()| ready());
    };

    if tpm::ask(Question::MayEnter, &[])?.is_some() {
        entry::start().map_err(about("cannot start the agent"))?;
    }
    fs::write("/proc/self/oom_score_adj", "-1000")?;
    let mut guard = Guard::load(loader, &program)
        .map_err(io::Error::other)
        .map_err(about("cannot load the guard"))?;
    drop(program);
    let _session = tpm::announce_guard(guard.page)?;
    load_policy()?;
    // Its socket exists from here on, so no sshd comes too early.
    let agent = ssh_agent::listen(&key)?;
    ready()?;
    thread::scope(|scope| {
        scope.spawn(|| patches::serve(&mut guard));
        ssh_agent::serve(&agent)
    })
}

/// Afterwards `/init` finds the initrd as it expects it. The mounts last as long as the result.
fn enter_own_root() -> io::Result<impl Sized> {
    let root = Path::new(ROOT);
    for (kind, folder) in [
        ("tmpfs", ""),
        ("devtmpfs", "dev"),
        ("proc", "proc"),
        ("sysfs", "sys"),
        ("securityfs", "security"),
    ] {
        fs::create_dir(root.join(folder))?;
        mount(kind, root.join(folder), kind, MountFlags::empty(), None).map_err(about(kind))?;
    }
    let copy = open_tree(CWD, root, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_RECURSIVE)?;
    unmount(root, UnmountFlags::DETACH)?;
    fs::remove_dir(root)?;
    rustix::process::fchdir(&copy)?;
    rustix::process::chroot(".")?;
    Ok(copy)
}

fn has_tpm() -> io::Result<bool> {
    let tables = Path::new("/sys/firmware/acpi/tables");
    if !tables.exists() {
        return Err(io::Error::other("the kernel does not use ACPI"));
    }
    let has_tpm = tables.join("TPM2").exists();
    // IMA looks for a TPM once, before any module is loaded.
    if has_tpm && !Path::new("/sys/class/tpm/tpm0").exists() {
        return Err(io::Error::other("the kernel has found no TPM; it needs CONFIG_TCG_CRB=y"));
    }
    Ok(has_tpm)
}

fn load_policy() -> io::Result<()> {
    let rules = MEASURED.map(|rule| format!("measure {rule}\n")).concat();
    fs::write("/security/ima/policy", rules)
        .map_err(about("cannot load the policy; the kernel needs CONFIG_IMA=y"))
}
