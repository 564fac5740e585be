//! Measures and frees the files of the cache's items.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rekindle_disk::Storage;
use rekindle_disk::os::HostFile;
use rekindle_format::{BLOCK_BYTES, SPAN_BYTES, Slots};

use crate::state::StatePath;
use crate::state::loans::BlockSet;

/// As deep as the daemon's own files lie.
const MAX_DEPTH: usize = 6;
/// Blocks are taken from a file in use in pieces of this size.
const PIECE: u64 = 128 << 10;

pub(super) fn walk(path: &Path, depth: usize, visit: &mut impl FnMut(&Path, &fs::Metadata)) {
    // The state folder itself may be a link.
    let found = if depth == 0 { path.metadata() } else { path.symlink_metadata() };
    let Ok(found) = found else { return };
    visit(path, &found);
    if found.is_dir() && depth < MAX_DEPTH {
        let children = fs::read_dir(path).into_iter().flatten().flatten();
        children.for_each(|child| walk(&child.path(), depth + 1, visit));
    }
}

pub(super) fn allocated(path: &Path) -> u64 {
    path.symlink_metadata().map_or(0, |found| found.blocks() * 512)
}

pub(super) fn modified(path: &Path) -> Option<SystemTime> {
    path.symlink_metadata().and_then(|found| found.modified()).ok()
}

/// Of a file or an empty folder. Returns the bytes that this freed.
pub(super) fn delete(path: &Path) -> u64 {
    let bytes = allocated(path);
    fs::remove_file(path).or_else(|_| fs::remove_dir(path)).map_or(0, |()| bytes)
}

pub(super) fn delete_all(paths: &[PathBuf]) -> u64 {
    paths.iter().map(|path| delete(path)).sum()
}

/// Punches about `bytes` out of a file in use, going on from `hand` as a clock does. Guests read it
/// without the daemon, so there is no telling which blocks they use. Returns the bytes freed.
pub(super) fn punch_holes(file: &StatePath, bytes: u64, hand: &mut u64, spared: &BlockSet) -> u64 {
    let Some(file) = file.open_writable().map(HostFile::new) else { return 0 };
    let punch = |piece: u64| {
        let span = piece / SPAN_BYTES;
        let first = (piece % SPAN_BYTES / BLOCK_BYTES) as usize;
        let slots = Slots::range(first..first + (PIECE / BLOCK_BYTES) as usize);
        (slots & !spared.of_span(span)).runs().try_for_each(|run| {
            let offset = span * SPAN_BYTES + run.start as u64 * BLOCK_BYTES;
            file.zero(offset, run.len() as u64 * BLOCK_BYTES)
        })
    };
    let has = || file.allocated().unwrap_or(0);
    let had = has();
    let mut has_wrapped = false;
    while had.saturating_sub(has()) < bytes {
        let next = file.next_data(*hand);
        if next == u64::MAX && !std::mem::replace(&mut has_wrapped, true) {
            *hand = 0;
        } else if next != u64::MAX && punch(next / PIECE * PIECE).is_ok() {
            *hand = (next / PIECE + 1) * PIECE;
        } else {
            break;
        }
    }
    had.saturating_sub(has())
}
