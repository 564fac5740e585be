//! Reads of the disk file that have to wait for its device. A few threads make them, so that a
//! slow or bad sector holds up no other request. The same threads take a share of large reads.

use std::io;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex};

use rekindle_disk::{Hashed, LocalRead, MAX_BLOCKS_PER_ASK, SharedStorage, Ticket, read_blocks};
use rekindle_format::Geometry;

use crate::waker::Bell;

const MAX_THREADS: usize = 8;
const QUEUE_LENGTH: usize = 1024;

type Task = (LocalRead, SharedStorage);
/// No blocks, if the read failed.
pub(crate) type Outcome = (Ticket, Hashed);

pub(crate) struct LocalReads {
    geometry: Geometry,
    bell: Bell,
    tasks: (SyncSender<Task>, Arc<Mutex<Receiver<Task>>>),
    outcomes: (SyncSender<Outcome>, Receiver<Outcome>),
    /// The memory of finished reads, for the next ones.
    spare: Arc<Mutex<Vec<Hashed>>>,
    threads: usize,
    unfinished: usize,
}

impl LocalReads {
    pub(crate) fn new(geometry: Geometry, bell: Bell) -> Self {
        let (sender, receiver) = mpsc::sync_channel(QUEUE_LENGTH);
        let tasks = (sender, Arc::new(Mutex::new(receiver)));
        let outcomes = mpsc::sync_channel(MAX_THREADS);
        Self { geometry, bell, tasks, outcomes, spare: Arc::default(), threads: 0, unfinished: 0 }
    }

    /// Fails if the disk is too far behind to take another read.
    pub(crate) fn start(&mut self, read: LocalRead, disk: SharedStorage) -> io::Result<()> {
        if self.unfinished >= self.threads && self.threads < MAX_THREADS {
            self.add_thread()?;
        }
        self.tasks.0.try_send((read, disk)).map_err(|_| io::ErrorKind::WouldBlock)?;
        self.unfinished += 1;
        Ok(())
    }

    pub(crate) fn finished(&mut self) -> Option<Outcome> {
        self.outcomes.1.try_recv().ok().inspect(|_| self.unfinished -= 1)
    }

    pub(crate) fn recycle(&self, blocks: Hashed) {
        if let Ok(mut spare) = self.spare.lock() {
            spare.push(blocks);
        }
    }

    /// The thread ends when its channels close, however long its last read takes.
    fn add_thread(&mut self) -> io::Result<()> {
        let (geometry, bell) = (self.geometry.clone(), self.bell.clone());
        let (tasks, outcomes) = (self.tasks.1.clone(), self.outcomes.0.clone());
        let spare = self.spare.clone();
        let next = move || tasks.lock().ok()?.recv().ok();
        std::thread::Builder::new().name("disk read".to_owned()).spawn(move || {
            while let Some((LocalRead { ticket, blocks }, disk)) = next() {
                let used = spare.lock().ok().and_then(|mut spare| spare.pop());
                let mut data = used.unwrap_or_else(|| Hashed::with_capacity(MAX_BLOCKS_PER_ASK));
                let _ = data.fill((blocks.end - blocks.start) as usize, |data| {
                    read_blocks(&geometry, blocks.start, data, |to, at| disk.read(to, at))
                });
                if outcomes.send((ticket, data)).is_err() {
                    return;
                }
                bell.ring();
            }
        })?;
        self.threads += 1;
        Ok(())
    }
}
