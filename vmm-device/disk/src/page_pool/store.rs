//! All of a daemon's pooled images, and their memory under the [space policy](crate::space).
//!
//! Blocks displace only what is idle, so a working set that is larger than the pool causes no churn.
//! A clone's pages also displace drives' blocks, since each clone would otherwise copy them. No trust
//! domain takes more than its share of what the others leave.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::image::{Holding, ImageKey, PooledImage};
use super::link::Link;
use crate::lock;
use crate::os::Memory;
use crate::protocol::PoolStatus;
use crate::space::{Area, Cache, Item, Priority, Store, Usage};

/// One domain's share of it is more than 256 MiB.
const SMALLEST_DEFAULT_LIMIT: u64 = 384 << 20;
/// Each takes one of the daemon's descriptors. Idle images go when half of these are taken.
const MAX_SEGMENTS: usize = 4096;
const MAX_IDLE_IMAGES: usize = 256;

struct Images {
    all: Mutex<HashMap<ImageKey, Arc<PooledImage>>>,
    measure: Box<dyn Fn() -> Memory + Send + Sync>,
}

impl Images {
    fn list(&self) -> Vec<Arc<PooledImage>> {
        lock(&self.all).values().cloned().collect()
    }
}

/// The pool leaves this much of the memory available.
fn kept_free(memory: Memory) -> u64 {
    memory.total / 10
}

impl Store for Arc<Images> {
    fn used(&self) -> u64 {
        self.list().iter().map(|image| image.holding().bytes).sum()
    }

    fn room(&self) -> u64 {
        let memory = (self.measure)();
        memory.available.saturating_sub(kept_free(memory))
    }

    fn items(&self, _limit: u64) -> Vec<Box<dyn Item>> {
        self.list().iter().flat_map(PooledImage::items).collect()
    }
}

pub struct PagePool {
    images: Arc<Images>,
    cache: Cache,
    limit: u64,
}

impl PagePool {
    /// The default `limit` is an eighth of the memory.
    pub fn new(limit: Option<u64>, measure: impl Fn() -> Memory + Send + Sync + 'static) -> Self {
        let limit = limit.unwrap_or_else(|| (measure().total / 8).max(SMALLEST_DEFAULT_LIMIT));
        let images = Arc::new(Images { all: Mutex::default(), measure: Box::new(measure) });
        Self { cache: Cache::new(Box::new(images.clone()), Some(limit)), images, limit }
    }

