//! Keeps the packs that an origin sends whole, so that each is downloaded once.
//!
//! A pack goes to a file without a name, which a crash cannot leave behind. The download is a task
//! of its own: it outlives the read that started it, and reads are served as their bytes arrive.
//! All spools of a process share one budget. A download that fails is forgotten at once, and one that
//! does not match the pack's name soon after, so that an origin that was mended is asked again.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rekindle_format::Digest;
use reqwest::Response;
use sha2::{Digest as _, Sha256};
use tokio::sync::{OwnedMutexGuard, watch};
use tokio::task::spawn_blocking;

use super::FetchError;
use crate::{lock, net};

/// For the whole process. The largest pack fits.
const BUDGET: u64 = 5 << 30;
/// For one origin; each holds a descriptor.
const MAX_SPOOLS: usize = 128;
/// The most that is kept of a reply that does not state its length.
const UNSTATED_SIZE: u64 = 256 << 20;
const IDLE_TIME: Duration = Duration::from_secs(600);
const SUSPECT_TIME: Duration = Duration::from_secs(10);

static RESERVED: AtomicU64 = AtomicU64::new(0);

type Kept = Mutex<HashMap<String, Arc<Spool>>>;

#[derive(Default)]
pub(super) struct Spools {
    kept: Arc<Kept>,
    turns: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

pub(super) struct Spool {
    file: Arc<File>,
    /// Its share of [`BUDGET`].
    reserved: AtomicU64,
    progress: watch::Receiver<Progress>,
    last_used: Mutex<Instant>,
}

#[derive(Clone, Default)]
struct Progress {
    length: u64,
    end: Option<Result<(), FetchError>>,
}

impl Spools {
    /// Waits until nobody else has the turn for `path`.
    pub async fn turn(&self, path: &str) -> OwnedMutexGuard<()> {
        let turn = {
            let mut turns = lock(&self.turns);
            turns.retain(|_, turn| turn.strong_count() > 0);
            let turn = turns.get(path).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(path.to_owned(), Arc::downgrade(&turn));
            turn
        };
        turn.lock_owned().await
    }

    pub fn find(&self, path: &str) -> Option<Arc<Spool>> {
        lock(&self.kept).get(path).filter(|spool| spool.is_usable()).cloned()
    }

    /// Starts to keep `reply`, which is the whole of `path`. Gives it back if there is no room.
    pub fn adopt(&self, path: &str, reply: Response) -> Result<Arc<Spool>, Box<Response>> {
        let mut kept = lock(&self.kept);
        kept.retain(|_, spool| spool.is_usable());
        if let Some(spool) = kept.get(path) {
            return Ok(spool.clone());
        }
        let size = reply.content_length().unwrap_or(UNSTATED_SIZE);
        let file = tempfile::tempfile_in(crate::scratch_folder()).ok().filter(|_| size <= BUDGET);
        let Some(file) = file.map(Arc::new) else { return Err(reply.into()) };
        while kept.len() >= MAX_SPOOLS || !reserve(&file, size) {
            let oldest = kept.iter().min_by_key(|(_, spool)| *lock(&spool.last_used));
            let Some(oldest) = oldest.map(|(path, _)| path.clone()) else {
                return Err(reply.into());
            };
            kept.remove(&oldest);
        }
        let (report, progress) = watch::channel(Progress::default());
        let (reserved, last_used) = (size.into(), Instant::now().into());
        let spool = Arc::new(Spool { file, reserved, progress, last_used });
        kept.insert(path.to_owned(), spool.clone());
        let (kept, own) = (Arc::downgrade(&self.kept), Arc::downgrade(&spool));
        tokio::spawn(tend(kept, own, path.to_owned(), reply, report));
        Ok(spool)
    }
}

/// Takes no more than half of the file system's free space.
fn reserve(file: &File, size: u64) -> bool {
    let free = rustix::fs::fstatvfs(file).map_or(0, |fs| fs.f_bavail.saturating_mul(fs.f_frsize));
    let grown = |reserved: u64| Some(reserved + size).filter(|total| *total <= BUDGET);
    size <= free / 2 && RESERVED.try_update(Relaxed, Relaxed, grown).is_ok()
}

impl Spool {
    pub async fn read(&self, range: Range<u64>) -> Result<Vec<u8>, FetchError> {
        *lock(&self.last_used) = Instant::now();
        let mut progress = self.progress.clone();
        let enough = progress.wait_for(|now| now.length >= range.end || now.end.is_some()).await;
        let Progress { length, end } = enough.map_err(FetchError::away)?.clone();
        match end {
            Some(Err(why)) if length < range.end => return Err(why),
            _ if length <= range.start => return Err(FetchError::lacks("it is cut short")),
            _ => {}
        }
        let mut bytes = vec![0; (range.end.min(length) - range.start) as usize];
        self.with_file(move |file| file.read_exact_at(&mut bytes, range.start).map(|()| bytes))
            .await
    }

    fn is_usable(&self) -> bool {
        !matches!(self.progress.borrow().end, Some(Err(_)))
    }

    async fn with_file<T: Send + 'static>(
        &self,
        work: impl FnOnce(&File) -> io::Result<T> + Send + 'static,
    ) -> Result<T, FetchError> {
        let file = self.file.clone();
        let result = spawn_blocking(move || work(&file)).await.map_err(FetchError::away)?;
        result.map_err(|why| FetchError::away(format!("cannot keep it in TMPDIR: {why}")))
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        RESERVED.fetch_sub(*self.reserved.get_mut(), Relaxed);
    }
}

/// Fills a spool, and removes it when its time is up. Does not keep it alive.
async fn tend(
    kept: Weak<Kept>,
    spool: Weak<Spool>,
    path: String,
    reply: Response,
    report: watch::Sender<Progress>,
) {
    let outcome = download(&spool, reply, &report).await;
    report.send_modify(|progress| progress.end = Some(outcome.clone().map(drop)));
    match outcome {
        Ok(digest) if path.ends_with(&digest.to_string()) => {
            let idle = || Some(lock(&spool.upgrade()?.last_used).elapsed());
            while let Some(left) = idle().and_then(|idle| IDLE_TIME.checked_sub(idle)) {
                tokio::time::sleep(left).await;
            }
        }
        Ok(_) => tokio::time::sleep(SUSPECT_TIME).await,
        Err(_) => {}
    }
    if let Some(kept) = kept.upgrade() {
        lock(&kept).retain(|_, other| Arc::as_ptr(other) != spool.as_ptr());
    }
}

async fn download(
    spool: &Weak<Spool>,
    mut reply: Response,
    report: &watch::Sender<Progress>,
) -> Result<Digest, FetchError> {
    let (start, mut length, mut hasher) = (Instant::now(), 0, Sha256::new());
    loop {
        let chunk = net::chunk(&mut reply).await?;
        let spool = spool.upgrade().ok_or_else(|| FetchError::away("nobody needs it"))?;
        let reserved = spool.reserved.load(Relaxed);
        let Some(chunk) = chunk else {
            spool.reserved.store(length, Relaxed);
            RESERVED.fetch_sub(reserved - length, Relaxed);
            return Ok(Digest(hasher.finalize().into()));
        };
        let offset = length;
        length += chunk.len() as u64;
        if length > reserved {
            return Err(FetchError::too_large(reserved));
        }
        if start.elapsed() > net::time_limit(length) {
            return Err(FetchError::away("the whole pack comes too slowly"));
        }
        hasher.update(&chunk);
        spool.with_file(move |file| file.write_all_at(&chunk, offset)).await?;
        report.send_modify(|progress| progress.length = length);
    }
}
