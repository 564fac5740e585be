//! The command that starts `rekindle-vmm`, and the nameless files that it inherits.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use rekindle_vmm::config::ConfigFile;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Signal, set_parent_process_death_signal};

/// No child inherits it unless [`command`] is told to, so that no monitor gets another's files.
pub fn memory_file(label: &str) -> io::Result<File> {
    Ok(memfd_create(label, MemfdFlags::CLOEXEC)?.into())
}

/// Where the monitor that inherits `file` finds it.
pub fn inherited_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// The monitor ends with the *thread* that spawns it. It must not outlive a process that was
/// killed, since its daemon may have been inside.
#[expect(unsafe_code)]
pub fn command(
    program: &Path,
    config: &ConfigFile,
    inherited: Vec<Arc<File>>,
) -> io::Result<Command> {
    let mut file = memory_file("config")?;
    file.write_all(&serde_json::to_vec(config)?)?;
    let mut command = Command::new(program);
    command.arg("--config-file").arg(inherited_path(&file));
    let hook = move || {
        for file in inherited.iter().map(Arc::as_ref).chain([&file]) {
            fcntl_setfd(file, FdFlags::empty())?;
        }
        Ok(set_parent_process_death_signal(Some(Signal::TERM))?)
    };
    // SAFETY: between fork and exec the hook only makes system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(hook) };
    Ok(command)
}
