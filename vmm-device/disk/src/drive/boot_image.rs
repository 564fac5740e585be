//! The release that a VM boots from: the host's copy of its boot files, and the disk that holds them.

use std::fs::File;
use std::path::Path;

use rekindle_format::{Boot, FILES_STREAM, FileList, ImageRef, ReleaseKind};

use crate::IoRequest;
use crate::config::ImageSpec;
use crate::drive::release::read_stream;
use crate::drive::session::Session;
use crate::drive::{COMMAND_TIMEOUT, DriveHandle, Target, VerifiedDrive};
use crate::protocol::{Control, Opened, Refusal, client};

/// An admitted release. It stays the same one, whatever happens to its channel.
#[derive(Clone)]
pub struct BootImage {
    pub(crate) target: Target,
    boot: Option<Boot>,
    lists_files: bool,
}

impl DriveHandle {
    /// The very release that the drive has.
    pub fn boot_image(&self) -> BootImage {
        BootImage::of(&self.0.target, &self.0.opened)
    }
}

impl BootImage {
    /// For a release that none of the VM's drives has. Blocks until it is admitted or refused.
    pub fn open(spec: &ImageSpec, socket: &Path) -> Result<Self, Refusal> {
        Session::open(&Target::for_start(spec, socket))
            .map(|session| Self::of(&session.target, &session.opened))
    }

    fn of(target: &Target, opened: &Opened) -> Self {
        Self {
            target: target.clone().with_timeout_of_at_most(COMMAND_TIMEOUT),
            boot: opened.boot.as_deref().cloned(),
            lists_files: opened.streams.iter().any(|stream| stream == FILES_STREAM),
        }
    }

    /// `NAME:VERSION`.
    pub fn release(&self) -> &ImageRef {
        &self.target.request.image
    }

    pub fn boot(&self) -> Option<&Boot> {
        self.boot.as_ref()
    }

    /// Its file, with its signatures.
    pub fn manifest(&self) -> Result<String, Refusal> {
        self.target.manifest()
    }

    /// Its encoded [`FileList`], verified. Empty unless the release is attestable.
    pub fn file_list(&self) -> Result<Vec<u8>, Refusal> {
        let limit = FileList::MAX_SIZE as u64;
        let read = || read_stream(&self.target, ReleaseKind::Disk, FILES_STREAM, limit);
        self.lists_files.then(read).unwrap_or(Ok(Vec::new()))
    }

    /// What the host has kept, unverified.
    pub fn kept_files(&self) -> Result<Option<File>, Refusal> {
        let request = Control::GetBootFiles(self.target.request.clone());
        let (_, mut connection) =
            client::call(&self.target.socket, &request, self.target.timeout())?;
        Ok(connection.take_files().map(|[file]| file.into()))
    }

    /// `files` is a sealed memory file.
    pub fn keep_files(&self, files: &File) -> Result<(), Refusal> {
        let request = Control::KeepBootFiles(self.target.request.clone());
        client::call_with(&self.target.socket, &request, Some(files), self.target.timeout())
            .map(drop)
    }

    /// The stream that holds `boot`'s files: read-only, with no overlay and no healer.
    pub fn open_stream<R: IoRequest>(
        &self,
        boot: &Boot,
    ) -> Result<(VerifiedDrive<R>, DriveHandle), Refusal> {
        let mut target = self.target.for_stream(&boot.stream, ReleaseKind::Disk);
        target.request.is_drive = false;
        // The recovery VM asks twice for a block before it gives up.
        let drive = VerifiedDrive::new(Session::open(&target)?, None, true, target.timeout() / 2);
        let handle = drive.handle();
        Ok((drive, handle))
    }
}
