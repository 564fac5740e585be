//! Serves a request of the module's, on the thread of the vCPU that rang. Nothing here waits.

use std::time::Instant;

use rekindle_disk::protocol::{DriveStatus, HealState};
use rekindle_patch::orders::Report;
use vm_memory::{Bytes, GuestAddress};

use super::GuestLink;
use crate::patching::Offer;

const MAGIC: &[u8] = b"RKND";
const VERSION: u64 = 1;
const PAGE: usize = 4096;
/// Offsets in `struct rekindle_request`.
const RESULT: usize = 8;
const LENGTH: usize = 12;
const OFFSET: usize = 16;
const GENERATION: usize = 24;
const DATA: usize = 32;
const NAME_BYTES: usize = 256;

#[derive(Clone, Copy)]
enum Refusal {
    Unknown = 1,
    Invalid = 2,
    Off = 3,
    Busy = 4,
}

fn number(bytes: &[u8], at: usize, size: usize) -> Result<u64, Refusal> {
    let field = bytes.get(at..at + size).ok_or(Refusal::Invalid)?;
    Ok(field.iter().rev().fold(0, |all, &byte| all << 8 | u64::from(byte)))
}

impl GuestLink {
    /// The page is copied first, so another vCPU cannot change it between a check and its use.
    pub fn ring(&self, written: &[u8]) {
        let (Some((memory, _)), Ok(address)) = (self.machine.get(), written.try_into()) else {
            return;
        };
        let address = GuestAddress(u64::from_le_bytes(address));
        let mut page = [0; PAGE];
        if memory.read_slice(&mut page, address).is_err() || !page.starts_with(MAGIC) {
            return;
        }
        let (result, answer) = match self.serve(&page) {
            Ok(answer) => (0, answer),
            Err(refusal) => (refusal as u32, (0, Vec::new())),
        };
        let (generation, data) = answer;
        page[RESULT..LENGTH].copy_from_slice(&result.to_le_bytes());
        page[LENGTH..OFFSET].copy_from_slice(&(data.len() as u32).to_le_bytes());
        page[GENERATION..DATA].copy_from_slice(&generation.to_le_bytes());
        page[DATA..][..data.len()].copy_from_slice(&data);
        let _ = memory.write_slice(&page[..DATA + data.len()], address);
    }

    /// Returns the generation of the orders, and the data.
    fn serve(&self, page: &[u8]) -> Result<(u64, Vec<u8>), Refusal> {
        if number(page, 4, 2)? != VERSION {
            return Err(Refusal::Unknown);
        }
        let data = page[DATA..].get(..number(page, LENGTH, 4)? as usize).ok_or(Refusal::Invalid)?;
        let (has_module, is_patching) = {
            let state = self.state();
            (state.has_module, state.is_patching)
        };
        if !has_module && self.call_main() {
            self.state().has_module = true;
        }
        let offset = number(page, OFFSET, 8)?;
        let done = |()| (0, Vec::new());
        match number(page, 6, 2)? {
            1 => Ok((0, self.status())),
            2 => self.heal_first(data).map(done),
            3..=6 if !is_patching => Err(Refusal::Off),
            3 => self.take_offer(data).map(done),
            4 => {
                let orders = self.state().services.read_orders(offset, PAGE - DATA, Instant::now());
                self.reported.notify_all();
                Ok(orders)
            }
            5 => {
                let report = Report::parse(data).ok_or(Refusal::Invalid)?;
                let has_news = self.state().services.note(report, Instant::now());
                has_news.then(|| self.notify());
                self.reported.notify_all();
                Ok(done(()))
            }
            6 => Ok(self.state().services.read_preloads(offset, PAGE - DATA)),
            _ => Err(Refusal::Unknown),
        }
    }

    /// `struct rekindle_status`.
    fn status(&self) -> Vec<u8> {
        let drive = self.drive().map(|drive| drive.status());
        let state = self.state();
        let flags = [drive.is_some(), state.is_patching, state.are_patches_due];
        let flags = flags.iter().rev().fold(0, |all, &flag| all << 1 | u64::from(flag));
        let (version, healing) = drive.as_ref().map(|it| (it.version, it.healing.clone())).unzip();
        let healing = healing.unwrap_or_default();
        let healing_state: u64 = match healing.state {
            HealState::Off => 0,
            HealState::Delayed => 1,
            HealState::Standby => 2,
            HealState::Checking => 3,
            HealState::Healing => 4,
            HealState::Whole => 5,
            HealState::Failed => 6,
        };
        let words = [
            flags | healing_state << 32,
            version.unwrap_or(0),
            state.staged_version.unwrap_or(0),
            healing.total_blocks,
            healing.checked_blocks,
            healing.wrong_blocks,
            healing.repaired_blocks,
            state.services.generation(),
        ];
        let mut bytes = words.map(u64::to_le_bytes).concat();
        let size = bytes.len() + 32 + NAME_BYTES;
        if let Some(DriveStatus { name, root_hash, .. }) = drive {
            bytes.extend(root_hash.0.into_iter().chain(name.to_string().bytes()));
        }
        bytes.resize(size, 0);
        bytes.extend(state.services.preloads_generation().to_le_bytes());
        bytes
    }

    fn heal_first(&self, data: &[u8]) -> Result<(), Refusal> {
        let size = self.drive().ok_or(Refusal::Off)?.status().size;
        let start = number(data, 0, 8)?;
        let length = number(data, 8, 8)?;
        let end = start.checked_add(length).filter(|&end| end <= size).ok_or(Refusal::Invalid)?;
        self.ranges.try_send(start..end).map_err(|_| Refusal::Busy)
    }

    /// `struct rekindle_offer`.
    fn take_offer(&self, data: &[u8]) -> Result<(), Refusal> {
        let word = |index: usize| number(data, 8 * index, 8);
        let text_pages = number(data, 40, 4)? as usize;
        let data_pages = number(data, 44, 4)? as usize;
        let pages = |first, count| (first..first + count).map(word).collect::<Result<_, _>>();
        let offer = Offer {
            init_task: word(0)?,
            init_task_physical: word(1)?,
            return_thunk: word(2)?,
            text: word(3)?,
            data: word(4)?,
            text_pages: pages(6, text_pages)?,
            data_pages: pages(6 + text_pages, data_pages)?,
        };
        let (memory, _) = self.machine.get().ok_or(Refusal::Busy)?;
        offer.is_in(memory).then_some(()).ok_or(Refusal::Invalid)?;
        let mut state = self.state();
        state.offer = Some(offer);
        state.are_patches_due = true;
        drop(state);
        // Otherwise the next patch takes it. The module must stay loaded either way.
        self.call_main();
        Ok(())
    }
}
