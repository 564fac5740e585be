//! Keeps the packs that an origin sends whole, so that each is downloaded once.
//!
//! A pack goes to a file that its [`SpoolStore`] may take back at any time. The download is a task
//! of its own: it outlives the read that started it, and reads are served as their bytes arrive.
//! All spools of a process share one budget. A download that fails is forgotten at once, and one that
//! does not match the pack's name soon after, so that an origin that was repaired is asked again.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rekindle_format::Digest;
use reqwest::Response;
use reqwest::header::CONTENT_TYPE;
use sha2::{Digest as _, Sha256};
use tokio::sync::{OwnedMutexGuard, watch};
use tokio::task::spawn_blocking;

use super::sink::{ResponseChunk, Sink};
use crate::{FetchError, net};

/// For the whole process. The largest pack fits.
const BUDGET: u64 = 5 << 30;
/// For one origin; each holds a descriptor.
const MAX_SPOOLS: usize = 128;
/// The most that is kept of a reply that does not state its length.
const UNSTATED_SIZE: u64 = 256 << 20;
const IDLE_TIME: Duration = Duration::from_secs(600);
/// For so long after a spool was lost there are no new ones, which would fare no better.
const PAUSE_AFTER_LOSS: Duration = Duration::from_secs(60);
const SUSPECT_TIME: Duration = Duration::from_secs(10);

static RESERVED: AtomicU64 = AtomicU64::new(0);

type SpoolMap = Mutex<HashMap<String, Arc<Spool>>>;

/// Where spools are kept.
pub trait SpoolStore: Send + Sync {
    /// An empty file, unless `size` is too much. The store takes it back by emptying it. May block.
    fn create(&self, size: Option<u64>) -> Option<File>;

    /// Before `bytes` are added to one of its files. May block.
    fn charge(&self, _bytes: u64) -> io::Result<()> {
        Ok(())
    }
}

/// Nameless files, which a crash cannot leave behind, in up to half of the free space.
struct TemporaryFolder;

impl SpoolStore for TemporaryFolder {
    fn create(&self, size: Option<u64>) -> Option<File> {
        let file = tempfile::tempfile_in(crate::os::scratch_folder()).ok()?;
        let system = rustix::fs::fstatvfs(&file).ok()?;
        let free = system.f_bavail.saturating_mul(system.f_frsize);
        (size.unwrap_or(UNSTATED_SIZE) <= free / 2).then_some(file)
    }
}

#[derive(Default)]
pub(super) struct Spools {
    pub store: OnceLock<Arc<dyn SpoolStore>>,
    kept: Arc<SpoolMap>,
    /// When a file last failed, or was taken back.
    lost_at: Arc<Mutex<Option<Instant>>>,
    turns: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

pub(super) struct Spool {
    file: Arc<File>,
    /// Its share of [`BUDGET`].
    reserved: AtomicU64,
    progress: watch::Receiver<Progress>,
    /// Its file has failed, or has been taken back.
    is_lost: AtomicBool,
    lost_at: Arc<Mutex<Option<Instant>>>,
    store: Arc<dyn SpoolStore>,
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
            let mut turns = self.turns.lock();
            turns.retain(|_, turn| turn.strong_count() > 0);
            let turn = turns.get(path).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(path.to_owned(), Arc::downgrade(&turn));
            turn
        };
        turn.lock_owned().await
    }

    pub fn find(&self, path: &str) -> Option<Arc<Spool>> {
        self.kept.lock().get(path).filter(|spool| spool.is_usable()).cloned()
    }

    /// Starts to keep `reply`, which is the whole of `path`. Gives it back if there is no room.
    pub async fn adopt(&self, path: &str, reply: Response) -> Result<Arc<Spool>, Box<Response>> {
        let stated = reply.content_length();
        let size = stated.unwrap_or(UNSTATED_SIZE);
        if size > BUDGET || self.lost_at.lock().is_some_and(|at| at.elapsed() < PAUSE_AFTER_LOSS) {
            return Err(reply.into());
        }
        let store = self.store.get_or_init(|| Arc::new(TemporaryFolder)).clone();
        let create = move || {
            let file = store.create(stated)?;
            // So that its length shows if the store has emptied it.
            rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::APPEND).ok()?;
            Some((Arc::new(file), store))
        };
        let Ok(Some((file, store))) = spawn_blocking(create).await else {
            return Err(reply.into());
        };
        let mut kept = self.kept.lock();
        kept.retain(|_, spool| spool.is_usable());
        if let Some(spool) = kept.get(path) {
            return Ok(spool.clone());
        }
        while kept.len() >= MAX_SPOOLS || !reserve(size) {
            let oldest = kept.iter().min_by_key(|(_, spool)| *spool.last_used.lock());
            let Some(oldest) = oldest.map(|(path, _)| path.clone()) else {
                return Err(reply.into());
            };
            kept.remove(&oldest);
        }
        let (report, progress) = watch::channel(Progress::default());
        let spool = Arc::new(Spool {
            file,
            reserved: size.into(),
            progress,
            is_lost: false.into(),
            lost_at: self.lost_at.clone(),
            store,
            last_used: Instant::now().into(),
        });
        kept.insert(path.to_owned(), spool.clone());
        let kept = Arc::downgrade(&self.kept);
        let own = Arc::downgrade(&spool);
        tokio::spawn(fill_and_expire(kept, own, path.to_owned(), reply, report));
        Ok(spool)
    }
}

