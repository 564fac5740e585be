//! The socket between a drive and the pool. It carries datagrams, none of which has an answer, and
//! neither side ever waits for the other. `docs/format.md` has their bytes.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, SocketFlags, SocketType,
};

/// With [`MAX_READ_BLOCKS`], this bounds the work that one report can cause.
pub(super) const MAX_READS: usize = 256;
pub(super) const MAX_READ_BLOCKS: u64 = 1024;

const ADDED: u32 = 1;
const EVICTED: u32 = 2;
const RESTORED: u32 = 3;
const NO_WAIT: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

/// What a drive has done since its last report.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Report {
    /// A bit for each segment that it has read from.
    pub(super) used_segments: u64,
    /// Whether a read has had to wait for the disk file's device, and so has made the kernel read ahead.
    pub(super) has_waited: bool,
    /// The blocks of reads for which it had to hash.
    pub(super) reads: Vec<Range<u64>>,
}

/// What the daemon tells a drive. `F` is a segment's file.
#[derive(Clone, Copy)]
pub(super) enum Notice<F> {
    Added(usize, F),
    /// The memory is free only once each drive has unmapped it.
    Evicted(usize),
    /// So many blocks were damaged in the disk file, and the pool had them.
    Restored(usize),
}

pub(super) struct Link(pub(super) OwnedFd);

impl Link {
    pub(super) fn pair() -> io::Result<(Self, OwnedFd)> {
        let flags = SocketFlags::CLOEXEC;
        let (own, other) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        Ok((Self(own), other))
    }

    pub(super) fn send_report(&self, report: &Report) -> io::Result<()> {
        let reads = report.reads.iter().map(|read| pack(read.start as u32, read.clone().count()));
        let header = [report.used_segments, report.has_waited.into()].map(u64::to_le_bytes);
        let words = Vec::from_iter(header.into_iter().chain(reads));
        Ok(net::send(&self.0, words.as_flattened(), NO_WAIT).map(drop)?)
    }

    /// `None` if there is none now. The reads may lie anywhere.
    pub(super) fn receive_report(&self) -> io::Result<Option<Report>> {
        let mut words = [[0; 8]; 2 + MAX_READS];
        let received = net::recv(&self.0, words.as_flattened_mut(), RecvFlags::DONTWAIT);
        let Some(count) = count_words(received.map(|(bytes, _)| bytes))? else { return Ok(None) };
        let blocks = |word: &[u8; 8]| {
            let [first, count] = unpack(*word).map(u64::from);
            first..first + count.min(MAX_READ_BLOCKS)
        };
        let reads = words[..count].iter().skip(2).map(blocks).collect();
        let [used_segments, flags] = [words[0], words[1]].map(u64::from_le_bytes);
        Ok(Some(Report { used_segments, has_waited: flags & 1 == 1, reads }))
    }

    /// A drive that has stopped taking notices is cut off.
    pub(super) fn notify(&self, notice: Notice<BorrowedFd>) {
        let (word, file) = match notice {
            Notice::Added(index, file) => (pack(ADDED, index), Some(file)),
            Notice::Evicted(index) => (pack(EVICTED, index), None),
            Notice::Restored(blocks) => (pack(RESTORED, blocks), None),
        };
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            ancillary.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        if net::sendmsg(&self.0, &[IoSlice::new(&word)], &mut ancillary, NO_WAIT).is_err() {
            self.close();
        }
    }

    /// `None` if there is none now. It passes over those of a kind that it does not know.
    pub(super) fn receive_notice(&self) -> io::Result<Option<Notice<File>>> {
        loop {
            let mut word = [0; 8];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut ancillary = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
            let parts = &mut [IoSliceMut::new(&mut word)];
            let received = net::recvmsg(&self.0, parts, &mut ancillary, flags);
            if count_words(received.map(|it| it.bytes))?.is_none() {
                return Ok(None);
            }
            let file = ancillary.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut files) => files.next(),
                _ => None,
            });
            let [kind, number] = unpack(word);
            return Ok(Some(match (kind, file) {
                (ADDED, Some(file)) => Notice::Added(number as usize, file.into()),
                (EVICTED, _) => Notice::Evicted(number as usize),
                (RESTORED, _) => Notice::Restored(number as usize),
                _ => continue,
            }));
        }
    }

    /// Both ends then see the end, whoever else holds a descriptor.
    pub(super) fn close(&self) {
        let _ = net::shutdown(&self.0, Shutdown::Both);
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn pack(low: u32, high: usize) -> [u8; 8] {
    (u64::from(low) | (high as u64) << 32).to_le_bytes()
}

fn unpack(word: [u8; 8]) -> [u32; 2] {
    let bits = u64::from_le_bytes(word);
    [bits as u32, (bits >> 32) as u32]
}

/// A datagram without one whole word counts as the end.
fn count_words(received: rustix::io::Result<usize>) -> io::Result<Option<usize>> {
    match received.map(|bytes| bytes / 8) {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Ok(words) => Ok(Some(words)),
        Err(Errno::AGAIN | Errno::INTR) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_comes_back_and_any_bytes_are_a_bounded_one() {
        let (daemon, drive) = Link::pair().unwrap();
        let drive = Link(drive);
        let report = Report {
            used_segments: 5,
            has_waited: true,
            reads: vec![1..3, 1 << 27..(1 << 27) + 1],
        };
        drive.send_report(&report).unwrap();
        assert_eq!(daemon.receive_report().unwrap(), Some(report));
        assert_eq!(daemon.receive_report().unwrap(), None);
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let noise = Vec::from_iter((0..rng.usize(8..5000)).map(|_| rng.u8(..)));
            net::send(&drive, &noise, NO_WAIT).unwrap();
            let reads = daemon.receive_report().unwrap().unwrap().reads;
            assert!(reads.len() <= MAX_READS);
            assert!(reads.iter().all(|read| read.end - read.start <= MAX_READ_BLOCKS));
        }
    }

    #[test]
    fn a_drive_that_takes_no_notice_is_cut_off() {
        let (daemon, _drive) = Link::pair().unwrap();
        (0..100_000).for_each(|_| daemon.notify(Notice::Evicted(0)));
        assert!(daemon.receive_report().is_err());
    }
}
