//! The process itself: how it starts, and which of its pages it keeps. A host runs thousands.
#![expect(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, IntoRawFd};

use rustix::fs::{Mode, OFlags};

const PAGE: usize = 4096;

/// What the monitor needs of Rust's own start. The rest of that reads `/proc/self/maps` and maps a
/// second stack for each thread, only to report an overflow by a handler that the monitor replaces.
pub fn prepare() -> io::Result<()> {
    // Otherwise a disk could be opened as standard output, and get the guest's console.
    for fd in 0..=libc::STDERR_FILENO {
        // SAFETY: It takes any number, and involves no memory.
        if unsafe { libc::fcntl(fd, libc::F_GETFD) } < 0 {
            let null = rustix::fs::open("/dev/null", OFlags::RDWR, Mode::empty())?;
            debug_assert_eq!(null.as_raw_fd(), fd);
            let _ = null.into_raw_fd();
        }
    }
    // SAFETY: It installs no handler.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    // glibc would map a heap for each thread, and ours seldom allocate.
    #[cfg(target_env = "gnu")]
    // SAFETY: It takes two numbers, and changes only where later allocations go.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
    Ok(())
}

/// Gives back the free heap, and unmaps the program's code and constants. Most of those are needed
/// only to start a VM. The others come back from the page cache as they are used.
pub fn release_start_up_pages() {
    #[cfg(target_env = "gnu")]
    // SAFETY: It touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
    // SAFETY: The callback has the signature that it expects, and uses no data.
    unsafe { libc::dl_iterate_phdr(Some(unmap_read_only_segments), std::ptr::null_mut()) };
}

/// The program is the first object, and the result ends the search.
unsafe extern "C" fn unmap_read_only_segments(
    object: *mut libc::dl_phdr_info,
    _: usize,
    _: *mut c_void,
) -> c_int {
    // SAFETY: The C library passes a valid description, with that many headers.
    let (base, segments) = unsafe {
        let object = &*object;
        (object.dlpi_addr, std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()))
    };
    let is_read_only =
        |it: &&libc::Elf64_Phdr| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_W == 0;
    // The headers are in the first, so it goes last.
    for segment in segments.iter().rev().filter(is_read_only) {
        let start = (base + segment.p_vaddr) as usize;
        let end = start + segment.p_filesz as usize;
        let start = start.next_multiple_of(PAGE);
        let len = end.saturating_sub(start) / PAGE * PAGE;
        // SAFETY: These are whole pages of the program's file, which nothing has written to. So the
        // same bytes come back.
        unsafe { libc::madvise(start as *mut c_void, len, libc::MADV_DONTNEED) };
    }
    1
}
