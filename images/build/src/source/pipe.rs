//! A source that can be read only once: standard input, as `-`, or a FIFO.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use super::changes::ChangeDetector;

/// `None` if `path` is neither. A FIFO is waited for until it has a writer.
pub(super) fn open(path: &Path, changes: &mut ChangeDetector) -> io::Result<Option<File>> {
    if path.as_os_str() != "-" {
        let is_fifo = path.metadata().is_ok_and(|found| found.file_type().is_fifo());
        return is_fifo.then(|| File::open(path)).transpose();
    }
    if io::stdin().is_terminal() {
        return Err(io::Error::other("standard input is a terminal; pipe the source into it"));
    }
    // The shell may have opened a file for it.
    changes.add_file(Path::new("/dev/stdin"));
    Ok(Some(io::stdin().as_fd().try_clone_to_owned()?.into()))
}
