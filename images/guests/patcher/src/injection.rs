//! Puts one patch into one process, or takes it out.
//!
//! The patch gets a mapping of its own, which starts with a label. That stays for good, since a thread
//! may be inside, and serves again if the patch comes back.

use std::io;
use std::time::Duration;

use rekindle_patch::orders::Order;
use rekindle_patch::{ALIGNMENT, JUMP, Linked, LoadAddresses, is_inside};

use crate::process::{PAGE, Process};
use crate::stopped::{self, StoppedThreads};

const LABEL_MAGIC: &[u8] = b"rekindle-service\x01";
const MAX_TRIES: u32 = 100;
/// How far up a stack a signal's handler may have left the address that it interrupted.
const STACK_SEARCHED: u64 = 64 << 10;
/// Linux lets no process map anything lower.
const LOWEST_ADDRESS: u64 = 64 << 10;

struct Injection<'a> {
    process: &'a Process,
    /// How far the target is from its linked addresses.
    bias: u64,
    order: &'a Order,
}

/// Whether anything had to change.
pub fn set(process: &Process, bias: u64, order: &Order, is_wanted: bool) -> io::Result<bool> {
    // A fork has the patch already, and is not disturbed.
    if (Injection { process, bias, order }).edits(is_wanted)?.is_some_and(|edits| edits.is_empty())
    {
        return Ok(false);
    }
    for attempt in 0..MAX_TRIES {
        let operate = |stopped: &StoppedThreads| {
            if !process.is_current() {
                return Err(io::Error::other("it has started another program"));
            }
            // Its mappings may have changed until now.
            let process = Process::open(process.pid)?;
            let is_loaded = process.copies_of(&order.patch.build_id).contains(&bias);
            let injection = Injection { process: &process, bias, order };
            if is_loaded { injection.operate(stopped, is_wanted) } else { Ok(true) }
        };
        if stopped::with(process.pid, operate)? {
            return Ok(true);
        }
        std::thread::sleep(Duration::from_micros(100) * attempt);
    }
    Err(io::Error::other("a thread stays in the bytes that are to be replaced"))
}

/// An address, what it holds, and what it is to hold.
type CodeEdit = (u64, [u8; JUMP], [u8; JUMP]);

