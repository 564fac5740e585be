//! Where the daemon and its clients meet, unless they are told otherwise.

use std::path::PathBuf;

/// `/var/lib/rekindle` for root, and the user's own state folder for others.
pub fn default_state_dir() -> PathBuf {
    let variable =
        |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let own = variable("XDG_STATE_HOME").or_else(|| Some(variable("HOME")?.join(".local/state")));
    let own = own.filter(|_| !rustix::process::geteuid().is_root());
    own.unwrap_or_else(|| "/var/lib".into()).join("rekindle")
}

/// The daemon's socket, in its state folder.
pub const SOCKET_NAME: &str = "daemon.sock";

pub fn default_socket() -> PathBuf {
    default_state_dir().join(SOCKET_NAME)
}
