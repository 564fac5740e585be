//! A release that is no disk, such as a snapshot or a patch, and its streams.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use rekindle_format::snapshot::{DriveRelease, MAX_SIZE, STATE_STREAM, Snapshot};
use rekindle_format::{ImageRef, ReleaseKind};
use serde::de::DeserializeOwned;

use crate::config::ImageSpec;
use crate::drive::session::Session;
use crate::drive::{DriveHandle, Target, VerifiedDrive};
use crate::page_pool::Segment;
use crate::protocol::{Opened, Purpose, Refusal};
use crate::{Buffered, IoRequest};

/// It stays the same one, whatever happens to its channel.
pub struct Release {
    spec: ImageSpec,
    pub(crate) session: Session,
}

impl Release {
    /// Blocks until it is admitted or refused. As for any start, the floor applies, and rises.
    pub fn open(spec: &ImageSpec, kind: ReleaseKind, socket: &Path) -> Result<Self, Refusal> {
        Self::admit(spec, kind, Target::for_start(spec, socket))
    }

    /// The same, but raises no floor.
    pub fn inspect(spec: &ImageSpec, kind: ReleaseKind, socket: &Path) -> Result<Self, Refusal> {
        Self::admit(spec, kind, Target::for_start(spec, socket).purpose(Purpose::Stage))
    }

    fn admit(spec: &ImageSpec, kind: ReleaseKind, mut target: Target) -> Result<Self, Refusal> {
        // A snapshot's memory is in use for as long as its VM runs.
        target.request.is_drive = kind == ReleaseKind::Snapshot;
        let session = Session::open(&target)?;
        session.opened.expect(kind)?;
        Ok(Self { spec: spec.clone(), session })
    }

    pub fn opened(&self) -> &Opened {
        &self.session.opened
    }

    /// `NAME:VERSION`.
    pub fn name(&self) -> &ImageRef {
        self.session.release()
    }

    /// All of a stream, verified. One of more than `limit` bytes is refused.
    pub fn read(&self, stream: &str, limit: u64) -> Result<Vec<u8>, Refusal> {
        read_stream(&self.session.target, self.opened().kind, stream, limit)
    }

    /// A snapshot's state. A drive that a checkpoint holds whole resumes on the checkpoint itself.
    pub fn state<M: DeserializeOwned>(&self) -> Result<Snapshot<M>, Refusal> {
        let state = Snapshot::<M>::decode(&self.read(STATE_STREAM, MAX_SIZE)?);
        let mut state = state.map_err(|why| Refusal::failed(why).about(self.name()))?;
        let Opened { name, version, disks, .. } = self.opened();
        for drive in &mut state.drives {
            if let Some(&(_, root_hash)) = disks.iter().find(|(it, _)| *it == drive.whole_stream())
            {
                let name = name.clone();
                drive.release =
                    Some(DriveRelease { name, version: *version, root_hash, layer: None });
            }
        }
        Ok(state)
    }

    /// Its file, with its signatures.
    pub fn manifest(&self) -> Result<String, Refusal> {
        self.session.target.manifest()
    }

    /// Visits what is not zeros in a stream, verified, by its offset. Returns the stream's size.
    pub fn copy(
        &self,
        stream: &str,
        visit: impl FnMut(u64, &[u8]) -> Result<(), Refusal>,
    ) -> Result<u64, Refusal> {
        let mut drive = open_stream(&self.session.target, self.opened().kind, stream)?;
        let size = drive.session.opened.size;
        drive.each_run(size, visit).map(|()| size)
    }

    /// The pool's file for a snapshot's memory, to map privately, and which of its pages are ready.
    /// `None` while a profile is recorded, which must see each page that is touched.
    pub fn pooled_memory(&mut self) -> Option<(File, Arc<Segment>)> {
        self.session.pool.as_mut().filter(|_| self.spec.record_profile.is_none())?.take_memory()
    }

    /// The main stream as a read-only drive, with a healer if its settings ask for one.
    pub fn into_drive<R: IoRequest>(self) -> Result<(VerifiedDrive<R>, DriveHandle), Refusal> {
        VerifiedDrive::start(self.session, None, true, &self.spec)
    }
}

pub(crate) fn read_stream(
    target: &Target,
    kind: ReleaseKind,
    stream: &str,
    limit: u64,
) -> Result<Vec<u8>, Refusal> {
    let mut drive = open_stream(target, kind, stream)?;
    let size = drive.session.opened.size;
    if size > limit {
        let why = format!("its {stream} has {size} bytes, and the limit is {limit}");
        return Err(Refusal::failed(why).about(&target.request.image));
    }
    let mut bytes = vec![0; size as usize];
    drive.each_run(size, |offset, data| {
        bytes[offset as usize..][..data.len()].copy_from_slice(data);
        Ok(())
    })?;
    Ok(bytes)
}

fn open_stream(
    target: &Target,
    kind: ReleaseKind,
    stream: &str,
) -> Result<VerifiedDrive<Buffered>, Refusal> {
    let mut target = target.for_stream(stream, kind);
    target.request.is_drive = false;
    Ok(VerifiedDrive::new(Session::open(&target)?, None, true, target.timeout()))
}
