//! A segment: one memory file with a range of an image's blocks, and after them a bit for each
//! that says that it is ready.
//!
//! Its maker maps it and then seals it, so that mapping is the only way to write to it. A block is
//! written once, before its bit is set, and no bit is ever cleared. The bits are needed because
//! anyone's read of a hole makes a page of zeros appear there.
#![expect(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use rekindle_format::{BLOCK_BYTES, BLOCK_SIZE, Block, FANOUT, ReleaseKind, SPAN_BYTES, Slots};
use rustix::fs::{MemfdFlags, Mode, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::os::HostFile;

/// Of one image, so that a word has a bit for each.
pub(super) const MAX_SEGMENTS: usize = u64::BITS as usize;
/// 16 MiB. The seal forbids punching holes, so memory is given back a segment at a time.
const MIN_SEGMENT_SPANS: u64 = 32;
const WORDS_PER_SPAN: usize = (FANOUT / u64::BITS as u64) as usize;

/// How an image is cut into segments. Monitors outlive daemons, so this may never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    /// Of each segment.
    spans: u64,
    /// The image is a snapshot's memory, which is one segment, so that it can be mapped as RAM.
    pub(super) is_memory: bool,
}

impl Layout {
    pub(crate) fn new(size: u64, kind: ReleaseKind) -> Self {
        let all = size.div_ceil(SPAN_BYTES).max(1);
        let is_memory = kind == ReleaseKind::Snapshot;
        let cut = all.div_ceil(MAX_SEGMENTS as u64).next_multiple_of(MIN_SEGMENT_SPANS);
        Self { spans: if is_memory { all } else { cut }, is_memory }
    }

    /// The segment of one of the image's spans, and the span's number within it.
    pub(super) fn locate(self, span: u64) -> (usize, u64) {
        ((span / self.spans) as usize, span % self.spans)
    }

    pub(super) fn first_span(self, segment: usize) -> u64 {
        segment as u64 * self.spans
    }

    fn data_size(self) -> usize {
        (self.spans * SPAN_BYTES) as usize
    }

    fn file_size(self) -> usize {
        self.data_size() + (self.spans as usize * size_of::<Slots>()).next_multiple_of(BLOCK_SIZE)
    }
}

/// A mapped segment. Spans count from its start.
pub struct Segment {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: The mapping is its own. Bits are read atomically, and blocks only once they are final.
unsafe impl Send for Segment {}
// SAFETY: As for `Send`.
unsafe impl Sync for Segment {}

impl Segment {
    /// `file` is one that the daemon, which is trusted, made as a [`SegmentWriter`].
    pub(super) fn open(file: &File, layout: Layout) -> io::Result<Self> {
        if file.metadata()?.len() != layout.file_size() as u64 {
            return Err(io::Error::other("the segment has another size"));
        }
        Self::map(file, layout, ProtFlags::READ)
    }

    fn map(file: &File, layout: Layout, rights: ProtFlags) -> io::Result<Self> {
        let len = layout.file_size();
        // SAFETY: It is a new mapping, at an address that the kernel chooses.
        let start =
            unsafe { mm::mmap(std::ptr::null_mut(), len, rights, MapFlags::SHARED, file, 0) }?;
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        let segment = Self { start, layout };
        // A core dump would fill every hole.
        let _ = segment.advise(0..len, Advice::LinuxDontDump);
        Ok(segment)
    }

    /// The blocks of `span` that have been verified. None, for a span past the end.
    pub fn ready(&self, span: u64) -> Slots {
        let Some(words) = self.words(span) else { return Slots::NONE };
        // Only a relaxed load is sure to work on memory that is read-only.
        let [low, high] = words.each_ref().map(|word| u128::from(word.load(Ordering::Relaxed)));
        fence(Ordering::Acquire);
        Slots(high << u64::BITS | low)
    }

    /// Each run of the `wanted` blocks that are ready, with its first slot.
    pub(super) fn runs(&self, span: u64, wanted: Slots) -> impl Iterator<Item = (usize, &[Block])> {
        (self.ready(span) & wanted).runs().map(move |run| {
            // SAFETY: Blocks that are ready lie in the mapping, and never change again.
            let blocks = unsafe {
                let first = self.start.add(offset_of(span, run.start)).cast::<Block>();
                std::slice::from_raw_parts(first.as_ptr(), run.len())
            };
            (run.start, blocks)
        })
    }

    fn words(&self, span: u64) -> Option<&[AtomicU64; WORDS_PER_SPAN]> {
        (span < self.layout.spans).then(|| {
            let offset = self.layout.data_size() + span as usize * size_of::<Slots>();
            // SAFETY: The words are aligned and lie in the mapping, whose file cannot shrink.
            unsafe { self.start.add(offset).cast().as_ref() }
        })
    }

