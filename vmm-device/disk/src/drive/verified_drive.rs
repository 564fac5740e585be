//! A verified drive: a [`VerifiedDisk`] with its session, its overlay and its healer thread.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rekindle_format::{Digest, ReleaseKind};

use crate::config::ImageSpec;
use crate::drive::handle::{DriveHandle, Shared};
use crate::drive::healer_thread::HealerThread;
use crate::drive::local_reads::LocalReads;
use crate::drive::overlay_file::OverlayFile;
use crate::drive::pool::Pool;
use crate::drive::recorder::Recorder;
use crate::drive::session::{Event, Session};
use crate::drive::{Target, overlay_file};
use crate::overlay::Overlay;
use crate::page_pool::PoolClient;
use crate::protocol::{DriveStatus, HealStatus, Opened, Purpose, ReadStatus, Refusal};
use crate::verified::{OverlayIo, OverlayResult, VerifiedDisk};
use crate::{Completed, Disk, DiskError, IoRequest, Op, SharedStorage, Throttle};

pub struct VerifiedDrive<R> {
    pub(crate) disk: VerifiedDisk<R>,
    pub(crate) session: Session,
    local_reads: LocalReads,
    overlay_io: Pool<OverlayIo, OverlayResult>,
    read_only: bool,
    handle: DriveHandle,
    healer: Option<HealerThread>,
    warnings: Throttle,
    recorder: Option<Recorder>,
    /// When the first request since the last commit came.
    batch_began: Option<Instant>,
}

/// Blocks until the daemon has admitted the release or refused it.
pub fn open<R: IoRequest>(
    spec: &ImageSpec,
    read_only: bool,
    socket: &Path,
) -> Result<(VerifiedDrive<R>, DriveHandle), Refusal> {
    spec.validate(read_only).map_err(Refusal::failed)?;
    let mut target = Target::for_start(spec, socket);
    target.request.is_drive = true;
    let (session, kept) = open_with_overlay(target, spec.overlay.as_deref(), read_only)?;
    session.opened.expect(ReleaseKind::Disk)?;
    let opened = &session.opened;
    let asked_size = spec.size.map(|size| size.0);
    let size = asked_size.unwrap_or(opened.size);
    let overlay = match (kept, &spec.overlay) {
        (Some(mut kept), Some(path)) => {
            let grown = asked_size.map_or(Ok(()), |size| kept.overlay.grow(size));
            grown.map_err(|why| overlay_file::refusal(path, why))?;
            Some(kept)
        }
        _ if read_only => None,
        (_, Some(path)) => Some(
            overlay_file::create(path, opened, size, |_, _| Ok(()))
                .map_err(|why| overlay_file::refusal(path, why))?,
        ),
        (_, None) => Some(overlay_file::throw_away(&session, size)?),
    };
    if let Some((kept, path)) = overlay.as_ref().zip(spec.overlay.as_ref()) {
        kept.keep(&session.target, path)?;
    }
    let overlay = overlay.map(|overlay| overlay.limited(&session, spec.quota));
    VerifiedDrive::start(session, overlay, read_only, spec)
}

/// Finds the release that [`open`] would start on. The host follows the channel, as for a start,
/// but raises no floor.
pub fn describe(spec: &ImageSpec, socket: &Path) -> Result<Opened, Refusal> {
    let target = Target::for_start(spec, socket).purpose(Purpose::Stage);
    let kept = spec.overlay.as_deref().filter(|path| path.exists());
    Ok(open_with_overlay(target, kept, true)?.0.opened)
}

/// Opens the release, which is the overlay's own if that exists. A read-only one has to.
pub(crate) fn open_with_overlay(
    mut target: Target,
    path: Option<&Path>,
    read_only: bool,
) -> Result<(Session, Option<OverlayFile>), Refusal> {
    let Some(path) = path else { return Ok((Session::open(&target)?, None)) };
    let refuse = |why: &dyn std::fmt::Display| overlay_file::refusal(path, why);
    let overlay = match overlay_file::open(path, read_only).map_err(|why| refuse(&why))? {
        Some(overlay) => overlay,
        None if read_only => return Err(refuse(&"it does not exist")),
        None => return Ok((Session::open(&target)?, None)),
    };
    let binding = overlay.overlay.binding();
    let own = format!("the overlay {path:?} belongs to {}:{}", binding.name, binding.version);
    target.pin(&binding.name, binding.version, binding.root_hash);
    let session = Session::open(&target).map_err(|refusal| refusal.about(&own))?;
    if (session.opened.root_hash, session.opened.size) != (binding.root_hash, binding.image_size) {
        return Err(Refusal::failed(format!(
            "{own}, and {} is another release",
            session.release()
        )));
    }
    Ok((session, Some(overlay)))
}

