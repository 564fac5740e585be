//! A small file that a publisher's command makes: a key, a patch or a permit.
//!
//! It takes no other file's place unless it is told to. It has no name until it is whole, so a
//! command that is killed leaves nothing behind.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat};

use crate::BuildError;
use crate::files::read_head;

pub struct OutputFile {
    path: PathBuf,
    action: Action,
}

#[derive(PartialEq, Eq)]
enum Action {
    Create,
    Replace,
    /// To a terminal or a pipe, where a write destroys nothing.
    Stream,
}

impl OutputFile {
    /// Refuses a path that is taken, except by a file that is empty or starts with `magic`, as an
    /// earlier output of the same command does. Without a `magic`, no file is spared the refusal.
    pub fn new(path: &Path, magic: Option<&[u8]>, overwrite: bool) -> Result<Self, BuildError> {
        let action = match path.metadata() {
            _ if path.symlink_metadata().is_err() => Action::Create,
            Ok(found) if !found.is_file() => {
                let kind = found.file_type();
                if magic.is_none() || !(kind.is_fifo() || kind.is_char_device()) {
                    return Err(cannot_write(
                        path,
                        io::Error::other("it exists, and is not a file"),
                    ));
                }
                Action::Stream
            }
            _ if overwrite || magic.is_some_and(|magic| is_own(path, magic)) => Action::Replace,
            _ => return Err(BuildError::OutputExists(path.to_owned())),
        };
        Ok(Self { path: path.to_owned(), action })
    }

    pub fn write(&self, bytes: &[u8]) -> Result<(), BuildError> {
        Self::write_all(&[(self, bytes, 0o666)])
    }

    /// Each with its bytes and its mode. None gets its name before all are written.
    pub(crate) fn write_all(files: &[(&Self, &[u8], u32)]) -> Result<(), BuildError> {
        let mut staged = Vec::new();
        for &(file, bytes, mode) in files {
            staged.push(file.stage(bytes, mode).map_err(|why| cannot_write(&file.path, why))?);
        }
        let mut created = Vec::new();
        for (&(file, bytes, mode), nameless) in files.iter().zip(staged) {
            if let Err(why) = file.place(nameless, bytes, mode) {
                // Half a set would only be in the way of the next attempt.
                created.iter().for_each(|path| drop(fs::remove_file(path)));
                return Err(match why.kind() {
                    ErrorKind::AlreadyExists => BuildError::OutputExists(file.path.clone()),
                    _ => cannot_write(&file.path, why),
                });
            }
            created.extend((file.action == Action::Create).then_some(&file.path));
        }
        Ok(())
    }

    /// The file behind any symbolic links, and its folder.
    fn target(&self) -> io::Result<(PathBuf, File)> {
        let path = self.path.canonicalize().or_else(|_| std::path::absolute(&self.path))?;
        let folder = File::open(path.parent().ok_or(ErrorKind::IsADirectory)?)?;
        Ok((path, folder))
    }

    /// `None` for a stream, and where the file system has no nameless files.
    fn stage(&self, bytes: &[u8], mode: u32) -> io::Result<Option<File>> {
        if self.action == Action::Stream {
            return Ok(None);
        }
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        match rustix::fs::openat(self.target()?.1, ".", flags, Mode::from_raw_mode(mode)) {
            Ok(file) => fill(file.into(), bytes).map(Some),
            Err(rustix::io::Errno::OPNOTSUPP) => Ok(None),
            Err(why) => Err(why.into()),
        }
    }

    fn place(&self, nameless: Option<File>, bytes: &[u8], mode: u32) -> io::Result<()> {
        if self.action == Action::Stream {
            return fs::write(&self.path, bytes);
        }
        let (path, folder) = self.target()?;
        if self.action == Action::Replace {
            fs::remove_file(&path)?;
        }
        let link = |file: &File| {
            let own = format!("/proc/self/fd/{}", file.as_raw_fd());
            linkat(CWD, own, CWD, &path, AtFlags::SYMLINK_FOLLOW)
        };
        // If the path is taken by now, this fails too.
        if nameless.is_none_or(|file| link(&file).is_err()) {
            let file = File::options().write(true).create_new(true).mode(mode).open(&path)?;
            fill(file, bytes).inspect_err(|_| drop(fs::remove_file(&path)))?;
        }
        folder.sync_all()
    }
}

fn fill(mut file: File, bytes: &[u8]) -> io::Result<File> {
    file.write_all(bytes)?;
    file.sync_all().map(|()| file)
}

fn is_own(path: &Path, magic: &[u8]) -> bool {
    read_head(path, magic.len() as u64).is_ok_and(|head| head.is_empty() || head == magic)
}

fn cannot_write(path: &Path, cause: io::Error) -> BuildError {
    BuildError::Output { path: path.to_owned(), cause }
}
