//! Linux's userfaultfd: whoever touches a page of guest RAM that is missing waits until it is supplied.
//!
//! When the last descriptor closes, missing pages turn to zeros. So it stays open once a guest runs.
#![expect(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rekindle_devices::virtio::GuestRam;
use rekindle_format::{BLOCK_BYTES, Block, is_zero};

use super::memory_file::Region;

const KIND: u32 = 0xaa;
const API_VERSION: u64 = 0xaa;
const NEW: libc::Ioctl = libc::_IO(KIND, 0);
const API: libc::Ioctl = libc::_IOWR::<[u64; 3]>(KIND, 0x3f);
const REGISTER: libc::Ioctl = libc::_IOWR::<[u64; 4]>(KIND, 0);
const UNREGISTER: libc::Ioctl = libc::_IOR::<[u64; 2]>(KIND, 1);
const WAKE: libc::Ioctl = libc::_IOR::<[u64; 2]>(KIND, 2);
const COPY: libc::Ioctl = libc::_IOWR::<[u64; 5]>(KIND, 3);
const ZERO: libc::Ioctl = libc::_IOWR::<[u64; 4]>(KIND, 4);

const FEATURE_REMOVE_EVENTS: u64 = 1 << 3;
const MODE_MISSING: u64 = 1;
const EVENT_FAULT: u8 = 0x12;

pub struct Userfault {
    fd: OwnedFd,
    regions: Vec<Region>,
    /// Keeps the regions mapped.
    _memory: GuestRam,
}

impl Userfault {
    /// `memory` is anonymous and untouched. With `reports_removals`, a balloon waits for the handler
    /// to hear of each page that it frees.
    pub fn register(memory: &GuestRam, reports_removals: bool) -> io::Result<Self> {
        let this = Self { fd: create()?, regions: Region::of(memory), _memory: memory.clone() };
        let features = if reports_removals { FEATURE_REMOVE_EVENTS } else { 0 };
        this.request(API, [API_VERSION, features, 0])?;
        for region in &this.regions {
            this.request(REGISTER, [region.host_address, region.size, MODE_MISSING, 0])?;
        }
        Ok(this)
    }

    pub fn regions(&self) -> &[Region] {
        &self.regions
    }

    /// The offsets, in the memory file, of pages that someone has begun to wait for.
    pub fn faults(&self) -> Vec<u64> {
        let mut messages = [[0_u8; 32]; 64];
        let bytes = rustix::io::read(&self.fd, messages.as_flattened_mut()).unwrap_or(0);
        let faults = messages[..bytes / 32].iter().filter(|message| message[0] == EVENT_FAULT);
        let offset = |message: &[u8; 32]| {
            let address = u64::from_ne_bytes(message.as_chunks().0[2]) / BLOCK_BYTES * BLOCK_BYTES;
            self.regions.iter().find_map(|region| {
                let within =
                    address.checked_sub(region.host_address).filter(|at| *at < region.size)?;
                Some(region.offset + within)
            })
        };
        faults.filter_map(offset).collect()
    }

    /// Supplies the page at `offset` of the memory file, unless it is there. Zeros take no memory.
    pub fn supply(&self, offset: u64, page: &Block) -> io::Result<()> {
        let region = self.regions.iter().find(|region| region.in_file().contains(&offset));
        let region = region.ok_or(io::ErrorKind::InvalidInput)?;
        let address = region.host_address + offset - region.offset;
        loop {
            let supplied = match is_zero(page) {
                true => self.request(ZERO, [address, BLOCK_BYTES, 0, 0]),
                false => self.request(COPY, [address, page.as_ptr() as u64, BLOCK_BYTES, 0, 0]),
            };
            match supplied.as_ref().map_err(io::Error::kind) {
                Err(io::ErrorKind::AlreadyExists) => {
                    return self.request(WAKE, [address, BLOCK_BYTES]);
                }
                Err(io::ErrorKind::WouldBlock) => {}
                _ => return supplied,
            }
        }
    }

    /// Missing pages are zeros from now on. Only for RAM on which no guest will ever run.
    pub fn abandon(&self) {
        for region in &self.regions {
            let _ = self.request(UNREGISTER, [region.host_address, region.size]);
        }
    }

    fn request<const N: usize>(&self, request: libc::Ioctl, mut words: [u64; N]) -> io::Result<()> {
        // SAFETY: Each caller gives as many words as its request's structure has. Beyond those, the
        // kernel only reads a page that is borrowed for the call, and fills missing pages of guest
        // RAM, which stays mapped and which Rust reaches by volatile accesses only.
        let result = unsafe { libc::ioctl(self.fd.as_raw_fd(), request, words.as_mut_ptr()) };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

impl AsFd for Userfault {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// The device needs only the right to open it, and the call needs a capability or a sysctl.
fn create() -> io::Result<OwnedFd> {
    let flags = libc::O_CLOEXEC | libc::O_NONBLOCK;
    let device = File::options().read(true).write(true).open("/dev/userfaultfd");
    // SAFETY: Both take only flags, and return a new descriptor, which nothing else owns.
    unsafe {
        let fd = match &device {
            Ok(device) => libc::ioctl(device.as_raw_fd(), NEW, flags),
            Err(_) => libc::syscall(libc::SYS_userfaultfd, flags) as i32,
        };
        if fd < 0 { Err(io::Error::last_os_error()) } else { Ok(OwnedFd::from_raw_fd(fd)) }
    }
}
