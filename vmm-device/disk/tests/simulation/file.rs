//! A file on a disk that keeps only what was synced. After a power loss each sector holds any one
//! of the values that it has had since the last sync.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use rekindle_disk::Storage;
use rekindle_format::{BLOCK_BYTES, BLOCK_SIZE, Block};

type Page = Option<Arc<Block>>;

/// What all the files of one machine share.
pub struct Machine {
    pub rng: Rng,
    /// The processes die after so many more writes and syncs.
    pub fuse: Option<u32>,
}

impl Machine {
    pub fn is_dead(&self) -> bool {
        self.fuse == Some(0)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Faults {
    /// In a hundred: calls that fail, and reads that would have to wait.
    pub errors: u8,
    pub cold: u8,
}

#[derive(Default)]
struct Content {
    pages: BTreeMap<u64, Arc<Block>>,
    size: u64,
    unsynced: BTreeMap<u64, Vec<Page>>,
    synced_size: u64,
    faults: Faults,
}

impl Content {
    fn change(&mut self, offset: u64, len: u64, data: Option<&[u8]>) {
        let pages = offset / BLOCK_BYTES..(offset + len).div_ceil(BLOCK_BYTES);
        let touched: Vec<u64> = match data {
            Some(_) => pages.collect(),
            None => self.pages.range(pages).map(|(&page, _)| page).collect(),
        };
        for page in touched {
            let old = self.pages.remove(&page);
            let mut new = old.as_deref().copied().unwrap_or([0; BLOCK_SIZE]);
            let start = offset.max(page * BLOCK_BYTES);
            let count = ((offset + len).min((page + 1) * BLOCK_BYTES) - start) as usize;
            let part = &mut new[(start % BLOCK_BYTES) as usize..][..count];
            match data {
                Some(data) => part.copy_from_slice(&data[(start - offset) as usize..][..count]),
                None => part.fill(0),
            }
            if data.is_some() || count < BLOCK_SIZE {
                self.pages.insert(page, Arc::new(new));
            }
            self.unsynced.entry(page).or_default().push(old);
        }
    }

    fn resize(&mut self, size: u64) {
        if size < self.size {
            self.change(size, self.size.next_multiple_of(BLOCK_BYTES) - size, None);
        }
        self.size = size;
    }

    fn forget_unsynced(&mut self, rng: &mut Rng) {
        for (page, mut versions) in std::mem::take(&mut self.unsynced) {
            versions.push(self.pages.remove(&page));
            let (mut torn, mut pick) = ([0; BLOCK_SIZE], rng.usize(..versions.len()));
            let tears = rng.bool();
            for (at, sector) in torn.chunks_mut(512).enumerate() {
                pick = if tears { rng.usize(..versions.len()) } else { pick };
                if let Some(version) = &versions[pick] {
                    sector.copy_from_slice(&version[at * 512..][..512]);
                }
            }
            self.pages.insert(page, Arc::new(torn));
        }
        let size = if rng.bool() { self.synced_size } else { self.size };
        self.size = u64::MAX / 2;
        self.resize(size);
        self.unsynced.clear();
        self.synced_size = size;
    }
}

pub struct File {
    machine: Arc<Mutex<Machine>>,
    content: Mutex<Content>,
}

impl File {
    pub fn new(machine: &Arc<Mutex<Machine>>) -> Arc<Self> {
        Arc::new(Self { machine: machine.clone(), content: Mutex::default() })
    }

    pub fn set_faults(&self, faults: Faults) {
        self.content.lock().unwrap().faults = faults;
    }

    pub fn lose_power(&self) {
        self.content.lock().unwrap().forget_unsynced(&mut self.machine.lock().unwrap().rng);
    }

    /// Overwrites a page that is in use, cuts the file, or puts garbage where `elsewhere` says.
    pub fn damage(&self, rng: &mut Rng, elsewhere: u64) {
        let mut content = self.content.lock().unwrap();
        let page = rng.choice(content.pages.keys()).copied().filter(|_| rng.u8(..4) > 0);
        let offset = page.unwrap_or(elsewhere) * BLOCK_BYTES + rng.u64(..BLOCK_BYTES);
        if rng.u8(..10) == 0 {
            let size = offset.min(content.size);
            return content.resize(size);
        }
        let mut garbage = vec![0; rng.usize(1..3 * BLOCK_SIZE)];
        rng.fill(&mut garbage);
        content.change(offset, garbage.len() as u64, Some(&garbage));
        content.size = content.size.max(offset + garbage.len() as u64);
    }

    pub fn allocated(&self) -> u64 {
        self.content.lock().unwrap().pages.len() as u64 * BLOCK_BYTES
    }

    /// The pages that are not holes.
    pub fn pages(&self) -> BTreeMap<u64, Arc<Block>> {
        self.content.lock().unwrap().pages.clone()
    }

    fn happens(&self, chance: impl Fn(Faults) -> u8) -> bool {
        let chance = chance(self.content.lock().unwrap().faults);
        chance > 0 && self.machine.lock().unwrap().rng.u8(..100) < chance
    }

    /// Counts toward the crash. Nothing that a dead process does has any effect.
    fn act(&self) -> io::Result<()> {
        let mut machine = self.machine.lock().unwrap();
        machine.fuse = machine.fuse.map(|left| left.saturating_sub(1));
        if machine.is_dead() { Err(io::Error::other("the process is dead")) } else { Ok(()) }
    }
}

impl Storage for File {
    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        if self.happens(|faults| faults.errors) {
            buffer.fill(0xee);
            return Err(io::Error::other("bad sector"));
        }
        let content = self.content.lock().unwrap();
        let len = content.size.saturating_sub(offset).min(buffer.len() as u64);
        buffer[..len as usize].fill(0);
        for (page, data) in
            content.pages.range(offset / BLOCK_BYTES..(offset + len).div_ceil(BLOCK_BYTES))
        {
            let start = offset.max(page * BLOCK_BYTES);
            let count = ((offset + len).min((page + 1) * BLOCK_BYTES) - start) as usize;
            buffer[(start - offset) as usize..][..count]
                .copy_from_slice(&data[(start % BLOCK_BYTES) as usize..][..count]);
        }
        Ok(len as usize)
    }

    fn read_ready(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        if self.happens(|faults| faults.cold) {
            return Err(ErrorKind::WouldBlock.into());
        }
        self.read(buffer, offset)
    }

    fn write(&self, data: &[u8], offset: u64) -> io::Result<()> {
        self.act()?;
        let fails = self.happens(|faults| faults.errors);
        // A write that fails may have got some sectors far.
        let len = match fails {
            true => self.machine.lock().unwrap().rng.usize(..=data.len()) / 512 * 512,
            false => data.len(),
        };
        let mut content = self.content.lock().unwrap();
        if len > 0 {
            content.change(offset, len as u64, Some(&data[..len]));
            content.size = content.size.max(offset + len as u64);
        }
        if fails { Err(ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    fn zero(&self, offset: u64, len: u64) -> io::Result<()> {
        self.act()?;
        if self.happens(|faults| faults.errors) {
            return Err(ErrorKind::StorageFull.into());
        }
        self.content.lock().unwrap().change(offset, len, None);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        self.act()?;
        if self.happens(|faults| faults.errors) {
            // As Linux does: it says so once, and what it could not write is gone.
            let mut content = self.content.lock().unwrap();
            content.synced_size = content.size;
            content.forget_unsynced(&mut self.machine.lock().unwrap().rng);
            return Err(io::Error::other("write-back failed"));
        }
        let mut content = self.content.lock().unwrap();
        content.unsynced.clear();
        content.synced_size = content.size;
        Ok(())
    }

    fn next_data(&self, offset: u64) -> u64 {
        let content = self.content.lock().unwrap();
        let page = content.pages.range(offset / BLOCK_BYTES..).next();
        let next = page.map(|(page, _)| offset.max(page * BLOCK_BYTES));
        next.filter(|&next| next < content.size).unwrap_or(u64::MAX)
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.content.lock().unwrap().size)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.act()?;
        self.content.lock().unwrap().resize(size);
        Ok(())
    }
}
