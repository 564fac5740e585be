//! Finds the slots in which the dynamic linker has left the address of a symbol.

use std::io;

use crate::process::{Loaded, Process, number};

const DYNAMIC: u64 = 2;
const STRINGS: u64 = 5;
const STRINGS_SIZE: u64 = 10;
const SYMBOLS: u64 = 6;
const VERSIONS: u64 = 0x6fff_fff0;
const NEEDED_VERSIONS: u64 = 0x6fff_fffe;
/// The tags of a table of relocations and of its size: the ordinary ones, and those of the PLT.
const RELOCATIONS: [(u64, u64); 2] = [(7, 8), (23, 2)];
/// `R_X86_64_64`, `R_X86_64_GLOB_DAT` and `R_X86_64_JUMP_SLOT`.
const BINDING_TYPES: [u64; 3] = [1, 6, 7];
const ENTRY_BYTES: usize = 24;
const MAX_TABLE_BYTES: u64 = 256 << 20;
const MAX_VERSIONS: usize = 1 << 15;

/// What the dynamic linker has read of one loaded file.
struct Tables<'a> {
    process: &'a Process,
    bias: u64,
    dynamic: Vec<u8>,
}

/// The slots of all loaded files that name the function whose resolver is at `resolver`. Each of its
/// `names` is `NAME` or `NAME@VERSION`. A slot may yet have been bound to another file's function.
pub fn slots(process: &Process, names: &[String], resolver: u64) -> io::Result<Vec<u64>> {
    let mut slots = Vec::new();
    for Loaded { bias, segments } in process.loaded_files() {
        let Some(segment) = segments.iter().find(|it| it.kind == DYNAMIC) else { continue };
        let dynamic = read(process, bias.wrapping_add(segment.address), segment.size)?;
        slots.extend(Tables { process, bias, dynamic }.slots(names, resolver)?);
    }
    Ok(slots)
}

fn read(process: &Process, address: u64, size: u64) -> io::Result<Vec<u8>> {
    match size {
        ..=MAX_TABLE_BYTES => process.read(address, size as usize),
        _ => Err(io::Error::other("it has a table of symbols that is too large")),
    }
}

fn string(strings: &[u8], at: u64) -> &[u8] {
    let rest = strings.get(at as usize..).unwrap_or_default();
    rest.split(|&byte| byte == 0).next().unwrap_or_default()
}

impl Tables<'_> {
    fn value(&self, tag: u64) -> Option<u64> {
        let entries = self.dynamic.chunks_exact(16).map(|it| (number(it, 0, 8), number(it, 8, 8)));
        entries.take_while(|it| it.0 != 0).find(|it| it.0 == tag).map(|it| it.1)
    }

    /// glibc has added the bias to some of these, and musl to none.
    fn address(&self, tag: u64) -> Option<u64> {
        self.value(tag).map(|at| if at < self.bias { at.wrapping_add(self.bias) } else { at })
    }

    fn table(&self, tag: u64, size: Option<u64>) -> io::Result<Vec<u8>> {
        let place = self.address(tag).zip(size);
        place.map_or(Ok(Vec::new()), |(address, size)| read(self.process, address, size))
    }

    fn slots(&self, names: &[String], resolver: u64) -> io::Result<Vec<u64>> {
        let mut bindings = Vec::new();
        for (tag, size) in RELOCATIONS {
            let table = self.table(tag, self.value(size))?;
            let entries = table.chunks_exact(ENTRY_BYTES);
            let entries = entries.filter(|it| BINDING_TYPES.contains(&number(it, 8, 4)));
            bindings.extend(entries.map(|it| (number(it, 0, 8), number(it, 12, 4) as usize)));
        }
        let count = bindings.iter().map(|&(_, index)| index as u64 + 1).max();
        let strings = self.table(STRINGS, self.value(STRINGS_SIZE))?;
        let symbols = self.table(SYMBOLS, count.map(|count| count * ENTRY_BYTES as u64))?;
        let versions = self.table(VERSIONS, count.map(|count| count * 2))?;
        let needed = self.needed_versions()?;

        let is_named = |index: usize| {
            let symbol = symbols.chunks_exact(ENTRY_BYTES).nth(index)?;
            let name = string(&strings, number(symbol, 0, 4));
            let is_defined = number(symbol, 6, 2) != 0;
            if is_defined {
                return Some(self.bias.wrapping_add(number(symbol, 8, 8)) == resolver);
            }
            let version = versions.chunks_exact(2).nth(index).map(|it| number(it, 0, 2) & 0x7fff);
            let version = needed.iter().find(|it| Some(it.0) == version);
            let version = version.map(|it| string(&strings, it.1));
            Some(names.iter().any(|wanted| {
                let mut parts = wanted.split('@').map(str::as_bytes);
                parts.next() == Some(name) && parts.next().zip(version).is_none_or(|(a, b)| a == b)
            }))
        };
        bindings.retain(|&(_, index)| is_named(index) == Some(true));
        Ok(bindings.into_iter().map(|(slot, _)| self.bias.wrapping_add(slot)).collect())
    }

    /// The number of each version that the file asks of others, and where its name is.
    fn needed_versions(&self) -> io::Result<Vec<(u64, u64)>> {
        let following = |at: u64, entry: &[u8], field| {
            Some(number(entry, field, 4)).filter(|&step| step != 0).map(|it| at.wrapping_add(it))
        };
        let mut needed = Vec::new();
        let mut files = std::iter::repeat_n((), MAX_VERSIONS);
        let mut next_file = self.address(NEEDED_VERSIONS);
        while let Some((at, ())) = next_file.zip(files.next()) {
            let file = self.process.read(at, 16)?;
            next_file = following(at, &file, 12);
            let mut next_version = following(at, &file, 8);
            while let Some(at) = next_version.filter(|_| needed.len() < MAX_VERSIONS) {
                let version = self.process.read(at, 16)?;
                needed.push((number(&version, 6, 2), number(&version, 8, 4)));
                next_version = following(at, &version, 12);
            }
        }
        Ok(needed)
    }
}