    fn advise(&self, bytes: Range<usize>, advice: Advice) -> rustix::io::Result<()> {
        assert!(bytes.end <= self.layout.file_size());
        // SAFETY: The range lies in the mapping. No advice given here changes a shared file's bytes.
        unsafe { mm::madvise(self.start.add(bytes.start).as_ptr().cast(), bytes.len(), advice) }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: The mapping is its own, and nothing borrows it any more.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.layout.file_size()) };
    }
}

fn offset_of(span: u64, slot: usize) -> usize {
    (span * SPAN_BYTES + slot as u64 * BLOCK_BYTES) as usize
}

/// The one mapping that can write to a segment. Its descriptor cannot, and is for the drives.
pub(super) struct SegmentWriter {
    segment: Segment,
    file: File,
}

impl SegmentWriter {
    pub(super) fn create(layout: Layout) -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(rustix::fs::memfd_create("rekindle-pool", flags)?);
        file.set_len(layout.file_size() as u64)?;
        let segment = Segment::map(&file, layout, ProtFlags::READ | ProtFlags::WRITE)?;
        segment.advise(0..layout.file_size(), Advice::LinuxDontFork)?;
        // A huge page for one block would take memory that nobody has counted.
        let _ = segment.advise(0..layout.file_size(), Advice::LinuxNoHugepage);
        let seals = SealFlags::FUTURE_WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL;
        rustix::fs::fcntl_add_seals(&file, seals)?;
        rustix::fs::fchmod(&file, Mode::RUSR)?;
        Ok(Self { segment, file: HostFile::new(file).reopen()? })
    }

    pub(super) fn segment(&self) -> &Segment {
        &self.segment
    }

    /// Adds verified `blocks`, from slot `first` of `span` on. None of them may be ready yet.
    pub(super) fn insert(&mut self, span: u64, first: usize, blocks: &[Block]) -> io::Result<()> {
        let segment = &self.segment;
        let words = segment.words(span).ok_or(io::ErrorKind::InvalidInput)?;
        assert!(first + blocks.len() <= FANOUT as usize);
        let slots = Slots::range(first..first + blocks.len());
        assert!((segment.ready(span) & slots).is_empty());
        let bytes = blocks.as_flattened();
        let offset = offset_of(span, first);
        // It is quicker than a fault for each page, and a lack of memory is an error, not a signal.
        match segment.advise(offset..offset + bytes.len(), Advice::LinuxPopulateWrite) {
            Ok(()) | Err(Errno::INVAL) => {}
            Err(errno) => return Err(errno.into()),
        }
        // SAFETY: The blocks lie in the writable mapping. They are not ready, so nobody has a
        // reference to them.
        unsafe { segment.start.add(offset).as_ptr().copy_from(bytes.as_ptr(), bytes.len()) };
        for (word, bits) in words.iter().zip([slots.0 as u64, (slots.0 >> u64::BITS) as u64]) {
            word.fetch_or(bits, Ordering::Release);
        }
        Ok(())
    }

    /// The memory that its blocks take, and any holes among them that somebody has read.
    pub(super) fn allocated(&self) -> u64 {
        let layout = self.segment.layout;
        let bits = (layout.file_size() - layout.data_size()) as u64;
        self.file.metadata().map_or(0, |found| (found.blocks() * 512).saturating_sub(bits))
    }

    /// Frees this process's page tables. The blocks stay.
    pub(super) fn unmap_blocks(&self) {
        let _ = self.segment.advise(0..self.segment.layout.data_size(), Advice::LinuxDontNeed);
    }
}

impl AsFd for SegmentWriter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use rekindle_format::MAX_STREAM_SIZE;

    use super::*;

    #[test]
    fn no_image_has_more_segments_than_a_word_has_bits() {
        for size in [1, 16 << 20, 1 << 30, (1 << 30) + 1, (7 << 30) + 5, MAX_STREAM_SIZE] {
            let last = (size - 1) / SPAN_BYTES;
            assert!(Layout::new(size, ReleaseKind::Disk).locate(last).0 < MAX_SEGMENTS);
            assert_eq!(Layout::new(size, ReleaseKind::Snapshot).locate(last), (0, last));
        }
    }

    #[test]
    fn a_reader_sees_only_what_was_inserted_even_where_a_hole_was_read() {
        let layout = Layout::new(1 << 20, ReleaseKind::Snapshot);
        let mut writer = SegmentWriter::create(layout).unwrap();
        let reader = Segment::open(&writer.file, layout).unwrap();
        reader.advise(0..layout.data_size(), Advice::LinuxPopulateRead).unwrap();
        let blocks = [1, 2, 3].map(|byte| [byte; BLOCK_SIZE]);
        writer.insert(1, 62, &blocks).unwrap();
        writer.unmap_blocks();
        assert_eq!([0, 1, 2].map(|span| reader.ready(span).len()), [0, 3, 0]);
        assert!(reader.runs(1, !Slots::one(62)).eq([(63, &blocks[1..])]));
        assert!(Segment::open(&writer.file, Layout::new(1, ReleaseKind::Disk)).is_err());
    }
}
