//! Turns the file system's small reads into few large ones, since each may wait for an origin.

use alloc::string::String;
use alloc::vec;
use alloc::vec::Vec;
use core::cell::RefCell;
use core::ops::Range;

use rekindle_boot::Disk;

use crate::block::Device;

const SMALLEST: u64 = 32 << 10;
const LARGEST: u64 = 2 << 20;
const BLOCK: u64 = 4096;

pub struct ReadAhead(RefCell<State>);

struct State {
    device: Device,
    bytes: Vec<u8>,
    /// The part of the disk that `bytes` starts with.
    held: Range<u64>,
}

impl ReadAhead {
    pub fn new(device: Device) -> Self {
        Self(RefCell::new(State { device, bytes: vec![0; LARGEST as usize], held: 0..0 }))
    }
}

impl Disk for ReadAhead {
    fn read(&self, mut offset: u64, mut bytes: &mut [u8]) -> Result<(), String> {
        let mut state = self.0.borrow_mut();
        while !bytes.is_empty() {
            if !state.held.contains(&offset) {
                state.move_to(offset)?;
            }
            let count = bytes.len().min((state.held.end - offset) as usize);
            let held = &state.bytes[(offset - state.held.start) as usize..];
            bytes[..count].copy_from_slice(&held[..count]);
            offset += count as u64;
            bytes = &mut bytes[count..];
        }
        Ok(())
    }
}

impl State {
    /// The window doubles for as long as reads follow one another.
    fn move_to(&mut self, offset: u64) -> Result<(), String> {
        if offset >= self.device.size() {
            return Err("the file system points past the end of the disk".into());
        }
        let start = offset / BLOCK * BLOCK;
        let doubled = if start == self.held.end { 2 * (start - self.held.start) } else { 0 };
        let end = self.device.size().min(start + doubled.clamp(SMALLEST, LARGEST));
        self.held = 0..0;
        // A block that cannot be had may be one that nobody asked for.
        for end in [end, end.min(start + BLOCK)] {
            if self.device.read(start, &mut self.bytes[..(end - start) as usize]).is_ok() {
                self.held = start..end;
                return Ok(());
            }
        }
        Err(alloc::format!("block {} of the disk cannot be had", start / BLOCK))
    }
}
