//! A disk file or an overlay whose sectors fail or hang while it is in use, on a FUSE file system.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, UNIX_EPOCH};

use fuser::{
    BackgroundSession, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation,
    INodeNo, LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyEmpty, ReplyEntry, ReplyOpen,
    ReplyWrite, Request, WriteFlags,
};
use rekindle_e2e::blk::Io;
use rekindle_e2e::{Fault, wait_until};

use crate::fixture::*;
use crate::mounts::privately;

const FILE: INodeNo = INodeNo(2);

#[derive(Default)]
struct Medium {
    bytes: Vec<u8>,
    /// Blocks that give EIO until they are written, as a drive then moves them to spare sectors.
    unreadable: BTreeSet<u64>,
    /// Without the page cache, every read meets the faults.
    cached: bool,
    /// Every write gives EIO.
    dead: bool,
    /// Reads of this block get no answer, but are kept here.
    hanging: Option<(u64, Vec<ReplyData>)>,
    /// The same for syncs.
    syncs: Option<Vec<ReplyEmpty>>,
}

/// A folder in which every name is the one file.
#[derive(Clone)]
struct Disk(Arc<Mutex<Medium>>);

impl Disk {
    /// Becomes the disk file of `host`, and starts out sound.
    fn mount(host: &mut Host) -> (Self, BackgroundSession) {
        host.heal();
        std::fs::remove_file(host.disk.replace(host.world.path("fuse/disk")).unwrap()).unwrap();
        Self::holding(host, host.bytes())
    }

    /// In the folder `fuse`.
    fn holding(host: &Host, bytes: Vec<u8>) -> (Self, BackgroundSession) {
        let disk = Self(Arc::new(Mutex::new(Medium { bytes, ..Medium::default() })));
        let folder = host.world.path("fuse");
        std::fs::create_dir(&folder).unwrap();
        (disk.clone(), fuser::spawn_mount(disk, folder, &fuser::Config::default()).unwrap())
    }

    fn medium(&self) -> MutexGuard<'_, Medium> {
        self.0.lock().unwrap()
    }

    fn attributes(&self, ino: INodeNo) -> FileAttr {
        let size = self.medium().bytes.len() as u64;
        FileAttr {
            ino,
            size,
            blocks: size / 512,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind: if ino == FILE { FileType::RegularFile } else { FileType::Directory },
            perm: 0o700,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            flags: 0,
            blksize: BLOCK as u32,
        }
    }
}

fn blocks(offset: u64, len: usize) -> Range<u64> {
    offset / BLOCK..(offset + len as u64).div_ceil(BLOCK)
}

impl Filesystem for Disk {
    fn lookup(&self, _: &Request, _: INodeNo, _: &OsStr, reply: ReplyEntry) {
        reply.entry(&Duration::ZERO, &self.attributes(FILE), Generation(0));
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&Duration::ZERO, &self.attributes(ino));
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        let flags =
            if self.medium().cached { FopenFlags::empty() } else { FopenFlags::FOPEN_DIRECT_IO };
        reply.opened(FileHandle(0), flags);
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        len: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let (medium, blocks) = (&mut *self.medium(), blocks(offset, len as usize));
        let rest = medium.bytes.get(offset as usize..).unwrap_or_default();
        match &mut medium.hanging {
            Some((block, held)) if blocks.contains(block) => held.push(reply),
            _ if medium.unreadable.range(blocks).next().is_some() => reply.error(Errno::EIO),
            _ => reply.data(&rest[..rest.len().min(len as usize)]),
        }
    }

    fn write(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let mut medium = self.medium();
        if medium.dead {
            return reply.error(Errno::EIO);
        }
        medium.bytes[offset as usize..][..data.len()].copy_from_slice(data);
        medium.unreadable.retain(|block| !blocks(offset, data.len()).contains(block));
        reply.written(data.len() as u32);
    }

    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        match &mut self.medium().syncs {
            Some(held) => held.push(reply),
            None => reply.ok(),
        }
    }
}

#[test]
fn unreadable_blocks_are_served_and_written_anew() {
    privately(|| {
        let mut host = Host::noise();
        let (disk, _mount) = Disk::mount(&mut host);
        let mut guest = host.guest(NO_HEALER);
        guest.assert_reads(&host.bytes());
        disk.medium().unreadable.extend([0, 7, 8, 500, 1023]);
        guest.assert_reads(&host.bytes());
        assert_eq!(disk.medium().unreadable, [].into());
        guest.stop();

        disk.medium().unreadable.extend([3, 900]);
        host.command("check").run().exits(3);
        let fetched = host.heal();
        assert!(fetched < 4 * BLOCK, "{fetched} bytes: sound neighbours were fetched too");
    });
}

