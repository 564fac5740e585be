//! One disk's dealings with the cache. Its files are metered, and its repairer says for whom it is
//! working.

use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use rekindle_format::BLOCK_BYTES;

use super::cache::VERDICT_LASTS;
use super::{Area, Cache, Item, Priority};
use crate::{SharedStorage, Storage, lock};

pub struct Account {
    cache: Arc<Cache>,
    /// What a guest of this disk may take blocks from, in that order.
    own: Vec<Box<dyn Item>>,
    work: Mutex<Work>,
}

struct Work {
    now: Instant,
    priority: Priority,
    /// By priority and area: when there was last no room, and why.
    full: [[Option<(Instant, String)>; 2]; 2],
}

impl Account {
    pub fn new(now: Instant, cache: Arc<Cache>, own: Vec<Box<dyn Item>>) -> Arc<Self> {
        let work = Work { now, priority: Priority::Background, full: Default::default() };
        cache.search_again();
        Arc::new(Self { cache, own, work: Mutex::new(work) })
    }

    /// `file`, with each write charged to this account.
    pub fn meter(self: &Arc<Self>, file: SharedStorage, area: Area) -> SharedStorage {
        Arc::new(Metered { file, area, account: self.clone() })
    }

    /// A new client must not be refused by a search for room that was made before it came: the
    /// guests that filled the cache may have left since.
    pub fn search_again(&self) {
        self.work().full = Default::default();
        self.cache.search_again();
    }

    /// Holds for the writes from now on.
    pub fn work_for(&self, now: Instant, priority: Priority) {
        let mut work = self.work();
        work.now = now;
        work.priority = priority;
    }

    fn charge(&self, area: Area, bytes: u64, is_overwrite: impl Fn() -> bool) -> io::Result<()> {
        let Work { now, priority, full } = &mut *self.work();
        if self.cache.spend(*priority, area, bytes) {
            return Ok(());
        }
        let may_recycle = *priority == Priority::Guest && area == Area::Cache;
        let verdict = &mut full[*priority as usize][area as usize];
        let why = match verdict {
            Some((at, why)) if *now < *at + VERDICT_LASTS => why.clone(),
            _ => match self.cache.charge(*now, *priority, area, bytes) {
                Ok(()) => return Ok(()),
                Err(error) => verdict.insert((*now, error.to_string())).1.clone(),
            },
        };
        if is_overwrite() {
            return Ok(());
        }
        if may_recycle && self.cache.recycle(&self.own, bytes) {
            // More was freed than has been allowed, which the next measuring finds.
            *verdict = None;
            return Ok(());
        }
        Err(io::Error::new(ErrorKind::StorageFull, why))
    }

    fn work(&self) -> MutexGuard<'_, Work> {
        lock(&self.work)
    }
}

struct Metered {
    file: SharedStorage,
    area: Area,
    account: Arc<Account>,
}

impl Storage for Metered {
    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.file.read(buffer, offset)
    }

    fn read_ready(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.file.read_ready(buffer, offset)
    }

    fn check_room(&self, offset: u64, len: u64) -> io::Result<()> {
        let blocks = (offset + len).div_ceil(BLOCK_BYTES) - offset / BLOCK_BYTES;
        let is_overwrite = || self.file.is_allocated(offset, len);
        self.account.charge(self.area, blocks * BLOCK_BYTES, is_overwrite)
    }

    fn write(&self, data: &[u8], offset: u64) -> io::Result<()> {
        self.check_room(offset, data.len() as u64)?;
        self.file.write(data, offset)
    }

    fn zero(&self, offset: u64, len: u64) -> io::Result<()> {
        self.file.zero(offset, len)
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync()
    }

    fn next_data(&self, offset: u64) -> u64 {
        self.file.next_data(offset)
    }

    fn size(&self) -> io::Result<u64> {
        self.file.size()
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.file.resize(size)
    }
}
