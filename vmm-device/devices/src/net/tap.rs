//! A tap interface of the host, whose frames carry virtio's header.
#![expect(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_TSO4, VIRTIO_NET_F_GUEST_TSO6,
    VIRTIO_NET_F_GUEST_UFO,
};

use super::{HEADER_BYTES, Wire};
use crate::virtio::has_feature;

pub struct Tap {
    file: File,
    name: String,
}

impl Tap {
    /// Makes the interface if there is none and the process may. The kernel fills in a `%d`.
    /// A macvtap interface is named by its device, such as `/dev/tap7`.
    pub fn open(name: &str) -> io::Result<Self> {
        let is_macvtap = name.strip_prefix("/dev/tap").is_some_and(|it| it.parse::<u32>().is_ok());
        let (path, interface) = if is_macvtap { (name, "") } else { ("/dev/net/tun", name) };
        if interface.len() >= libc::IFNAMSIZ || interface.contains('\0') {
            return Err(io::Error::other("an interface's name has at most 15 bytes, and no NUL"));
        }
        let file =
            File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        // SAFETY: An `ifreq` is integers and pointers, for which zero is a valid value.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        let letters = request.ifr_name.iter_mut().zip(interface.bytes());
        letters.for_each(|(to, byte)| *to = byte as libc::c_char);
        let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR;
        request.ifr_ifru.ifru_flags = flags as libc::c_short;
        // SAFETY: This request reads and writes one `ifreq`, which outlives the call.
        check(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
        let header_bytes = HEADER_BYTES as libc::c_int;
        // SAFETY: This request reads one `int`, which outlives the call.
        check(unsafe {
            libc::ioctl(file.as_raw_fd(), libc::TUNSETVNETHDRSZ, &raw const header_bytes)
        })?;
        if is_macvtap {
            return Ok(Self { file, name: name.to_owned() });
        }
        let name = request.ifr_name.iter().map(|&byte| byte as u8).take_while(|&byte| byte != 0);
        Ok(Self { file, name: String::from_utf8_lossy(&name.collect::<Vec<_>>()).into_owned() })
    }

    pub fn name(&self) -> &str {
        &self.name
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Wire for Tap {
    fn set_offloads(&self, features: u64) -> io::Result<()> {
        let offloads = [
            (VIRTIO_NET_F_GUEST_CSUM, libc::TUN_F_CSUM),
            (VIRTIO_NET_F_GUEST_TSO4, libc::TUN_F_TSO4),
            (VIRTIO_NET_F_GUEST_TSO6, libc::TUN_F_TSO6),
            (VIRTIO_NET_F_GUEST_UFO, libc::TUN_F_UFO),
        ];
        // The others depend on the first.
        let accepted = |bit| has_feature(features, bit) && has_feature(features, offloads[0].0);
        let flags =
            offloads.iter().filter(|(bit, _)| accepted(*bit)).fold(0, |all, (_, flag)| all | flag);
        // SAFETY: This request takes a number, and involves no memory.
        check(unsafe {
            libc::ioctl(self.file.as_raw_fd(), libc::TUNSETOFFLOAD, libc::c_ulong::from(flags))
        })
    }
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
