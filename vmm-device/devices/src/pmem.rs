//! virtio-pmem: a file of the host, which the guest reads and writes as memory, and asks to flush.
//!
//! The monitor never touches the mapping, so a file that shrinks cannot raise a signal in it. A flush
//! waits for the host's disk, so each of these devices needs a thread to itself.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use serde::de::Error;
use serde_json::{Value, json};
use virtio_bindings::virtio_ids::VIRTIO_ID_PMEM;
use vm_memory::{FileOffset, MmapRegion};

use crate::limiter::{Limiter, Limits};
use crate::memory::{AddressSpace, PAGE};
use crate::queue::{Broken, Queues};
use crate::service::{NextTurn, Service, TURN};

/// Linux maps such memory in units of this size.
const ALIGNMENT: u64 = 2 << 20;
const FLUSH: [u8; 4] = [0; 4];

crate::counters!(Counters { event_fails, queue_event_count, rate_limiter_throttled_events });

pub struct Pmem {
    file: Arc<File>,
    file_size: u64,
    read_only: bool,
    /// In the guest, from when it is attached or restored.
    start: Option<u64>,
    attached: Vec<(Arc<dyn AddressSpace>, u64)>,
    pub limiter: Limiter,
    pub counters: Arc<Counters>,
}

impl Pmem {
    pub fn open(path: &Path, read_only: bool, limits: Option<Limits>) -> io::Result<Self> {
        // Without O_NONBLOCK, opening a FIFO would wait for its other end.
        let mut options = File::options();
        let mut file =
            options.read(true).write(!read_only).custom_flags(libc::O_NONBLOCK).open(path)?;
        let kind = file.metadata()?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(io::Error::other("it is neither a file nor a block device"));
        }
        let file_size = file.seek(SeekFrom::End(0))?;
        if file_size == 0 {
            return Err(io::Error::other("it is empty"));
        }
        Ok(Self {
            file: file.into(),
            file_size,
            read_only,
            start: None,
            attached: Vec::new(),
            limiter: Limiter::new(limits),
            counters: Arc::default(),
        })
    }

    fn size(&self) -> u64 {
        self.file_size.next_multiple_of(ALIGNMENT)
    }

    /// Before the guest can see the device. What lies beyond the file's end is zeros, and is not kept.
    pub fn attach(&mut self, space: Arc<dyn AddressSpace>) -> io::Result<()> {
        let size = self.size();
        let start = *self.start.get_or_insert_with(|| space.find_room(size));
        let rights = libc::PROT_READ | if self.read_only { 0 } else { libc::PROT_WRITE };
        let mapped = self.file_size.next_multiple_of(PAGE);
        let file = FileOffset::from_arc(self.file.clone(), 0);
        for (offset, len, file, flags) in [
            (0, mapped, Some(file), libc::MAP_SHARED),
            (mapped, size - mapped, None, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS),
        ] {
            if len > 0 {
                let mapping =
                    MmapRegion::build(file, len as usize, rights, flags | libc::MAP_NORESERVE);
                let address = start.saturating_add(offset);
                space.attach(address, mapping.map_err(io::Error::other)?.into(), 0, len)?;
                self.attached.push((space.clone(), address));
            }
        }
        Ok(())
    }

    pub fn flush(&self) -> io::Result<()> {
        if self.read_only { Ok(()) } else { self.file.sync_data() }
    }

    pub fn detach(&mut self) {
        self.attached.drain(..).for_each(|(space, address)| space.detach(address));
    }
}

impl Service for Pmem {
    fn device_type(&self) -> u32 {
        VIRTIO_ID_PMEM
    }

    fn queue_sizes(&self) -> Vec<u16> {
        vec![256]
    }

    fn config_space(&self) -> Vec<u8> {
        [self.start.unwrap_or(0), self.size()].map(u64::to_le_bytes).concat()
    }

    fn save(&self) -> Value {
        json!((self.start, self.size()))
    }

    fn restore(&mut self, saved: Value) -> serde_json::Result<()> {
        let (start, size): (_, u64) = serde_json::from_value(saved)?;
        if size != self.size() {
            return Err(Error::custom(format!(
                "its pmem had {size} bytes, and has {}",
                self.size()
            )));
        }
        self.start = start;
        Ok(())
    }

    /// One flush answers all that wait. It costs the limiter the whole file.
    fn serve(&mut self, queues: &mut Queues, now: Instant) -> Result<NextTurn, Broken> {
        if let Some(later) = self.limiter.blocked_until(now) {
            self.counters.rate_limiter_throttled_events.add(1);
            return Ok(Some(later));
        }
        let waiting = std::iter::from_fn(|| queues.take(0).transpose()).take(TURN);
        let waiting: Vec<_> = waiting.collect::<Result<_, _>>()?;
        if waiting.is_empty() {
            return Ok(None);
        }
        self.counters.queue_event_count.add(1);
        self.limiter.charge(self.file_size);
        let is_flushed = self.flush().is_ok();
        for buffer in waiting {
            let mut kind = [0; 4];
            queues.read(&buffer, 0, &mut kind)?;
            let has_failed = kind != FLUSH || !is_flushed;
            self.counters.event_fails.add(has_failed.into());
            queues.answer(0, buffer, &(-i32::from(has_failed)).to_le_bytes())?;
        }
        Ok(Some(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limiter::Rate;
    use crate::service::testing::{Bench, Space};

    #[test]
    fn a_file_is_padded_and_waiting_flushes_share_one_token() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert!(Pmem::open(file.path(), false, None).is_err());
        file.as_file().set_len(5000).unwrap();
        let ops = Some(Rate { size: 1, one_time_burst: None, refill_time: 1000 });
        let pmem = Pmem::open(file.path(), false, Some(Limits { bandwidth: None, ops })).unwrap();
        let mut bench = Bench::new(pmem, 0);
        let space = Arc::new(Space::default());
        bench.device.attach(space.clone()).unwrap();
        assert_eq!(space.attached(), [(Space::ROOM, 8192), (Space::ROOM + 8192, ALIGNMENT - 8192)]);

        [FLUSH, [9; 4]].iter().for_each(|kind| bench.guest.ask(0, kind, 4));
        assert!(bench.run().is_some());
        assert_eq!(bench.guest.returned(0), [[0; 4], [0xff; 4]]);

        file.as_file().set_len(ALIGNMENT + 1).unwrap();
        assert!(Pmem::open(file.path(), true, None).unwrap().restore(bench.device.save()).is_err());
        bench.device.detach();
        assert_eq!(space.attached(), []);
    }
}