impl<R: IoRequest> VerifiedDrive<R> {
    pub(crate) fn new(
        session: Session,
        overlay: Option<Overlay>,
        read_only: bool,
        timeout: Duration,
    ) -> Self {
        let geometry = session.geometry.clone();
        let opened = &session.opened;
        let disk = VerifiedDisk::new(
            geometry.clone(),
            opened.root_hash,
            session.files(),
            overlay,
            timeout,
        );
        let status = DriveStatus {
            name: opened.name.clone(),
            version: opened.version,
            root_hash: opened.root_hash,
            size: disk.size(),
            healing: HealStatus { total_blocks: geometry.blocks(), ..HealStatus::default() },
            reads: ReadStatus::default(),
        };
        Self {
            disk,
            local_reads: LocalReads::new(geometry, session.poller.doorbell()),
            overlay_io: Pool::new("overlay", OverlayIo::run, session.poller.doorbell()),
            handle: DriveHandle(Arc::new(Shared {
                status: Mutex::new(status),
                target: session.target.clone(),
                opened: opened.clone(),
            })),
            session,
            read_only,
            healer: None,
            warnings: Throttle::default(),
            recorder: None,
            batch_began: None,
        }
    }

    /// With the deadline and the healer that `spec` asks for.
    pub(crate) fn start(
        session: Session,
        overlay: Option<Overlay>,
        read_only: bool,
        spec: &ImageSpec,
    ) -> Result<(Self, DriveHandle), Refusal> {
        let deadline = spec.deadline.unwrap_or(ImageSpec::DEFAULT_DEADLINE);
        let mut drive = Self::new(session, overlay, read_only, deadline.0);
        drive.take_up_pool();
        // Two for each core, so that it has the next at hand when it is done with one.
        drive.disk.shared_reads = (2 * crate::os::threads::spare_cores()).min(4);
        spec.record_profile.as_deref().map_or(Ok(()), |path| drive.record_profile(path))?;
        drive.healer = HealerThread::start(spec, &drive.session, drive.handle())
            .map_err(|why| Refusal::failed(format!("cannot start the healer: {why}")))?;
        let handle = drive.handle();
        Ok((drive, handle))
    }

    /// From now on, writes down at `path` which blocks are read, for `rekindle publish --profile`.
    pub fn record_profile(&mut self, path: &Path) -> Result<(), Refusal> {
        let stream = self.session.target.request.stream.as_deref();
        let opened = &self.session.opened;
        let recorder = Recorder::create(
            path,
            stream.unwrap_or(opened.kind.main_stream()),
            &opened.root_hash,
            opened.size,
        )
        .map_err(|why| Refusal::failed(format!("cannot record a profile in {path:?}: {why}")))?;
        self.recorder = Some(recorder);
        Ok(())
    }

    pub(crate) fn handle(&self) -> DriveHandle {
        self.handle.clone()
    }

    fn take_up_pool(&mut self) {
        self.disk.pool = self.session.pool.as_mut().map(PoolClient::view).unwrap_or_default();
    }

    /// When the daemon dies, what is mapped stays in use until another has come.
    fn follow_pool(&mut self) {
        match self.session.pool.as_mut().map(|pool| pool.receive(&mut self.disk.pool)) {
            Some(Ok(restored)) => self.disk.note_damage(restored),
            Some(Err(_)) => self.session.close_pool(),
            None => {}
        }
    }

