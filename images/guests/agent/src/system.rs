//! The system calls that have no safe wrapper.
#![expect(unsafe_code)]

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{self, Gid, Pid, Uid};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};

use crate::user::User;

/// Starts a new session, which takes standard input as its controlling `terminal` if asked.
pub fn spawn_as(mut command: Command, user: &User, terminal: bool) -> io::Result<Pid> {
    let groups: Vec<_> = user.groups.iter().copied().map(Gid::from_raw).collect();
    let uid = Uid::from_raw(user.uid);
    let gid = Gid::from_raw(user.gid);
    let hook = move || {
        process::setsid()?;
        if terminal {
            process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        set_thread_groups(&groups)?;
        set_thread_gid(gid)?;
        Ok(set_thread_uid(uid)?)
    };
    // SAFETY: between fork and exec the hook only makes system calls; it neither allocates nor locks.
    unsafe { command.pre_exec(hook) };
    command.spawn().map(|child| Pid::from_child(&child))
}

/// As kill(2), which unlike `rustix` takes real-time signals too.
pub fn kill(target: i32, signal: i32) -> io::Result<()> {
    // SAFETY: the call involves no memory.
    check(unsafe { libc::kill(target, signal) })
}

pub fn raise_loopback() -> io::Result<()> {
    let socket = UnixDatagram::unbound()?;
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name[..2].copy_from_slice(&b"lo".map(|byte| byte as libc::c_char));
    let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as libc::c_short };
    let request = libc::ifreq { ifr_name, ifr_ifru };
    // SAFETY: this request reads one `ifreq`, which outlives the call.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw const request) })
}

pub fn resize_ext4(mount_point: &File, blocks: u64) -> io::Result<()> {
    const RESIZE_FS: libc::Ioctl = libc::_IOW::<u64>(b'f' as u32, 16);
    // SAFETY: this request reads one `u64`, which outlives the call.
    check(unsafe { libc::ioctl(mount_point.as_raw_fd(), RESIZE_FS, &raw const blocks) })
}

/// Mixes `seed` into the kernel's random numbers, at once.
pub fn reseed(seed: &[u8]) -> io::Result<()> {
    const RESEED: libc::Ioctl = libc::_IO(b'R' as u32, 7);
    let mut device = File::options().write(true).open("/dev/urandom")?;
    device.write_all(seed)?;
    // SAFETY: this request takes no argument.
    check(unsafe { libc::ioctl(device.as_raw_fd(), RESEED) })
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
