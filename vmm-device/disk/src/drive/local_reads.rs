//! Reads of the disk file that have to wait for its device. The same threads take a share of large
//! reads.

use std::sync::{Arc, Mutex};

use rekindle_format::Geometry;

use crate::drive::pool::Pool;
use crate::os::Doorbell;
use crate::protocol::{MAX_BLOCKS_PER_REQUEST, RequestId};
use crate::verified::LocalRead;
use crate::{HashedBlocks, SharedStorage, read_blocks};

type Task = (LocalRead, SharedStorage, Arc<Shared>);
/// No blocks, if the read failed.
pub(crate) type Outcome = (RequestId, HashedBlocks);

struct Shared {
    geometry: Geometry,
    /// The memory of finished reads, for the next ones.
    spare: Mutex<Vec<HashedBlocks>>,
}

pub(crate) struct LocalReads {
    pool: Pool<Task, Outcome>,
    shared: Arc<Shared>,
}

impl LocalReads {
    pub(crate) fn new(geometry: Geometry, doorbell: Doorbell) -> Self {
        let shared = Arc::new(Shared { geometry, spare: Mutex::default() });
        Self { pool: Pool::new("disk read", read, doorbell), shared }
    }

    /// False if the disk is too far behind to take another read.
    pub(crate) fn start(&mut self, read: LocalRead, disk: SharedStorage) -> bool {
        self.pool.start((read, disk, self.shared.clone())).is_ok()
    }

    pub(crate) fn finished(&mut self) -> Option<Outcome> {
        self.pool.finished()
    }

    pub(crate) fn recycle(&self, blocks: HashedBlocks) {
        if let Ok(mut spare) = self.shared.spare.lock() {
            spare.push(blocks);
        }
    }
}

fn read((LocalRead { request_id, blocks }, disk, shared): Task) -> Outcome {
    let used = shared.spare.lock().ok().and_then(|mut spare| spare.pop());
    let mut data = used.unwrap_or_else(|| HashedBlocks::with_capacity(MAX_BLOCKS_PER_REQUEST));
    let _ = data.fill((blocks.end - blocks.start) as usize, |data| {
        read_blocks(&shared.geometry, blocks.start, data, |to, at| disk.read(to, at))
    });
    (request_id, data)
}
