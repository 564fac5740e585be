//! Reads of the disk file that have to wait for its device. A few threads make them, so that a
//! slow or bad sector holds up no other request.

use std::io;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex};

use rekindle_disk::{LocalRead, SharedStorage, Ticket, read_blocks};
use rekindle_format::{BLOCK_SIZE, Block, Geometry};

use crate::waker::Bell;

const MAX_THREADS: usize = 8;
const QUEUE_LENGTH: usize = 1024;

type Task = (LocalRead, SharedStorage);
pub(crate) type Outcome = (Ticket, io::Result<Vec<Block>>);

pub(crate) struct LocalReads {
    geometry: Geometry,
    bell: Bell,
    tasks: (SyncSender<Task>, Arc<Mutex<Receiver<Task>>>),
    outcomes: (SyncSender<Outcome>, Receiver<Outcome>),
    threads: usize,
    unfinished: usize,
}

impl LocalReads {
    pub(crate) fn new(geometry: Geometry, bell: Bell) -> Self {
        let (sender, receiver) = mpsc::sync_channel(QUEUE_LENGTH);
        let tasks = (sender, Arc::new(Mutex::new(receiver)));
        let outcomes = mpsc::sync_channel(MAX_THREADS);
        Self { geometry, bell, tasks, outcomes, threads: 0, unfinished: 0 }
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

    /// The thread ends when its channels close, however long its last read takes.
    fn add_thread(&mut self) -> io::Result<()> {
        let (geometry, bell) = (self.geometry.clone(), self.bell.clone());
        let (tasks, outcomes) = (self.tasks.1.clone(), self.outcomes.0.clone());
        let next = move || tasks.lock().ok()?.recv().ok();
        std::thread::Builder::new().name("disk read".to_owned()).spawn(move || {
            while let Some((LocalRead { ticket, blocks }, disk)) = next() {
                let mut data = vec![[0; BLOCK_SIZE]; (blocks.end - blocks.start) as usize];
                let read =
                    read_blocks(&geometry, blocks.start, &mut data, |to, at| disk.read(to, at));
                if outcomes.send((ticket, read.map(|()| data))).is_err() {
                    return;
                }
                bell.ring();
            }
        })?;
        self.threads += 1;
        Ok(())
    }
}
