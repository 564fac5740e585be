//! Keeps the state folder within its limit, and some of its file system free.
//!
//! Every write to it is charged to an allowance. When that runs out the folder is measured, which
//! also picks up what other processes did, and room is made: first from images that nobody uses,
//! least recently used first; then, for the limit alone, from those in use. That is safe since
//! every read is verified. The healer stops meanwhile, or it would push out what guests are using.

mod inventory;

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rekindle_disk::HostFile;
use rekindle_proto::{ByteSize, CacheStatus};

pub(crate) use self::inventory::Entry;
use self::inventory::Inventory;
use crate::lock;

const LARGEST_ALLOWANCE: u64 = 64 << 20;
/// How long a verdict of "full" stands before the folder is measured again.
const VERDICT_LASTS: Duration = Duration::from_millis(500);

#[derive(Default)]
struct Pressure {
    /// Why there is no room, and since when.
    full: Option<(Instant, String)>,
    /// When it was last seen that the images in use need more than the limit.
    squeezed: Option<Instant>,
    /// Where the next blocks are taken from a file in use.
    hand: u64,
}

pub(crate) struct Cache {
    root: PathBuf,
    limit: Option<u64>,
    keep_free: Option<u64>,
    allowance: AtomicU64,
    evicted: AtomicU64,
    pressure: Mutex<Pressure>,
}

impl Cache {
    pub(crate) fn new(root: PathBuf, limit: Option<u64>, keep_free: Option<u64>) -> Self {
        let (allowance, evicted, pressure) = Default::default();
        Self { root, limit, keep_free, allowance, evicted, pressure }
    }

    /// Call before a write that may take `bytes` more.
    pub(crate) fn charge(&self, bytes: u64) -> io::Result<()> {
        let spend = |left: u64| left.checked_sub(bytes);
        let try_spend =
            || self.allowance.fetch_update(Ordering::Relaxed, Ordering::Relaxed, spend).is_ok();
        if try_spend() {
            return Ok(());
        }
        let mut pressure = lock(&self.pressure);
        if try_spend() {
            return Ok(());
        }
        let why = match &pressure.full {
            Some((since, why)) if since.elapsed() < VERDICT_LASTS => why.clone(),
            _ => match self.make_room(bytes, &mut pressure) {
                Ok(room) => {
                    self.allowance.store(
                        room.min(LARGEST_ALLOWANCE).saturating_sub(bytes),
                        Ordering::Relaxed,
                    );
                    pressure.full = None;
                    return Ok(());
                }
                Err(why) => pressure.full.insert((Instant::now(), why)).1.clone(),
            },
        };
        Err(io::Error::new(ErrorKind::StorageFull, why))
    }

    /// Fails while the images in use need more than the limit.
    pub(crate) fn room_to_heal(&self) -> Result<(), String> {
        let mut pressure = lock(&self.pressure);
        let (Some(limit), Some(seen)) = (self.limit, pressure.squeezed) else { return Ok(()) };
        if seen.elapsed() >= VERDICT_LASTS {
            let is_tight = Inventory::take(&self.root).bytes_in_use() > limit / 4 * 3;
            pressure.squeezed = is_tight.then(Instant::now);
        }
        pressure.squeezed.map_or(Ok(()), |_| Err(too_small(limit)))
    }

    /// Brings the folder within a limit that may have been lowered.
    pub(crate) fn enforce(&self) {
        let _ = self.make_room(0, &mut lock(&self.pressure));
    }

    pub(crate) fn status(&self) -> CacheStatus {
        CacheStatus {
            used_bytes: Inventory::take(&self.root).total,
            limit_bytes: self.limit,
            room_bytes: self.free_room(),
            evicted_bytes: self.evicted.load(Ordering::Relaxed),
        }
    }

    /// Returns the bytes that may be written now, which are at least `needed`.
    fn make_room(&self, needed: u64, pressure: &mut Pressure) -> Result<u64, String> {
        if self.limit.is_none() && self.free_room() >= needed {
            return Ok(self.free_room());
        }
        let mut inventory = Inventory::take(&self.root);
        // The margin covers the file system's own records, and writes that are under way.
        let ceiling = self.limit.map_or(u64::MAX, |limit| limit - limit / 32);
        let room =
            |inventory: &Inventory| ceiling.saturating_sub(inventory.total).min(self.free_room());
        if room(&inventory) >= needed.max(1) {
            return Ok(room(&inventory));
        }
        // More than is needed now, so that the folder is not measured at every write.
        let goal = needed + self.limit.map_or(0, |limit| (limit / 16).min(LARGEST_ALLOWANCE));
        while room(&inventory) < goal.max(1)
            && let Some(freed) = inventory.evict_idle()
        {
            tracing::info!(bytes = freed, "evicted the least recently used image");
            self.evicted.fetch_add(freed, Ordering::Relaxed);
        }
        if inventory.total + needed > ceiling {
            let excess = inventory.total + goal - ceiling;
            self.evicted
                .fetch_add(inventory.thin_out(excess, &mut pressure.hand), Ordering::Relaxed);
            pressure.squeezed = Some(Instant::now());
        }
        match (room(&inventory), self.limit) {
            (room, _) if room >= needed => Ok(room),
            (_, Some(limit)) if self.free_room() >= needed => Err(too_small(limit)),
            _ => Err("No space left on device, but for what is kept free".to_owned()),
        }
    }

    /// A file system that cannot be asked is left to refuse writes itself.
    fn free_room(&self) -> u64 {
        let folder = std::fs::File::open(&self.root).map(HostFile::new);
        folder.and_then(|folder| folder.room_above(self.keep_free)).unwrap_or(u64::MAX)
    }
}

fn too_small(limit: u64) -> String {
    format!("the cache is full: the images in use need more than its limit of {}", ByteSize(limit))
}
