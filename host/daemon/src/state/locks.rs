//! Read locks on single bytes, by which a file's users show what they use it for. Each belongs to
//! a descriptor, so a monitor keeps its own while the daemon is dead.

use std::fs::File;

use nix::fcntl::{FcntlArg, fcntl};

/// In a tree's file: a guest runs on its content.
const GUEST_BYTE: i64 = 0;

pub(crate) fn lock_byte(file: &File, byte: i64) -> nix::Result<()> {
    fcntl(file, FcntlArg::F_OFD_SETLK(&range(libc::F_RDLCK, byte, 1))).map(drop)
}

/// `file` is open for writing.
pub(crate) fn lock_byte_alone(file: &File, byte: i64) -> nix::Result<()> {
    fcntl(file, FcntlArg::F_OFD_SETLK(&range(libc::F_WRLCK, byte, 1))).map(drop)
}

/// Whether another descriptor has a lock on any of `len` bytes, or with 0 on any from `start` on.
pub(crate) fn is_locked(file: &File, start: i64, len: i64) -> nix::Result<bool> {
    let mut probe = range(libc::F_WRLCK, start, len);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut probe))?;
    Ok(i32::from(probe.l_type) != libc::F_UNLCK)
}

pub(crate) fn mark_guest(tree: &File) {
    // Where there are no such locks, every user counts as a guest.
    let _ = lock_byte(tree, GUEST_BYTE);
}

pub(crate) fn has_guest(tree: &File) -> bool {
    is_locked(tree, GUEST_BYTE, 1).unwrap_or(true)
}

fn range(kind: i32, start: i64, len: i64) -> libc::flock {
    libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: start,
        l_len: len,
        l_pid: 0,
    }
}