    pub fn is_enabled(&self) -> bool {
        self.limit > 0
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.images.all).is_empty()
    }

    pub fn status(&self) -> PoolStatus {
        PoolStatus {
            used_bytes: self.images.used(),
            limit_bytes: self.limit,
            evicted_bytes: self.cache.evicted_bytes(),
        }
    }

    /// Gives memory back if the host is short of it. Call a few times a second.
    pub fn tend(&self) {
        self.drop_idle(MAX_IDLE_IMAGES);
        self.images.list().iter().for_each(|image| image.measure());
        match self.images.used() {
            0 => return,
            used if used > self.limit => self.cache.enforce(),
            _ => {}
        }
        let memory = (self.images.measure)();
        if let lack @ 1.. = kept_free(memory).saturating_sub(memory.available) {
            self.cache.make_room_beside(lack);
        }
    }

    /// Keeps at most so many of the images that have no drive, and those that were used last.
    pub fn drop_idle(&self, most: usize) {
        let mut all = lock(&self.images.all);
        let holdings = Vec::from_iter(all.values().map(|image| (image.clone(), image.holding())));
        let mut segments: usize = holdings.iter().map(|(_, holding)| holding.segments).sum();
        let mut idle = Vec::from_iter(holdings.iter().filter(|(_, it)| it.left_at.is_some()));
        idle.sort_by_key(|(_, holding)| std::cmp::Reverse(holding.left_at));
        while (idle.len() > most || segments > MAX_SEGMENTS / 2)
            && let Some((image, holding)) = idle.pop()
        {
            all.remove(&image.key);
            segments -= holding.segments;
        }
        // Before `holdings`, which frees their pages.
        drop(all);
    }

    pub(super) fn join(&self, key: &ImageKey, link: Arc<Link>) -> io::Result<Arc<PooledImage>> {
        let mut all = lock(&self.images.all);
        let image = all.get(key).cloned().unwrap_or_else(|| PooledImage::new(key.clone()).into());
        image.join(link)?;
        all.insert(key.clone(), image.clone());
        Ok(image)
    }

    /// Makes room for `bytes` more of the image. False if there is none.
    pub(super) fn charge(&self, now: Instant, key: &ImageKey, bytes: u64) -> bool {
        let mut segments = 0;
        let mut domain = Usage { used: 0, room: self.limit };
        for image in self.images.list() {
            let Holding { segments: count, busy_bytes, .. } = image.holding();
            segments += count;
            if !key.is_memory || image.key.is_memory {
                domain.room = domain.room.saturating_sub(busy_bytes);
                domain.used += if image.key.domain == key.domain { busy_bytes } else { 0 };
            }
        }
        let priority = if key.is_memory { Priority::Guest } else { Priority::Background };
        segments < MAX_SEGMENTS
            && domain.used + bytes <= domain.share()
            && self.cache.charge(now, priority, Area::Cache, bytes).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;
    use std::sync::atomic::{AtomicU64, Ordering};
    use std::time::Duration;

    use rekindle_format::{BLOCK_SIZE, Digest, FANOUT, SPAN_BYTES};

    use super::*;

    const MIB: u64 = 1 << 20;

    struct Drive {
        image: Arc<PooledImage>,
        link: Arc<Link>,
        _other_end: OwnedFd,
    }

    /// Adds up to `mib` of a new image.
    fn fill(pool: &PagePool, domain: &str, is_memory: bool, mib: u64) -> Drive {
        static IMAGES: AtomicU64 = AtomicU64::new(0);
        let number = IMAGES.fetch_add(1, Ordering::Relaxed);
        let key = ImageKey {
            domain: domain.to_owned(),
            root_hash: Digest::ZERO_BLOCK,
            size: 1 << 30,
            is_memory,
            disk: (0, number),
        };
        let (link, _other_end) = Link::pair().unwrap();
        let link = Arc::new(link);
        let image = pool.join(&key, link.clone()).unwrap();
        // Later than any verdict on an earlier image.
        let now = Instant::now() + Duration::from_secs(number);
        let blocks = vec![[1; BLOCK_SIZE]; FANOUT as usize];
        for span in (0..mib * MIB / SPAN_BYTES).take_while(|_| pool.charge(now, &key, SPAN_BYTES)) {
            image.insert(span, 0, &blocks).unwrap();
        }
        Drive { image, link, _other_end }
    }

    fn mib(drive: &Drive) -> u64 {
        drive.image.holding().bytes / MIB
    }

    fn roomy(limit: Option<u64>) -> PagePool {
        PagePool::new(limit, || Memory { total: 1 << 30, available: 1 << 30 })
    }

    #[test]
    fn by_default_one_domain_gets_256_mib_even_on_a_small_host() {
        assert!((256..384).contains(&mib(&fill(&roomy(None), "a", false, 1000))));
    }

    #[test]
    fn a_greedy_domain_leaves_room_and_only_what_is_idle_gives_way() {
        let pool = roomy(Some(64 * MIB));
        let greedy = fill(&pool, "a", false, 100);
        let other = fill(&pool, "b", false, 100);
        assert_eq!([mib(&greedy), mib(&other), mib(&fill(&pool, "a", false, 9))], [48, 12, 0]);
        greedy.image.leave(&greedy.link);
        let next = fill(&pool, "c", false, 30);
        assert_eq!([mib(&greedy), mib(&other), mib(&next)], [16, 12, 30]);
    }

    #[test]
    fn clones_displace_drives_and_nothing_displaces_them() {
        let pool = roomy(Some(64 * MIB));
        let drive = fill(&pool, "a", false, 100);
        let clone = fill(&pool, "a", true, 40);
        assert_eq!([mib(&drive), mib(&clone)], [16, 40]);
        fill(&pool, "b", true, 100);
        assert_eq!(mib(&clone), 40);
        assert!(pool.status().used_bytes <= 64 * MIB);
    }

    #[test]
    fn under_pressure_the_idle_go_first_and_then_the_drives() {
        static AVAILABLE: AtomicU64 = AtomicU64::new(1000 * MIB);
        let measure = || Memory { total: 1000 * MIB, available: AVAILABLE.load(Ordering::Relaxed) };
        let pool = PagePool::new(None, measure);
        let [drive, clone, idle] = [false, true, false].map(|it| fill(&pool, "a", it, 32));
        idle.image.leave(&idle.link);
        for (available, left) in [(101, [32, 32, 32]), (60, [16, 32, 0]), (0, [0, 32, 0])] {
            AVAILABLE.store(available * MIB, Ordering::Relaxed);
            pool.tend();
            assert_eq!([&drive, &clone, &idle].map(mib), left);
        }
        assert_eq!(mib(&fill(&pool, "a", false, 1)), 0);
    }
}
