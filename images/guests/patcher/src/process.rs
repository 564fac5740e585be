//! A process as `/proc` shows it. Its memory is not trusted to make sense.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rekindle_patch::resident::PAGE;

const KERNEL_THREAD: u64 = 0x0020_0000;
const LOAD: u64 = 1;
const NOTE: u64 = 4;
/// The end of a build ID's note, before the ID: its type and its owner.
const BUILD_ID_NOTE: &[u8] = b"\x03\0\0\0GNU\0";

/// It changes when the process loads a library or runs another program.
#[derive(Clone, Copy, PartialEq)]
pub struct MapsStamp {
    /// When it started, and where its code and its stack are.
    pub program: [u64; 3],
    size: u64,
}

pub fn numbers_in(folder: &str) -> io::Result<BTreeSet<i32>> {
    let entries = fs::read_dir(folder)?.flatten();
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}

/// But for this one.
pub fn all() -> io::Result<BTreeSet<i32>> {
    let mut all = numbers_in("/proc")?;
    all.remove(&(std::process::id() as i32));
    Ok(all)
}

fn read_text(path: String) -> io::Result<String> {
    fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

/// The fields of `stat` from the third on.
fn stat(folder: &str) -> io::Result<Vec<String>> {
    let text = read_text(format!("{folder}/stat"))?;
    let (_, fields) = text.rsplit_once(") ").ok_or(io::ErrorKind::NotFound)?;
    Ok(fields.split(' ').map(str::to_owned).collect())
}

/// A process whose first thread has ended shows its memory only through another.
fn living_thread(pid: i32) -> io::Result<(String, Vec<String>)> {
    let living = |folder: String| {
        stat(&folder).ok().filter(|fields| !matches!(&*fields[0], "Z" | "X")).map(|it| (folder, it))
    };
    let other = || {
        let threads = numbers_in(&format!("/proc/{pid}/task")).ok()?;
        threads.into_iter().find_map(|thread| living(format!("/proc/{pid}/task/{thread}")))
    };
    living(format!("/proc/{pid}")).or_else(other).ok_or(io::ErrorKind::NotFound.into())
}

pub fn has_ended(pid: i32, thread: i32) -> bool {
    !stat(&format!("/proc/{pid}/task/{thread}")).is_ok_and(|it| !matches!(&*it[0], "Z" | "X"))
}

/// `None` for a thread of the kernel's.
pub fn stamp(pid: i32) -> io::Result<Option<MapsStamp>> {
    let (_, fields) = living_thread(pid)?;
    let field = |number: usize| fields.get(number - 3).and_then(|it| it.parse().ok()).unwrap_or(0);
    let stamp = MapsStamp { program: [field(22), field(26), field(28)], size: field(23) };
    match stamp.size {
        _ if field(9) & KERNEL_THREAD != 0 => Ok(None),
        0 => Err(io::ErrorKind::NotFound.into()),
        _ => Ok(Some(stamp)),
    }
}

pub struct Mapping {
    pub range: Range<u64>,
    pub is_code: bool,
    pub starts_a_file: bool,
    pub name: String,
}

/// A program or a library in a process.
pub struct Loaded {
    /// How far it is from its linked addresses.
    pub bias: u64,
    pub segments: Vec<Segment>,
}

pub struct Segment {
    pub kind: u64,
    pub address: u64,
    pub size: u64,
}

/// A little-endian field, which must lie within `bytes`.
pub fn number(bytes: &[u8], at: usize, size: usize) -> u64 {
    bytes[at..at + size].iter().rev().fold(0, |all, &byte| all << 8 | u64::from(byte))
}

pub struct Process {
    pub pid: i32,
    pub mappings: Vec<Mapping>,
    folder: String,
    memory: File,
}

impl Process {
    pub fn open(pid: i32) -> io::Result<Self> {
        let (folder, _) = living_thread(pid)?;
        let memory = File::options().read(true).write(true).open(format!("{folder}/mem"))?;
        let mapping = |line: &str| {
            let fields: Vec<_> = line.split_whitespace().collect();
            let [range, access, offset, _, inode, ..] = fields[..] else { return None };
            let (start, end) = range.split_once('-')?;
            let number = |text| u64::from_str_radix(text, 16).ok();
            let name = (*fields.get(5).unwrap_or(&"")).to_owned();
            // Reading a device's memory may have effects.
            let is_file = inode != "0" && access.ends_with('p') && !name.starts_with("/dev/");
            Some(Mapping {
                range: number(start)?..number(end)?,
                is_code: access.contains('x'),
                starts_a_file: is_file && number(offset)? == 0,
                name,
            })
        };
        let mappings = read_text(format!("{folder}/maps"))?.lines().filter_map(mapping).collect();
        Ok(Self { pid, mappings, folder, memory })
    }

    pub fn read(&self, address: u64, size: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; size];
        self.memory.read_exact_at(&mut bytes, address).map(|()| bytes)
    }

    /// Even where the process itself may not write. The file that it runs is not changed.
    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.memory.write_all_at(bytes, address)
    }

    pub fn mapping_at(&self, address: u64) -> Option<&Mapping> {
        self.mappings.iter().find(|it| it.range.contains(&address))
    }

    pub fn is_code(&self, address: u64) -> bool {
        self.mapping_at(address).is_some_and(|it| it.is_code)
    }

    pub fn has_seccomp(&self, thread: i32) -> io::Result<bool> {
        let status = read_text(format!("/proc/{}/task/{thread}/status", self.pid))?;
        Ok(status.lines().any(|line| line.starts_with("Seccomp:") && !line.ends_with('0')))
    }

    /// Whether it still runs the program that it did when it was opened.
    pub fn is_current(&self) -> bool {
        let first = self.mappings.iter().find(|it| it.is_code && it.name != "[vsyscall]");
        first.is_some_and(|it| self.read(it.range.start, 1).is_ok()) && stat(&self.folder).is_ok()
    }

    pub fn loaded_files(&self) -> impl Iterator<Item = Loaded> {
        let runs =
            |start: &Mapping| self.mappings.iter().any(|it| it.is_code && it.name == start.name);
        let starts = self.mappings.iter().filter(move |it| it.starts_a_file && runs(it));
        starts.filter_map(|mapping| self.loaded_at(mapping.range.start))
    }

    fn loaded_at(&self, start: u64) -> Option<Loaded> {
        let head =
            self.read(start, PAGE as usize).ok().filter(|it| it.starts_with(b"\x7fELF\x02"))?;
        let table = head.get(number(&head, 32, 8) as usize..)?.chunks_exact(56);
        let segments = Vec::from_iter(table.take(number(&head, 56, 2) as usize).map(|it| {
            Segment { kind: number(it, 0, 4), address: number(it, 16, 8), size: number(it, 32, 8) }
        }));
        let first = segments.iter().find(|it| it.kind == LOAD)?;
        Some(Loaded { bias: start.wrapping_sub(first.address / PAGE * PAGE), segments })
    }

    /// The bias of each loaded copy of that build.
    pub fn copies_of(&self, build_id: &[u8]) -> Vec<u64> {
        let note = [&(build_id.len() as u32).to_le_bytes(), BUILD_ID_NOTE, build_id].concat();
        let has_note = |Loaded { bias, segments }: &Loaded| {
            let mut notes = segments.iter().filter(|it| it.kind == NOTE).filter_map(|it| {
                self.read(bias.wrapping_add(it.address), it.size.min(PAGE) as usize).ok()
            });
            notes.any(|notes| notes.windows(note.len()).any(|it| it == note))
        };
        self.loaded_files().filter(has_note).map(|loaded| loaded.bias).collect()
    }
}
