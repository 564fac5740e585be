//! Keeps the kernel and initrd that a recovery VM has unpacked, so that later boots need none.
//!
//! Like everything in the cache, the copy is not trusted: each monitor checks it as it loads it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use rekindle_disk::Storage;
use rekindle_disk::protocol::Refusal;
use rekindle_disk::space::{Area, Cache, Priority};
use rekindle_format::{Boot, Hasher};
use rustix::fs::SealFlags;

use crate::admission::Release;

const CHUNK: u64 = 256 << 10;

/// Read-only; `None` if there is no copy.
pub(crate) fn find(release: &Release) -> Option<File> {
    let boot = release.manifest.boot.as_ref()?;
    let file = release.state.boot_files(boot.content_id()).open_existing()?;
    release.state.touch(boot.content_id());
    Some(file)
}

pub(crate) fn keep(cache: &Cache, release: &Release, offered: Option<File>) -> Result<(), Refusal> {
    let (Some(boot), Some(offered)) = (&release.manifest.boot, offered) else {
        return Err(Refusal::failed("there are no boot files to keep"));
    };
    check(boot, &offered).map_err(Refusal::failed)?;
    let file = release.state.boot_files(boot.content_id());
    release.state.touch(boot.content_id());
    let copy = || {
        cache.charge(Instant::now(), Priority::Background, Area::Cache, boot.size())?;
        let kept = file.open()?;
        for_each_chunk(&offered, 0..boot.size(), |chunk, offset| kept.write(chunk, offset))?;
        kept.resize(boot.size())
    };
    copy().inspect_err(|_| file.remove()).map_err(Refusal::failed)
}

fn check(boot: &Boot, offered: &File) -> io::Result<()> {
    // Only memory has seals, so no read of it can hang, and it cannot change after this check.
    let seals = rustix::fs::fcntl_get_seals(offered).unwrap_or(SealFlags::empty());
    if !seals.contains(SealFlags::WRITE | SealFlags::SHRINK) {
        return Err(io::Error::other("boot files must come in a sealed memory file"));
    }
    boot.files().try_for_each(|(file, range)| {
        let mut hasher = Hasher::default();
        for_each_chunk(offered, range, |chunk, _| {
            hasher.update(chunk);
            Ok(())
        })?;
        match hasher.finish() == file.sha256 {
            true => Ok(()),
            false => Err(io::Error::other(format!("{} does not match the manifest", file.path))),
        }
    })
}

fn for_each_chunk(
    file: &File,
    range: Range<u64>,
    mut take: impl FnMut(&[u8], u64) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK as usize];
    range.clone().step_by(CHUNK as usize).try_for_each(|offset| {
        let chunk = &mut buffer[..CHUNK.min(range.end - offset) as usize];
        file.read_exact_at(chunk, offset)?;
        take(chunk, offset)
    })
}