#[test]
fn a_dead_disk_still_gives_right_bytes_and_is_reported() {
    privately(|| {
        let mut host = Host::mixed();
        let (disk, _mount) = Disk::mount(&mut host);
        let mut guest = host.guest(&["--read-only"]);
        guest.assert_reads(&host.bytes());
        disk.medium().dead = true;
        disk.medium().unreadable.extend(0..SIZE / BLOCK);
        guest.assert_reads(&host.bytes());
        guest.wait_for_log("could not be stored");

        // What the disk would not take is in the cache.
        host.proxy.set(Fault::Away);
        guest.assert_reads(&host.bytes());
        guest.stop();
        host.proxy.set(Fault::None);
        let output = host.command("heal").run().exits(1);
        assert!(output.stderr.contains("Input/output error"), "{output}");
    });
}

/// While it lives, reads of one block get no answer. Then they get EIO, so that `blk` can die.
struct Hang(Disk);

impl Hang {
    fn at(disk: &Disk, block: u64) -> Self {
        disk.medium().hanging = Some((block, Vec::new()));
        Self(disk.clone())
    }

    fn has_caught_a_read(&self) -> bool {
        self.0.medium().hanging.as_ref().is_some_and(|(_, held)| !held.is_empty())
    }
}

impl Drop for Hang {
    fn drop(&mut self) {
        self.0.medium().hanging = None;
        self.0.medium().syncs = None;
    }
}

/// With the page cache, the read that hangs also locks the page that its repair would go to.
#[test]
fn a_sector_that_hangs_holds_up_no_read_and_no_repair() {
    privately(|| {
        for cached in [false, true] {
            let mut host = Host::noise();
            let (disk, _mount) = Disk::mount(&mut host);
            disk.medium().cached = cached;
            disk.medium().bytes[700 * BLOCK as usize] ^= 1;
            let (mut guest, bytes) = (host.guest(NO_HEALER), host.bytes());
            let hang = Hang::at(&disk, 9);
            let slow = guest.ask_for(9);
            wait_until("a read to hang", LIMIT, || hang.has_caught_a_read());

            assert!(guest.block(300) == Ok(block_of(&bytes, 300)));
            assert!(guest.wait(slow) == Ok(block_of(&bytes, 9)), "the origin stands in for it");
            assert!(guest.block(700) == Ok(block_of(&bytes, 700)));
            wait_until("the repair", LIMIT, || disk.medium().bytes == bytes);
        }
    });
}

#[test]
fn a_copy_that_hangs_is_fetched_instead() {
    privately(|| {
        let mut host = Host::noise();
        let (disk, _mount) = Disk::mount(&mut host);
        host.heal();
        let hang = Hang::at(&disk, 9);
        host.disk = Some(host.world.path("second"));
        let mut heal = host.command("heal").spawn();
        host.wait_until_whole();
        assert!(hang.has_caught_a_read());
        // The kernel lets no process end while one of its reads hangs.
        drop(hang);
        heal.wait().exits(0);
        let traffic = host.proxy.traffic();
        assert!(traffic.down < SIZE / 4, "{traffic:?}");
    });
}

#[test]
fn a_read_or_a_flush_of_an_overlay_holds_up_no_other_request() {
    privately(|| {
        let host = Host::noise();
        let written = noise(64 * BLOCK, 2);
        let mut guest = host.guest(&["--overlay", "overlay"]);
        guest.write(0, &written).unwrap();
        guest.stop();
        let overlay = std::fs::read(host.world.path("overlay")).unwrap();
        let ninth = overlay.chunks(BLOCK as usize).position(|it| it == block_of(&written, 9));
        let (disk, _mount) = Disk::holding(&host, overlay);
        let mut guest = host.guest(&["--overlay", "fuse/overlay"]);
        guest.write(0, &[7; 4096]).unwrap();

        let hang = Hang::at(&disk, ninth.unwrap() as u64);
        disk.medium().syncs = Some(Vec::new());
        let read = guest.ask_for(9);
        wait_until("the read to hang", LIMIT, || hang.has_caught_a_read());
        let flush = guest.submit(Io::Flush);
        wait_until("the flush to hang", LIMIT, || disk.medium().syncs.iter().flatten().count() > 0);

        assert!(guest.block(10) == Ok(block_of(&written, 10)));
        assert!(guest.block(300) == Ok(block_of(&host.bytes(), 300)));
        assert!(!guest.is_finished(&read) && !guest.is_finished(&flush));
        disk.medium().syncs.take().into_iter().flatten().for_each(ReplyEmpty::ok);
        guest.wait(flush).unwrap();
    });
}
