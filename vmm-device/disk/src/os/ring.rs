//! Reads many ranges of a file in one system call, with io_uring, where a program allows it.
//!
//! It is only a short cut: what it leaves unread is read in the ordinary way. The monitor does not
//! allow it, since a thread that can make a ring can do through it what its seccomp filter forbids.

use std::cell::RefCell;
use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};

use io_uring::{IoUring, opcode, types};

const ENTRIES: u32 = u64::BITS;

static IS_ALLOWED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// `None` if the kernel has no io_uring, or refuses it.
    static RING: RefCell<Option<IoUring>> = RefCell::new(IoUring::new(ENTRIES).ok());
}

/// For a program without a seccomp filter.
pub fn allow_io_uring() {
    IS_ALLOWED.store(true, Ordering::Relaxed);
}

/// See [`crate::Storage::read_together`].
pub(crate) fn read(file: &File, buffer: &mut [u8], ranges: &[Range<u64>]) -> u64 {
    if !(2..=ENTRIES as usize).contains(&ranges.len()) || !IS_ALLOWED.load(Ordering::Relaxed) {
        return 0;
    }
    RING.with_borrow_mut(|own| {
        let filled = own.as_mut().and_then(|ring| run(ring, file, buffer, ranges));
        // A ring that failed may hold entries that were never submitted, and never must be.
        own.take_if(|_| filled.is_none());
        filled.unwrap_or(0)
    })
}

#[expect(unsafe_code)]
fn run(ring: &mut IoUring, file: &File, mut rest: &mut [u8], ranges: &[Range<u64>]) -> Option<u64> {
    let mut queue = ring.submission();
    for (number, range) in (0..).zip(ranges) {
        let len = u32::try_from(range.end.checked_sub(range.start)?).ok()?;
        let own;
        (own, rest) = rest.split_at_mut_checked(len as usize)?;
        let read = opcode::Read::new(types::Fd(file.as_raw_fd()), own.as_mut_ptr(), len);
        let read = read.offset(range.start).rw_flags(libc::RWF_NOWAIT).build().user_data(number);
        // SAFETY: The file and the buffer are borrowed until this returns. By then each entry has
        // either completed, or was not submitted and is dropped with the ring.
        unsafe { queue.push(&read) }.ok()?;
    }
    drop(queue);
    let mut open = ranges.len();
    let mut filled = 0;
    while open > 0 {
        let entered = ring.submit_and_wait(open);
        for done in ring.completion() {
            let range = &ranges[done.user_data() as usize];
            let is_whole = u64::try_from(done.result()) == Ok(range.end - range.start);
            filled |= u64::from(is_whole) << done.user_data();
            open -= 1;
        }
        let has_failed = entered.is_err_and(|error| error.kind() != ErrorKind::Interrupted);
        if has_failed && ring.submission().len() == open {
            return None;
        }
    }
    Some(filled)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn only_ranges_that_were_read_whole_count() {
        let mut file = tempfile::tempfile().unwrap();
        let bytes = Vec::from_iter(0..=255);
        file.write_all(&bytes).unwrap();
        allow_io_uring();
        let mut buffer = [0; 30];
        let filled = read(&file, &mut buffer, &[100..110, 250..260, 5..15]);
        // Some file systems cannot read without waiting, and some kernels have no io_uring.
        let flags = rustix::io::ReadWriteFlags::NOWAIT;
        let probe = rustix::io::preadv2(&file, &mut [std::io::IoSliceMut::new(&mut [0])], 0, flags);
        if probe.is_ok() && IoUring::new(1).is_ok() {
            assert_eq!(filled, 0b101);
            assert_eq!([&buffer[..10], &buffer[20..]], [&bytes[100..110], &bytes[5..15]]);
        }
        assert_eq!(read(&file, &mut buffer, &[0..20, 0..20]), 0, "the buffer is too short");
        assert_eq!(read(&file, &mut buffer, &[0..1, 0..1]), 0, "the ring is gone");
    }
}
