//! Linux's userfaultfd: whoever touches a page of guest RAM that is missing waits until it is supplied.
//!
//! When the last descriptor closes, missing pages turn to zeros. So it stays open once a guest runs.
#![expect(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use linux_raw_sys::general::{
    UFFD_API, UFFD_EVENT_PAGEFAULT, UFFD_FEATURE_EVENT_REMOVE, UFFD_FEATURE_MINOR_SHMEM,
    UFFDIO_REGISTER_MODE_MINOR, UFFDIO_REGISTER_MODE_MISSING, USERFAULTFD_IOC, uffd_msg,
    uffdio_api, uffdio_continue, uffdio_copy, uffdio_range, uffdio_register, uffdio_zeropage,
};
use linux_raw_sys::ioctl::{
    UFFDIO_API, UFFDIO_CONTINUE, UFFDIO_COPY, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WAKE,
    UFFDIO_ZEROPAGE,
};
use rekindle_devices::virtio::GuestRam;
use rekindle_format::{BLOCK_BYTES, Block, is_zero};
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use rustix::mm::{UserfaultfdFlags, userfaultfd};

use super::memory_file::Region;

const MESSAGE_BYTES: usize = size_of::<uffd_msg>();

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
        let features = if reports_removals { UFFD_FEATURE_EVENT_REMOVE } else { 0 };
        Self::with(memory, features, UFFDIO_REGISTER_MODE_MISSING)
    }

    /// `memory` is an untouched, private mapping of the pool. A page that the pool's file has counts
    /// as missing too, since it may be one that has not been verified.
    pub fn register_pooled(memory: &GuestRam) -> io::Result<Self> {
        let mode = UFFDIO_REGISTER_MODE_MISSING | UFFDIO_REGISTER_MODE_MINOR;
        Self::with(memory, UFFD_FEATURE_MINOR_SHMEM, mode)
    }

    fn with(memory: &GuestRam, features: u32, mode: u32) -> io::Result<Self> {
        let this = Self { fd: create()?, regions: Region::of(memory), _memory: memory.clone() };
        let features = features.into();
        this.request::<UFFDIO_API, _>(uffdio_api { api: UFFD_API.into(), features, ioctls: 0 })?;
        for region in &this.regions {
            let mode = mode.into();
            this.request::<UFFDIO_REGISTER, _>(uffdio_register {
                range: range_of(region),
                mode,
                ioctls: 0,
            })?;
        }
        Ok(this)
    }

    /// For a page server. `fd` and `regions` are another process's.
    pub(super) fn adopt(fd: OwnedFd, regions: Vec<Region>) -> Self {
        Self { fd, regions, _memory: GuestRam::default() }
    }

    pub fn regions(&self) -> &[Region] {
        &self.regions
    }

    /// The offsets, in the memory file, of pages that someone has begun to wait for.
    pub fn faults(&self) -> Vec<u64> {
        let mut messages = [[0; MESSAGE_BYTES]; 64];
        let bytes = rustix::io::read(&self.fd, messages.as_flattened_mut()).unwrap_or(0);
        let offset = |&message: &[u8; MESSAGE_BYTES]| {
            // SAFETY: A message is made of integers, so any bytes are one, whatever its event.
            let (event, address) = unsafe {
                let message: uffd_msg = std::mem::transmute(message);
                (message.event, message.arg.pagefault.address)
            };
            let address = (u32::from(event) == UFFD_EVENT_PAGEFAULT)
                .then_some(address / BLOCK_BYTES * BLOCK_BYTES)?;
            self.regions.iter().find_map(|region| {
                let within =
                    address.checked_sub(region.host_address).filter(|at| *at < region.size)?;
                Some(region.offset + within)
            })
        };
        messages[..bytes / MESSAGE_BYTES].iter().filter_map(offset).collect()
    }

    /// Supplies the page at `offset` of the memory file, unless it is there. Zeros take no memory.
    pub fn supply(&self, offset: u64, page: &Block) -> io::Result<()> {
        let range = self.locate(offset..offset + BLOCK_BYTES)?;
        let copy = uffdio_copy {
            dst: range.start,
            src: page.as_ptr() as u64,
            len: range.len,
            mode: 0,
            copy: 0,
        };
        loop {
            let supplied = match is_zero(page) {
                true => self.request::<UFFDIO_ZEROPAGE, _>(uffdio_zeropage {
                    range,
                    mode: 0,
                    zeropage: 0,
                }),
                false => self.request::<UFFDIO_COPY, _>(copy),
            };
            match supplied.as_ref().map_err(io::Error::kind) {
                Err(io::ErrorKind::AlreadyExists) => {
                    return self.request::<UFFDIO_WAKE, _>(range);
                }
                Err(io::ErrorKind::WouldBlock) => {}
                _ => return supplied,
            }
        }
    }

    /// Maps those of these pages that are missing from the pool, where they must be ready. A write
    /// to one makes a private copy.
    pub fn share(&self, bytes: Range<u64>) -> io::Result<()> {
        let mut range = self.locate(bytes)?;
        while range.len > 0 {
            let mut request = uffdio_continue { range, mode: 0, mapped: 0 };
            let done = match self.update::<UFFDIO_CONTINUE, _>(&mut request) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    self.request::<UFFDIO_WAKE, _>(uffdio_range { len: BLOCK_BYTES, ..range })?;
                    BLOCK_BYTES
                }
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                _ => request.mapped.max(0) as u64,
            };
            range = uffdio_range { start: range.start + done, len: range.len - done };
        }
        Ok(())
    }

    /// Where these bytes of the memory file are mapped. They lie in one region.
    fn locate(&self, bytes: Range<u64>) -> io::Result<uffdio_range> {
        let region = self.regions.iter().find(|region| region.in_file().contains(&bytes.start));
        let region = region.filter(|region| bytes.end <= region.in_file().end);
        let region = region.ok_or(io::ErrorKind::InvalidInput)?;
        let start = region.host_address + bytes.start - region.offset;
        Ok(uffdio_range { start, len: bytes.end - bytes.start })
    }

    /// Missing pages are zeros from now on. Only for RAM on which no guest will ever run.
    pub fn abandon(&self) {
        for region in &self.regions {
            let _ = self.request::<UFFDIO_UNREGISTER, _>(range_of(region));
        }
    }

    fn request<const OPCODE: Opcode, T>(&self, mut argument: T) -> io::Result<()> {
        self.update::<OPCODE, T>(&mut argument)
    }

    fn update<const OPCODE: Opcode, T>(&self, argument: &mut T) -> io::Result<()> {
        // SAFETY: Each caller gives the structure that belongs to its request. Beyond that, the
        // kernel only reads a page that is borrowed for the call, and fills missing pages of guest
        // RAM, which stays mapped and which Rust reaches by volatile accesses only.
        Ok(unsafe { ioctl(&self.fd, Updater::<OPCODE, T>::new(argument)) }?)
    }
}

fn range_of(region: &Region) -> uffdio_range {
    uffdio_range { start: region.host_address, len: region.size }
}

impl AsFd for Userfault {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// The device needs only the right to open it, and the call needs a capability or a sysctl.
fn create() -> io::Result<OwnedFd> {
    let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK;
    let Ok(device) = File::options().read(true).write(true).open("/dev/userfaultfd") else {
        // SAFETY: Only `Userfault` registers memory with it.
        return Ok(unsafe { userfaultfd(flags) }?);
    };
    let new = opcode::none(USERFAULTFD_IOC as u8, 0);
    // SAFETY: It takes only flags, and returns a new descriptor, which nothing else owns.
    unsafe {
        let fd = libc::ioctl(device.as_raw_fd(), new as _, flags.bits());
        if fd < 0 { Err(io::Error::last_os_error()) } else { Ok(OwnedFd::from_raw_fd(fd)) }
    }
}
