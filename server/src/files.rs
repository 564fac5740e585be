//! Maps a request's path to a plain file inside the repository, or to nothing.
//!
//! Names that start with a dot are a writer's own, and are not served, even through a link. A
//! symbolic link is followed only if it ends inside the folder.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, open, openat};
use rustix::io::Errno;

pub(crate) struct Files {
    /// Resolved for each request, so that a link to the repository can be switched.
    root: PathBuf,
}

impl Files {
    pub fn new(root: &Path) -> io::Result<Self> {
        root.read_dir()?;
        Ok(Self { root: std::path::absolute(root)? })
    }

    /// The file and its size. `None` if there is no such file to serve.
    pub fn open(&self, url_path: &str) -> io::Result<Option<(File, u64)>> {
        let decoded: Vec<u8> = percent_encoding::percent_decode_str(url_path).collect();
        let names = decoded.split(|&byte| byte == b'/').filter(|name| !name.is_empty());
        let relative: PathBuf = names.clone().map(OsStr::from_bytes).collect();
        if decoded.contains(&0) || names.into_iter().any(is_hidden) {
            return Ok(None);
        }
        let root = self.root.canonicalize()?;
        match open_inside(&root, &relative) {
            Err(error) if is_absence(&error) => Ok(None),
            result => result,
        }
    }
}

fn open_inside(root: &Path, relative: &Path) -> io::Result<Option<(File, u64)>> {
    let real = root.join(relative).canonicalize()?;
    let Ok(inside) = real.strip_prefix(root) else { return Ok(None) };
    if inside.iter().any(|name| is_hidden(name.as_bytes())) || !real.is_file() {
        return Ok(None);
    }
    // The real path has no links. Refusing them on the way down closes the gap in which one could
    // be put there, and a FIFO put there cannot block the open.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let mut handle = open(root, flags, Mode::empty())?;
    for name in inside {
        handle = openat(&handle, name, flags, Mode::empty())?;
    }
    let file = File::from(handle);
    let metadata = file.metadata()?;
    Ok(metadata.is_file().then_some((file, metadata.len())))
}

fn is_hidden(name: &[u8]) -> bool {
    name.starts_with(b".")
}

fn is_absence(error: &io::Error) -> bool {
    use ErrorKind::{InvalidFilename, NotADirectory, NotFound};
    matches!(error.kind(), NotFound | NotADirectory | InvalidFilename)
        || Errno::from_io_error(error) == Some(Errno::LOOP)
}
