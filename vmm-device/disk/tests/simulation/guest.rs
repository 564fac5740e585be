//! The guest, and the model of what each sector of its drive may hold.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use rekindle_disk::{IoRequest, Op};

use crate::release::Release;

/// Which write a sector got its value from; 0 stands for the image.
type WriteId = u64;

pub struct GuestRequest {
    pub id: u64,
    pub op: Op,
    data: Vec<u8>,
}

impl IoRequest for GuestRequest {
    fn op(&self) -> Op {
        self.op
    }

    fn put(&mut self, at: u64, data: &[u8]) -> io::Result<()> {
        self.data[at as usize..][..data.len()].copy_from_slice(data);
        Ok(())
    }

    fn get(&mut self, at: u64, data: &mut [u8]) -> io::Result<()> {
        data.copy_from_slice(&self.data[at as usize..][..data.len()]);
        Ok(())
    }
}

#[derive(Clone)]
struct Sector {
    /// What a read may see now, and what it may see after a crash.
    visible: Vec<WriteId>,
    durable: Vec<WriteId>,
}

impl Default for Sector {
    fn default() -> Self {
        Self { visible: vec![0], durable: vec![0] }
    }
}

struct InFlight {
    op: Op,
    /// By sector. For a read, what it may see; for a write, what it will have replaced.
    values: Vec<Vec<WriteId>>,
    /// For a flush: by sector, what was replaced before it began, and must not come back after it.
    obsolete: Vec<(u64, WriteId)>,
}

#[derive(Default)]
pub struct Guest {
    sectors: BTreeMap<u64, Sector>,
    in_flight: BTreeMap<u64, InFlight>,
    /// By id less one.
    ops: Vec<Op>,
}

fn sectors(op: Op) -> Range<u64> {
    match op {
        Op::Read { offset, len } | Op::Write { offset, len } | Op::Zero { offset, len } => {
            offset / 512..(offset + len) / 512
        }
        Op::Flush => 0..0,
    }
}

fn pattern(id: WriteId, sector: u64) -> [u8; 512] {
    let mut bytes = [0x77; 512];
    bytes[..16].copy_from_slice(&(u128::from(id) << 64 | u128::from(sector)).to_le_bytes());
    bytes
}

impl Guest {
    pub fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// Where a sequential request would start.
    pub fn last_end(&self) -> u64 {
        self.ops.last().map_or(0, |&op| sectors(op).end * 512)
    }

    pub fn start(&mut self, op: Op) -> GuestRequest {
        self.ops.push(op);
        let id = self.ops.len() as u64;
        let visible = |at| self.sectors.get(&at).map_or(vec![0], |sector| sector.visible.clone());
        let mut values: Vec<_> = sectors(op).map(visible).collect();
        if let Op::Write { .. } | Op::Zero { .. } = op {
            // Writes that overlap in time may land in either order.
            values.iter_mut().for_each(|old| old.retain(|old| !self.in_flight.contains_key(old)));
            for at in sectors(op) {
                let sector = self.sectors.entry(at).or_default();
                sector.visible.push(id);
                sector.durable.push(id);
                for read in self.in_flight.values_mut() {
                    if matches!(read.op, Op::Read { .. }) && sectors(read.op).contains(&at) {
                        read.values[(at - sectors(read.op).start) as usize].push(id);
                    }
                }
            }
        }
        let mut obsolete = Vec::new();
        for (&at, sector) in self.sectors.iter().filter(|_| op == Op::Flush) {
            let replaced = sector.durable.iter().filter(|id| !sector.visible.contains(id));
            obsolete.extend(replaced.map(|&id| (at, id)));
        }
        self.in_flight.insert(id, InFlight { op, values, obsolete });
        let data = match op {
            Op::Write { .. } => {
                sectors(op).map(|at| pattern(id, at)).collect::<Vec<_>>().into_flattened()
            }
            Op::Read { len, .. } => vec![0xdd; len as usize],
            _ => Vec::new(),
        };
        GuestRequest { id, op, data }
    }

    pub fn finish(&mut self, request: &GuestRequest, succeeded: bool, release: &Release) {
        let InFlight { op, values, obsolete } =
            self.in_flight.remove(&request.id).expect("it finishes once");
        let values = sectors(op).zip(values);
        match op {
            // Even a read that fails must not have put a wrong byte into the guest's memory.
            Op::Read { .. } => {
                values.zip(request.data.chunks(512)).for_each(|((at, allowed), got)| {
                    let is_untouched = !succeeded && got == [0xdd; 512];
                    let is_right = allowed.iter().any(|&id| got == self.content(id, at, release));
                    assert!(
                        is_right || is_untouched,
                        "{op:?}: sector {at} is none of writes {allowed:?}"
                    );
                })
            }
            _ if !succeeded => {}
            Op::Flush => obsolete.into_iter().for_each(|(at, gone)| {
                self.sectors.get_mut(&at).unwrap().durable.retain(|id| *id != gone);
            }),
            _ => values.for_each(|(at, replaced)| {
                self.sectors.get_mut(&at).unwrap().visible.retain(|id| !replaced.contains(id));
            }),
        }
    }

    pub fn crash(&mut self) {
        self.in_flight.clear();
        self.sectors.values_mut().for_each(|sector| sector.visible.clone_from(&sector.durable));
    }

    /// The blocks that were ever written to.
    pub fn written_blocks(&self) -> impl Iterator<Item = u64> {
        self.sectors.keys().map(|sector| sector / 8)
    }

    fn content(&self, id: WriteId, sector: u64, release: &Release) -> [u8; 512] {
        match id.checked_sub(1).map(|index| self.ops[index as usize]) {
            None => release.block(sector / 8).as_chunks().0[(sector % 8) as usize],
            Some(Op::Zero { .. }) => [0; 512],
            Some(_) => pattern(id, sector),
        }
    }
}
