//! Keeps the cache within its limit, and makes room in it.
//!
//! Every write is charged to an allowance. When that runs out the store is measured, which also
//! picks up what other processes did.

use std::io::{self, ErrorKind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::{Area, Item, Priority, Rank, Store, Usage, no_space};
use crate::lock;

const LARGEST_ALLOWANCE: u64 = 64 << 20;
const SMALLEST_BATCH: u64 = 128 << 10;
const LARGEST_BATCH: u64 = 16 << 20;
/// How long a search for items to evict that found too few is not repeated.
pub(super) const VERDICT_LASTS: Duration = Duration::from_millis(500);

pub struct Cache {
    store: Box<dyn Store>,
    limit: Option<u64>,
    /// By [`Area`].
    allowances: [AtomicU64; 2],
    /// Room is made in batches of this size, so that the store is not measured at every write.
    /// Background work leaves one batch alone, so it never takes what a guest has freed.
    batch: AtomicU64,
    evicted: AtomicU64,
    /// By [`Priority`]: when there was last nothing more to displace.
    exhausted_at: Mutex<[Option<Instant>; 2]>,
    must_search_again: AtomicBool,
}

impl Cache {
    pub fn new(store: Box<dyn Store>, limit: Option<u64>) -> Self {
        Self {
            store,
            limit,
            allowances: Default::default(),
            batch: SMALLEST_BATCH.into(),
            evicted: 0.into(),
            exhausted_at: Mutex::default(),
            must_search_again: false.into(),
        }
    }

    pub fn usage(&self) -> Usage {
        Usage { used: self.store.used(), room: self.store.room() }
    }

    pub fn limit(&self, usage: Usage) -> u64 {
        self.limit.unwrap_or(usage.share())
    }

    pub fn evicted_bytes(&self) -> u64 {
        self.evicted.load(Relaxed)
    }

    /// Evicts what is idle while the cache is over its limit, which may have fallen.
    pub fn enforce(&self) {
        // Measuring many files takes long, and writes that need a turn must not wait for it in vain.
        if self.headroom(self.usage(), Area::Cache) >= 2 * LARGEST_ALLOWANCE {
            return;
        }
        let _turn = self.turn();
        let usage = self.displace(self.usage(), Priority::Background, Area::Cache, 1);
        self.allow(usage);
    }

    /// Returns the bytes that this freed.
    pub fn collect_garbage(&self) -> u64 {
        let _turn = self.turn();
        let items = self.store.items(self.limit(self.usage()));
        items.iter().filter(|item| item.rank() == Rank::Garbage).map(|item| item.evict()).sum()
    }

    /// Makes `bytes` of room on the file system for a guest's writes, as far as that goes. Returns
    /// the bytes that it freed.
    pub fn make_room_beside(&self, bytes: u64) -> u64 {
        if self.store.room() >= bytes {
            return 0;
        }
        let _turn = self.turn();
        let before = self.usage();
        let after = self.displace(before, Priority::Guest, Area::Beside, bytes);
        // The guest is about to take it.
        self.allowances.iter().for_each(|allowance| allowance.store(0, Relaxed));
        before.used - after.used
    }

    /// Call before a write that may take `bytes` more.
    pub fn charge(
        &self,
        now: Instant,
        priority: Priority,
        area: Area,
        bytes: u64,
    ) -> io::Result<()> {
        if self.spend(priority, area, bytes) {
            return Ok(());
        }
        let mut exhausted_at = self.turn();
        if self.spend(priority, area, bytes) {
            return Ok(());
        }
        if self.must_search_again.swap(false, Relaxed) {
            *exhausted_at = Default::default();
        }
        let estimate = self.store.estimate().map(|used| Usage { used, room: self.store.room() });
        let is_ample = |usage: &Usage| self.headroom(*usage, area) >= bytes + 2 * LARGEST_ALLOWANCE;
        let mut usage = estimate.filter(is_ample).unwrap_or_else(|| self.usage());
        let batch = (self.limit(usage) / 32).clamp(SMALLEST_BATCH, LARGEST_BATCH);
        self.batch.store(batch, Relaxed);
        let needed = bytes + self.reserve(priority);
        let exhausted_at = &mut exhausted_at[priority as usize];
        let is_hopeless = exhausted_at.is_some_and(|at| now < at + VERDICT_LASTS);
        if self.headroom(usage, area) < needed && !is_hopeless {
            usage = self.displace(usage, priority, area, needed + batch);
            *exhausted_at = (self.headroom(usage, area) < needed).then_some(now);
        }
        self.allow(usage);
        match self.limit {
            // A charge may be larger than any allowance.
            _ if self.headroom(usage, area) >= needed => {
                let spend = |left: u64| Some(left.saturating_sub(bytes));
                let _ = self.allowances[area as usize].fetch_update(Relaxed, Relaxed, spend);
                Ok(())
            }
            Some(limit) if usage.room >= needed && limit <= usage.most() => Err(too_small(limit)),
            _ => Err(no_space()),
        }
    }

    pub(super) fn search_again(&self) {
        self.must_search_again.store(true, Relaxed);
    }

    /// Pays for `bytes` if they have been allowed already.
    pub(super) fn spend(&self, priority: Priority, area: Area, bytes: u64) -> bool {
        let needed = bytes + self.reserve(priority);
        let spend = |left: u64| (left >= needed).then(|| left - bytes);
        self.allowances[area as usize].fetch_update(Relaxed, Relaxed, spend).is_ok()
    }

    /// Pays for `bytes` of a guest's with other blocks of its own image. Half of what is freed is
    /// allowed again, so a cache that is over its limit shrinks toward it.
    pub(super) fn recycle(&self, own: &[Box<dyn Item>], bytes: u64) -> bool {
        let _turn = self.turn();
        let wanted = self.batch.load(Relaxed).max(2 * bytes);
        let mut freed = 0;
        for item in own.iter().filter(|item| item.rank() != Rank::Retained) {
            freed += if freed < wanted { item.trim(wanted - freed) } else { 0 };
        }
        self.evicted.fetch_add(freed, Relaxed);
        self.allowances[Area::Cache as usize].fetch_add(freed / 2, Relaxed);
        self.spend(Priority::Guest, Area::Cache, bytes)
    }

    /// Frees what ranks below `priority` until `area` has `goal` bytes of headroom.
    fn displace(&self, mut usage: Usage, priority: Priority, area: Area, goal: u64) -> Usage {
        if self.headroom(usage, area) >= goal {
            return usage;
        }
        let highest = if priority == Priority::Guest { Rank::Background } else { Rank::Idle };
        let ranked = self.store.items(self.limit(usage)).into_iter().map(|it| (it.rank(), it));
        let mut items = Vec::from_iter(ranked.filter(|(rank, _)| *rank <= highest));
        items.sort_by_cached_key(|(rank, item)| (*rank, item.last_used()));
        for (rank, item) in items {
            let lack = goal.saturating_sub(self.headroom(usage, area));
            let excess = if area == Area::Cache {
                usage.used.saturating_sub(self.ceiling(usage))
            } else {
                0
            };
            let freed = match rank {
                // Garbage may be too small to matter, but would pile up.
                Rank::Garbage => item.evict(),
                _ if lack == 0 => break,
                Rank::Idle => item.evict(),
                _ => item.trim(lack.saturating_add(excess)),
            };
            let freed = freed.min(usage.used);
            usage = Usage { used: usage.used - freed, room: usage.room.saturating_add(freed) };
            self.evicted.fetch_add(freed, Relaxed);
        }
        usage
    }

    fn allow(&self, usage: Usage) {
        for area in [Area::Cache, Area::Beside] {
            let allowance = self.headroom(usage, area).min(LARGEST_ALLOWANCE);
            self.allowances[area as usize].store(allowance, Relaxed);
        }
    }

    fn headroom(&self, usage: Usage, area: Area) -> u64 {
        match area {
            Area::Cache => self.ceiling(usage).saturating_sub(usage.used).min(usage.room),
            Area::Beside => usage.room,
        }
    }

    /// The margin covers the file system's own records, and writes that are under way. However
    /// high the limit is, running guests' images leave some room for their writes.
    fn ceiling(&self, usage: Usage) -> u64 {
        let limit = self.limit(usage);
        (limit - limit / 32).min(usage.most())
    }

    fn reserve(&self, priority: Priority) -> u64 {
        if priority == Priority::Background { self.batch.load(Relaxed) } else { 0 }
    }

    fn turn(&self) -> MutexGuard<'_, [Option<Instant>; 2]> {
        lock(&self.exhausted_at)
    }
}

fn too_small(limit: u64) -> io::Error {
    let limit = limit >> 20;
    let why =
        format!("the cache is full: the images in use need more than its limit of {limit} MiB");
    io::Error::new(ErrorKind::StorageFull, why)
}