    /// Carries out what the state machine wants, and publishes how it is doing.
    fn carry_out(&mut self, now: Instant, done: &mut Completed<R>) {
        loop {
            if let Some(read) = self.disk.local_reads.pop() {
                let request_id = read.request_id;
                if !self.local_reads.start(read, self.disk.files().disk.clone()) {
                    self.disk.local_result(now, request_id, None, done);
                }
            } else if let Some(task) = self.disk.overlay_io.pop() {
                // No other place has the overlay's data, so it is worth the wait.
                if let Err(task) = self.overlay_io.start(task) {
                    self.disk.overlay_result(now, task.run(), done);
                }
            } else {
                break;
            }
        }
        self.session.send(&mut self.disk.outbox);
        let pool = self.session.pool.as_mut();
        let report_at = pool.and_then(|pool| pool.report(now, &mut self.disk.pool));
        if let Some(at) = self.disk.wake_at().into_iter().chain(report_at).min() {
            self.session.poller.wake_by(at);
        }
        let reads = self.disk.stats();
        let before = std::mem::replace(&mut self.handle.lock().reads, reads.clone());
        if let Some(healer) =
            self.healer.as_ref().filter(|_| reads.damaged_blocks > before.damaged_blocks)
        {
            healer.damage_seen();
        }
        let unstored =
            reads.unstored_because.filter(|_| reads.unstored_repairs > before.unstored_repairs);
        let waiting = reads.waiting_for.filter(|_| before.waiting_for.is_none());
        let waiting = waiting.map(|reason| format!("reads are waiting: {reason}"));
        for warning in unstored.into_iter().chain(waiting) {
            if self.warnings.admit(now) {
                tracing::warn!("{}: {warning}", self.session.release());
            }
        }
    }
}

impl<R: IoRequest + Send> Disk<R> for VerifiedDrive<R> {
    fn size(&self) -> u64 {
        self.disk.size()
    }

    fn read_only(&self) -> bool {
        self.read_only
    }

    fn submit(&mut self, request: R, done: &mut Completed<R>) {
        self.enqueue(request, done);
        self.commit(done);
    }

    fn enqueue(&mut self, request: R, done: &mut Completed<R>) {
        if self.read_only && matches!(request.op(), Op::Write { .. } | Op::Zero { .. }) {
            return done.push((request, Err(DiskError::ReadOnly)));
        }
        if let (Some(recorder), Op::Read { offset, len }) = (&mut self.recorder, request.op())
            && let Err(error) = recorder.note(offset, len)
        {
            tracing::warn!(
                "{}: the profile's recording has stopped: {error}",
                self.session.release()
            );
            self.recorder = None;
        }
        let now = *self.batch_began.get_or_insert_with(Instant::now);
        self.disk.enqueue(now, request, done);
    }

    fn commit(&mut self, done: &mut Completed<R>) {
        if self.batch_began.take().is_some() {
            let now = Instant::now();
            self.disk.commit(now, done);
            self.carry_out(now, done);
        }
    }

    fn wake_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.session.poller.as_fd())
    }

    fn poll(&mut self, done: &mut Completed<R>) {
        let events = self.session.poll();
        let now = Instant::now();
        for event in events {
            match event {
                Event::Response(request_id, response) => {
                    self.disk.handle_response(now, request_id, response, done)
                }
                Event::NewFiles => self.disk.replace_files(self.session.files()),
                Event::NewPool => self.take_up_pool(),
            }
        }
        self.follow_pool();
        while let Some((request_id, blocks)) = self.local_reads.finished() {
            self.disk.local_result(now, request_id, Some(&blocks), done);
            self.local_reads.recycle(blocks);
        }
        while let Some(result) = self.overlay_io.finished() {
            self.disk.overlay_result(now, result, done);
        }
        self.disk.tick(now, done);
        self.carry_out(now, done);
    }

    fn abandon(&mut self) {
        self.disk.abandon();
        self.carry_out(Instant::now(), &mut Vec::new());
    }

    fn overlay(&mut self) -> Option<&mut Overlay> {
        self.disk.overlay()
    }

    fn freeze(&mut self, layer: Option<SharedStorage>) -> io::Result<Option<Digest>> {
        let Some((overlay, layer)) = self.disk.overlay().zip(layer) else { return Ok(None) };
        overlay.freeze(layer, crate::os::random::array()?).map(Some).map_err(io::Error::other)
    }
}
