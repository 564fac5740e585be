//! The patch agent of an attested guest, where no other process may write to another's memory.

use std::fs::{self, File};
use std::io;

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, RecvFlags, SocketType};

use crate::guard::Guard;

/// The module's own node would be `/dev/rekindle`, which is the SSH agent's folder here.
const DEVICE: &str = "/orders";
const KERNEL_EVENTS: u32 = 1;

/// Returns at once when the module says that the VM takes no patches.
pub fn serve(guard: &mut Guard) -> io::Result<()> {
    let (major, minor) = await_module()?;
    guard.reserve_device(major, minor).map_err(io::Error::other)?;
    mknodat(CWD, DEVICE, FileType::CharacterDevice, Mode::RWXU, makedev(major, minor))?;
    rekindle_patcher::serve(File::options().read(true).write(true).open(DEVICE)?)
}

fn await_module() -> io::Result<(u32, u32)> {
    let family = AddressFamily::NETLINK;
    let events = net::socket(family, SocketType::DGRAM, Some(netlink::KOBJECT_UEVENT))?;
    net::bind(&events, &SocketAddrNetlink::new(0, KERNEL_EVENTS))?;
    let device = || {
        let numbers = fs::read_to_string("/sys/class/misc/rekindle/dev").ok()?;
        let (major, minor) = numbers.trim().split_once(':')?;
        major.parse().ok().zip(minor.parse().ok())
    };
    let mut event = [0; 256];
    loop {
        if let Some(device) = device() {
            return Ok(device);
        }
        // After an error, events may have been lost.
        while net::recv(&events, &mut event, RecvFlags::empty())
            .is_ok_and(|_| !event.windows(8).any(|word| word == b"rekindle"))
        {
            event.fill(0);
        }
    }
}
