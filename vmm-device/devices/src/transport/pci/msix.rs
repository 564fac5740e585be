//! MSI-X: the guest's table of messages, and which of them each queue uses.
//!
//! Each vector has an eventfd, which is connected to the hypervisor while the vector is unmasked.
//! So a device's thread only ever signals, and a masked vector's eventfd is its pending bit.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::SeqCst;

use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::hypervisor::{Hypervisor, Message};
use crate::transport::interrupt::{Delivery, Source};

pub(super) const NO_VECTOR: u16 = 0xffff;
const ENTRY_BYTES: usize = 16;
const MASKED: u8 = 1;

/// It takes no lock, since device threads use it while a vCPU is inside the transport.
pub(super) struct Vectors {
    lines: Vec<EventFd>,
    /// The configuration's vector, and then each queue's.
    chosen: Vec<AtomicU16>,
}

impl Vectors {
    fn choice(&self, source: Source) -> Option<&AtomicU16> {
        self.chosen.get(match source {
            Source::Config => 0,
            Source::Queue(queue) => queue.checked_add(1)?,
        })
    }

    pub fn get(&self, source: Source) -> u16 {
        self.choice(source).map_or(NO_VECTOR, |choice| choice.load(SeqCst))
    }

    /// A driver reads it back, to learn whether there is such a vector.
    pub fn choose(&self, source: Source, vector: u16) {
        let vector = if usize::from(vector) < self.lines.len() { vector } else { NO_VECTOR };
        self.choice(source).inspect(|choice| choice.store(vector, SeqCst));
    }

    pub fn sources(&self) -> impl Iterator<Item = Source> {
        [Source::Config].into_iter().chain((0..self.chosen.len() - 1).map(Source::Queue))
    }
}

impl Delivery for Vectors {
    fn line(&self, source: Source) -> Option<&EventFd> {
        self.lines.get(usize::from(self.get(source)))
    }
}

pub(super) struct Msix {
    pub vectors: Arc<Vectors>,
    pub table: Vec<u8>,
    connected: Vec<Option<Message>>,
}

impl Msix {
    pub fn new(count: usize) -> io::Result<Self> {
        let lines = (0..count).map(|_| EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC));
        let chosen = (0..count).map(|_| NO_VECTOR.into()).collect();
        let vectors = Arc::new(Vectors { lines: lines.collect::<io::Result<_>>()?, chosen });
        let table = [0, 0, 0, MASKED.into()].map(u32::to_le_bytes).as_flattened().repeat(count);
        Ok(Self { vectors, table, connected: vec![None; count] })
    }

    pub fn write_table(&mut self, at: usize, data: &[u8]) {
        self.table.iter_mut().skip(at).zip(data).for_each(|(byte, new)| *byte = *new);
    }

    /// A bit for each masked vector that has been signalled.
    pub fn pending(&self) -> u64 {
        let lines = self.vectors.lines.iter().zip(&self.connected).rev();
        lines.fold(0, |bits, (line, connected)| {
            let is_pending = connected.is_none() && line.read().is_ok() && line.write(1).is_ok();
            bits << 1 | u64::from(is_pending)
        })
    }

    /// Brings the hypervisor into line with the table.
    pub fn connect(&mut self, is_enabled: bool, hypervisor: &dyn Hypervisor) {
        for (vector, entry) in self.table.as_chunks::<ENTRY_BYTES>().0.iter().enumerate() {
            let fields = u128::from_le_bytes(*entry);
            let message = Message { address: fields as u64, data: (fields >> 64) as u32 };
            let wanted = (is_enabled && entry[12] & MASKED == 0).then_some(message);
            let line = &self.vectors.lines[vector];
            let connected = &mut self.connected[vector];
            if *connected == wanted {
                continue;
            }
            if connected.is_some() {
                hypervisor.disconnect_vector(vector, line);
            }
            *connected = wanted.filter(|&it| hypervisor.connect_vector(vector, line, it).is_ok());
        }
    }
}