impl Injection<'_> {
    /// False if a thread is in the way.
    fn operate(&self, stopped: &StoppedThreads, is_wanted: bool) -> io::Result<bool> {
        if is_wanted && self.is_any_thread_inside(stopped)? {
            return Ok(false);
        }
        let edits = match self.edits(is_wanted)? {
            Some(edits) => edits,
            None => self.edits_for(self.load(stopped)?, is_wanted)?,
        };
        let written = edits.iter().try_for_each(|(at, _, new)| self.process.write(*at, new));
        if written.is_err() {
            edits.iter().for_each(|(at, old, _)| _ = self.process.write(*at, old));
        }
        written.map(|()| true)
    }

    fn sites(&self) -> impl Iterator<Item = u64> {
        let sites = self.order.patch.sites.iter();
        sites.map(|site| self.bias.wrapping_add(site.symbol).wrapping_add(site.skip.into()))
    }

    fn is_any_thread_inside(&self, stopped: &StoppedThreads) -> io::Result<bool> {
        let sites = self.sites().zip(&self.order.patch.sites);
        let sites =
            Vec::from_iter(sites.filter(|(_, it)| !it.is_one_instruction).map(|(at, _)| at));
        let is_cut = |address| sites.iter().any(|&site| is_inside(site, address));
        Ok(stopped.registers()?.iter().any(|thread| {
            let start = thread.rsp / 8 * 8;
            let size = self.process.mapping_at(start).map_or(0, |stack| stack.range.end - start);
            let stack = self.process.read(start, size.min(STACK_SEARCHED) as usize);
            let stack = stack.unwrap_or_default();
            is_cut(thread.rip)
                || stack.as_chunks().0.iter().any(|it| is_cut(u64::from_le_bytes(*it)))
        }))
    }

    /// `None` if the patch must first be loaded.
    fn edits(&self, is_wanted: bool) -> io::Result<Option<Vec<CodeEdit>>> {
        let label = self.label();
        let mappings = self.process.mappings.iter().filter(|it| it.is_code && it.name.is_empty());
        let mut starts = mappings.map(|mapping| mapping.range.start);
        match starts.find(|&at| self.process.read(at, label.len()).is_ok_and(|it| it == label)) {
            Some(start) => self.edits_for(start, is_wanted).map(Some),
            None if is_wanted => self.sites().enumerate().try_fold(None, |_, (index, at)| {
                self.original(index, self.found_at(at)?).map(|_| None)
            }),
            None => Ok(Some(Vec::new())),
        }
    }

    fn found_at(&self, address: u64) -> io::Result<[u8; JUMP]> {
        Ok(self.process.read(address, JUMP)?.try_into().unwrap_or_default())
    }

    fn original(&self, index: usize, found: [u8; JUMP]) -> io::Result<[u8; JUMP]> {
        let site = &self.order.patch.sites[index];
        let differs = || io::Error::other(format!("{} has been changed already", site.function));
        site.expects(&found).then_some(found).ok_or_else(differs)
    }

    fn edits_for(&self, start: u64, is_wanted: bool) -> io::Result<Vec<CodeEdit>> {
        let mut edits = Vec::new();
        for (index, (at, jump)) in self.link(start)?.jumps.into_iter().enumerate() {
            let found = self.found_at(at)?;
            let expected = self.order.patch.sites[index].expected.map(Option::unwrap_or_default);
            match (is_wanted, found == jump) {
                (true, false) => edits.push((at, self.original(index, found)?, jump)),
                (false, true) => edits.push((at, jump, expected)),
                _ => {}
            }
        }
        Ok(edits)
    }

    fn label(&self) -> Vec<u8> {
        [LABEL_MAGIC, &self.order.id, &self.bias.to_le_bytes()].concat()
    }

    /// Those of the label with the code, and of the data. Some data always follows, so that the code of
    /// two patches never becomes one mapping.
    fn sizes(&self) -> (u64, u64) {
        let pages = |bytes: usize| (bytes.max(1) as u64).next_multiple_of(PAGE);
        (pages(ALIGNMENT + self.order.patch.code.len()), pages(self.order.patch.data.len()))
    }

    fn link(&self, start: u64) -> io::Result<Linked> {
        let code = start + ALIGNMENT as u64;
        let data = start + self.sizes().0;
        let symbol = &|linked: u64| linked.wrapping_add(self.bias);
        self.order
            .patch
            .link(&LoadAddresses { code, data, return_thunk: 0, symbol })
            .map_err(io::Error::other)
    }

    /// Returns where, which is in the nearest gap below the target: a heap may grow above it.
    fn load(&self, stopped: &StoppedThreads) -> io::Result<u64> {
        let (code_size, data_size) = self.sizes();
        let process = self.process;
        let size = code_size + data_size;
        let site = self.sites().min().unwrap_or(0);
        let ends =
            [LOWEST_ADDRESS].into_iter().chain(process.mappings.iter().map(|it| it.range.end));
        let gaps = ends.zip(process.mappings.iter().map(|it| it.range.start));
        let gap =
            gaps.filter(|&(start, end)| end <= site && end.saturating_sub(start) >= size).last();
        let start =
            gap.ok_or_else(|| io::Error::other("it has no room near the function"))?.1 - size;
        let linked = self.link(start)?;

        let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE) as u64;
        let parts =
            [(start + code_size, data_size, libc::PROT_WRITE), (start, code_size, libc::PROT_EXEC)];
        for (address, size, access) in parts {
            let arguments = [address, size, (libc::PROT_READ | access) as u64, flags, u64::MAX, 0];
            if stopped.call(process, libc::SYS_mmap, arguments)? != address {
                return Err(io::Error::other("the kernel has mapped the patch elsewhere"));
            }
        }
        process.write(start + ALIGNMENT as u64, &linked.code)?;
        process.write(start + code_size, &linked.data)?;
        // Last, so that a labelled patch is whole.
        process.write(start, &self.label()).map(|()| start)
    }
}
