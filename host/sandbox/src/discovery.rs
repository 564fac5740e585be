//! Finds the VMs that run on this host, whoever has started them, as far as the caller may look.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rekindle_disk::protocol::Refusal;

use crate::ApiClient;

const DEFAULT_SOCKET: &str = "/run/firecracker.socket";

pub struct FoundVm {
    pub pid: i32,
    /// As its monitor names it, within the root of that process.
    pub socket: PathBuf,
}

impl FoundVm {
    /// `None` if the monitor is not Rekindle's.
    pub fn connect(&self) -> Result<Option<ApiClient>, Refusal> {
        let root = format!("/proc/{}/root", self.pid);
        let socket = Path::new(&root).join(self.socket.strip_prefix("/").unwrap_or(&self.socket));
        // Any process can look like a monitor, and name another's socket.
        let api = ApiClient::of_process(socket, self.pid);
        Ok(api.is_rekindle()?.then_some(api))
    }
}

/// Those that have started and serve an API, by their process IDs.
pub fn find_vms() -> io::Result<Vec<FoundVm>> {
    let pids = fs::read_dir("/proc")?.filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
    let mut found = Vec::from_iter(pids.filter_map(vm_of));
    found.sort_by_key(|vm| vm.pid);
    Ok(found)
}

fn vm_of(pid: i32) -> Option<FoundVm> {
    let process = PathBuf::from(format!("/proc/{pid}"));
    let mut threads = fs::read_dir(process.join("task")).ok()?.flatten();
    threads.find(|it| fs::read(it.path().join("comm")).is_ok_and(|name| name == b"fc_vcpu 0\n"))?;
    let socket = api_socket(&fs::read(process.join("cmdline")).ok()?)?;
    // A sandbox keeps this one to itself.
    if socket.starts_with("/proc/self") {
        return None;
    }
    let root = fs::read_link(process.join("root")).ok()?;
    let folder = fs::read_link(process.join("cwd")).ok()?;
    Some(FoundVm { pid, socket: Path::new("/").join(folder.strip_prefix(root).ok()?).join(socket) })
}

fn api_socket(command_line: &[u8]) -> Option<PathBuf> {
    let mut socket = DEFAULT_SOCKET.as_bytes();
    let mut words = command_line.split(|&byte| byte == 0);
    while let Some(word) = words.next() {
        match word {
            b"--no-api" => return None,
            b"--api-sock" => socket = words.next()?,
            _ => socket = word.strip_prefix(b"--api-sock=").unwrap_or(socket),
        }
    }
    Some(OsStr::from_bytes(socket).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_socket_is_read_from_each_form_of_the_flag() {
        let socket = |line: &str| api_socket(line.replace(' ', "\0").as_bytes());
        assert_eq!(socket("vmm --id a --api-sock a.sock --level Error"), Some("a.sock".into()));
        assert_eq!(socket("vmm --api-sock=/b"), Some("/b".into()));
        assert_eq!(socket("vmm --id a"), Some(DEFAULT_SOCKET.into()));
        assert_eq!(socket("vmm --config-file c --no-api"), None);
    }
}
