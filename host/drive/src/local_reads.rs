//! Reads of the disk file that have to wait for its device. The same threads take a share of large
//! reads.

use std::sync::{Arc, Mutex};

use rekindle_disk::{Hashed, LocalRead, MAX_BLOCKS_PER_ASK, SharedStorage, Ticket, read_blocks};
use rekindle_format::Geometry;

use crate::pool::Pool;
use crate::waker::Bell;

type Task = (LocalRead, SharedStorage, Arc<Shared>);
/// No blocks, if the read failed.
pub(crate) type Outcome = (Ticket, Hashed);

struct Shared {
    geometry: Geometry,
    /// The memory of finished reads, for the next ones.
    spare: Mutex<Vec<Hashed>>,
}

pub(crate) struct LocalReads {
    pool: Pool<Task, Outcome>,
    shared: Arc<Shared>,
}

impl LocalReads {
    pub(crate) fn new(geometry: Geometry, bell: Bell) -> Self {
        let shared = Arc::new(Shared { geometry, spare: Mutex::default() });
        Self { pool: Pool::new("disk read", read, bell), shared }
    }

    /// False if the disk is too far behind to take another read.
    pub(crate) fn start(&mut self, read: LocalRead, disk: SharedStorage) -> bool {
        self.pool.start((read, disk, self.shared.clone())).is_ok()
    }

    pub(crate) fn finished(&mut self) -> Option<Outcome> {
        self.pool.finished()
    }

    pub(crate) fn recycle(&self, blocks: Hashed) {
        if let Ok(mut spare) = self.shared.spare.lock() {
            spare.push(blocks);
        }
    }
}

fn read((LocalRead { ticket, blocks }, disk, shared): Task) -> Outcome {
    let used = shared.spare.lock().ok().and_then(|mut spare| spare.pop());
    let mut data = used.unwrap_or_else(|| Hashed::with_capacity(MAX_BLOCKS_PER_ASK));
    let _ = data.fill((blocks.end - blocks.start) as usize, |data| {
        read_blocks(&shared.geometry, blocks.start, data, |to, at| disk.read(to, at))
    });
    (ticket, data)
}