fn reserve(size: u64) -> bool {
    let grown = |reserved: u64| Some(reserved + size).filter(|total| *total <= BUDGET);
    RESERVED.try_update(Relaxed, Relaxed, grown).is_ok()
}

impl Spool {
    pub async fn read(&self, range: Range<u64>, sink: Sink<'_>) -> Result<(), FetchError> {
        *self.last_used.lock() = Instant::now();
        let mut progress = self.progress.clone();
        let mut seen = progress.borrow().length;
        let is_enough = |now: &Progress| {
            sink(ResponseChunk::Skipped(now.length - std::mem::replace(&mut seen, now.length)));
            now.length >= range.end || now.end.is_some()
        };
        let enough = progress.wait_for(is_enough).await;
        let Progress { length, end } = enough.map_err(FetchError::away)?.clone();
        match end {
            Some(Err(why)) if length < range.end => return Err(why),
            _ if length <= range.start => return Err(FetchError::lacks("it is cut short")),
            _ => {}
        }
        let mut bytes = vec![0; (range.end.min(length) - range.start) as usize];
        let read = move |file: &File| file.read_exact_at(&mut bytes, range.start).map(|()| bytes);
        self.with_file(read).await.map(|bytes| sink(ResponseChunk::Bytes(&bytes)))
    }

    fn is_usable(&self) -> bool {
        !self.is_lost.load(Relaxed) && !matches!(self.progress.borrow().end, Some(Err(_)))
    }

    async fn with_file<T: Send + 'static>(
        &self,
        work: impl FnOnce(&File) -> io::Result<T> + Send + 'static,
    ) -> Result<T, FetchError> {
        let file = self.file.clone();
        let result = spawn_blocking(move || work(&file)).await.map_err(FetchError::away)?;
        if result.is_err() {
            self.is_lost.store(true, Relaxed);
            *self.lost_at.lock() = Some(Instant::now());
        }
        result.map_err(|why| FetchError::away(format!("cannot keep the whole pack: {why}")))
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        RESERVED.fetch_sub(*self.reserved.get_mut(), Relaxed);
        // The store may have given it a name.
        let _ = self.file.set_len(0);
    }
}

/// Fills a spool, and removes it when its time is up. Does not keep it alive.
async fn fill_and_expire(
    kept: Weak<SpoolMap>,
    spool: Weak<Spool>,
    path: String,
    reply: Response,
    report: watch::Sender<Progress>,
) {
    // A portal's page stands in for every file, and must be forgotten as soon as the portal is gone.
    let is_page =
        net::header(&reply, CONTENT_TYPE).is_some_and(|kind| kind.starts_with("text/html"));
    let outcome = download(&spool, reply, &report).await;
    report.send_modify(|progress| progress.end = Some(outcome.clone().map(drop)));
    match outcome {
        Ok(digest) if path.ends_with(&digest.to_string()) => {
            let idle = || Some(spool.upgrade()?.last_used.lock().elapsed());
            while let Some(left) = idle().and_then(|idle| IDLE_TIME.checked_sub(idle)) {
                tokio::time::sleep(left).await;
            }
        }
        Ok(_) if !is_page => tokio::time::sleep(SUSPECT_TIME).await,
        _ => {}
    }
    if let Some(kept) = kept.upgrade() {
        kept.lock().retain(|_, other| Arc::as_ptr(other) != spool.as_ptr());
    }
}

async fn download(
    spool: &Weak<Spool>,
    mut reply: Response,
    report: &watch::Sender<Progress>,
) -> Result<Digest, FetchError> {
    let mut length = 0;
    let mut hasher = Sha256::new();
    loop {
        let chunk = net::chunk(&mut reply).await?;
        let spool = spool.upgrade().ok_or_else(|| FetchError::away("nobody needs it"))?;
        let reserved = spool.reserved.load(Relaxed);
        let Some(chunk) = chunk else {
            spool.reserved.store(length, Relaxed);
            RESERVED.fetch_sub(reserved - length, Relaxed);
            return Ok(Digest(hasher.finalize().into()));
        };
        length += chunk.len() as u64;
        if length > reserved {
            return Err(FetchError::too_large(reserved));
        }
        if spool.last_used.lock().elapsed() > IDLE_TIME {
            return Err(FetchError::away("nobody needs it"));
        }
        hasher.update(&chunk);
        let store = spool.store.clone();
        let append = move |mut file: &File| {
            store.charge(chunk.len() as u64)?;
            file.write_all(&chunk)?;
            let is_intact = file.metadata()?.len() == length;
            is_intact.then_some(()).ok_or_else(|| io::Error::other("its room was needed"))
        };
        spool.with_file(append).await?;
        report.send_modify(|progress| progress.length = length);
    }
}
