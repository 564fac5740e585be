//! A disk file on which a sector that hangs costs a worker one short wait, and then fails at once.
//!
//! A worker serves all the repairs of its disk, so it must not wait for a device. A read that is
//! not ready is made by a helper thread, which is left behind if it takes too long.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender, TryRecvError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::{SharedStorage, Storage, lock};

/// A sound device that takes longer than this costs a fetch, no more.
const TIMEOUT: Duration = Duration::from_secs(1);
/// With this many reads hanging, it is the device that hangs.
const MAX_LEFT_BEHIND: usize = 4;

/// A thread that ends when this is dropped, however long its last read takes.
struct Helper {
    ranges: SyncSender<Range<u64>>,
    outcomes: Receiver<io::Result<Vec<u8>>>,
}

impl Helper {
    fn spawn(file: SharedStorage) -> io::Result<Self> {
        let (ranges, asked) = mpsc::sync_channel::<Range<u64>>(1);
        let (response, outcomes) = mpsc::sync_channel(1);
        let read = move |range: Range<u64>| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            let count = file.read(&mut bytes, range.start)?;
            bytes.truncate(count);
            Ok(bytes)
        };
        let work = move || asked.into_iter().try_for_each(|range| response.send(read(range)));
        std::thread::Builder::new().name("disk read".to_owned()).spawn(work)?;
        Ok(Self { ranges, outcomes })
    }
}

#[derive(Default)]
struct Helpers {
    idle: Option<Helper>,
    left_behind: Vec<(Range<u64>, Helper)>,
}

pub struct TimeoutStorage {
    file: SharedStorage,
    helpers: Mutex<Helpers>,
    /// Some read has had to wait for the device.
    is_slow: AtomicBool,
}

impl TimeoutStorage {
    pub fn wrap(file: SharedStorage) -> SharedStorage {
        Arc::new(Self { file, helpers: Mutex::default(), is_slow: AtomicBool::new(false) })
    }

    fn read_by_helper(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let hangs = || io::Error::new(ErrorKind::TimedOut, "the disk does not answer");
        let Helpers { idle, left_behind } = &mut *lock(&self.helpers);
        left_behind
            .retain(|(_, helper)| matches!(helper.outcomes.try_recv(), Err(TryRecvError::Empty)));
        if left_behind.len() >= MAX_LEFT_BEHIND
            || left_behind
                .iter()
                .any(|(stuck, _)| stuck.start < range.end && range.start < stuck.end)
        {
            return Err(hangs());
        }
        let helper = idle.take().map_or_else(|| Helper::spawn(self.file.clone()), Ok)?;
        helper.ranges.send(range.clone()).map_err(io::Error::other)?;
        let Ok(outcome) = helper.outcomes.recv_timeout(TIMEOUT) else {
            self.is_slow.store(true, Ordering::Relaxed);
            left_behind.push((range, helper));
            return Err(hangs());
        };
        *idle = Some(helper);
        outcome
    }

    /// A page that is being read, by any process, stays locked until the device answers. A write
    /// to it would wait for that, and hold the whole file's lock meanwhile.
    fn check_writable(&self, offset: u64, len: u64) -> io::Result<()> {
        if !self.is_slow.load(Ordering::Relaxed) || self.next_data(offset) >= offset + len {
            return Ok(());
        }
        match self.read(&mut vec![0; len as usize], offset) {
            Err(error) if error.kind() == ErrorKind::TimedOut => Err(error),
            // Writing is what repairs a sector that cannot be read.
            _ => Ok(()),
        }
    }
}

impl Storage for TimeoutStorage {
    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        match self.read_ready(buffer, offset) {
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Unsupported) =>
            {
                let bytes = self.read_by_helper(offset..offset + buffer.len() as u64)?;
                buffer[..bytes.len()].copy_from_slice(&bytes);
                Ok(bytes.len())
            }
            ready => ready,
        }
    }

    fn read_ready(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.file.read_ready(buffer, offset).inspect_err(|error| {
            self.is_slow.fetch_or(error.kind() == ErrorKind::WouldBlock, Ordering::Relaxed);
        })
    }

    fn check_room(&self, offset: u64, len: u64) -> io::Result<()> {
        self.file.check_room(offset, len)
    }

    fn write(&self, data: &[u8], offset: u64) -> io::Result<()> {
        self.check_writable(offset, data.len() as u64)?;
        self.file.write(data, offset)
    }

    fn zero(&self, offset: u64, len: u64) -> io::Result<()> {
        self.check_writable(offset, len)?;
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
