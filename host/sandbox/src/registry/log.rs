//! A VM's output on disk: numbered files of frames, of which the last two are kept.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::thread;
use std::time::Duration;

use rekindle_agent::protocol::{HEADER_BYTES, Kind, read_frame, write_frame};
use serde::Deserialize;

use crate::folder::Folder;
use crate::output::Stream;

const FILE_BYTES: u64 = 4 << 20;
const PREFIX: &str = "log.";
const LOOK_EVERY: Duration = Duration::from_millis(50);
const KINDS: [(Stream, Kind); 3] = [
    (Stream::Stdout, Kind::Output),
    (Stream::Stderr, Kind::Errors),
    (Stream::Monitor, Kind::Message),
];

fn path(folder: &Folder, number: u64) -> std::path::PathBuf {
    folder.path(&format!("{PREFIX}{number}"))
}

pub struct LogWriter {
    folder: Folder,
    /// Of the current file, which is made on the first write.
    number: u64,
    file: Option<File>,
    size: u64,
}

impl LogWriter {
    pub fn new(folder: Folder) -> Self {
        Self { folder, number: 0, file: None, size: FILE_BYTES }
    }

    /// What a full disk has no room for is left out, and the rest stays readable.
    pub fn write(&mut self, stream: Stream, data: &[u8]) {
        let length = (HEADER_BYTES + data.len()) as u64;
        if self.size + length > FILE_BYTES {
            self.number.checked_sub(1).map(|oldest| fs::remove_file(path(&self.folder, oldest)));
            let next =
                File::options().append(true).create(true).open(path(&self.folder, self.number + 1));
            let Ok(next) = next else { return };
            (self.number, self.file, self.size) = (self.number + 1, Some(next), 0);
        }
        let kind = KINDS.iter().find(|(own, _)| *own == stream);
        let (Some(file), Some((_, kind))) = (&self.file, kind) else { return };
        match write_frame(file, *kind, data) {
            Ok(()) => self.size += length,
            Err(_) => drop(file.set_len(self.size)),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct LogQuery {
    /// Goes on until the VM has ended.
    pub follow: bool,
    /// Starts this many lines before the end.
    pub tail: Option<usize>,
    /// By default, both of the program's.
    pub stream: Option<Stream>,
}

type Entries = Vec<(Stream, Vec<u8>)>;

#[derive(Default)]
struct LogReader {
    number: u64,
    file: Option<File>,
    /// The start of a frame that is still being written.
    unread: Vec<u8>,
}

impl LogReader {
    /// All that is new. A reader that falls more than a file behind skips what is gone.
    fn read(&mut self, folder: &Folder, query: LogQuery) -> io::Result<Entries> {
        let number = |it: fs::DirEntry| it.file_name().to_str()?.strip_prefix(PREFIX)?.parse().ok();
        // Listed first, so that every file before a later one is complete when it is read.
        let files = fs::read_dir(folder.path("."))?.flatten().filter_map(number);
        let mut later = Vec::from_iter(files.filter(|number| *number > self.number));
        later.sort_unstable();
        let opened = Vec::from_iter(later.into_iter().map(|it| (it, File::open(path(folder, it)))));
        let mut entries = Vec::new();
        self.read_file(&mut entries)?;
        for (number, file) in opened {
            *self = Self { number, file: file.ok(), unread: Vec::new() };
            self.read_file(&mut entries)?;
        }
        entries
            .retain(|(it, _)| query.stream.map_or(*it != Stream::Monitor, |wanted| *it == wanted));
        Ok(entries)
    }

    fn read_file(&mut self, entries: &mut Entries) -> io::Result<()> {
        self.file
            .as_ref()
            .map(|file| file.take(2 * FILE_BYTES).read_to_end(&mut self.unread))
            .transpose()?;
        let mut rest = &self.unread[..];
        let mut data = Vec::new();
        loop {
            let mut after = rest;
            let kind = match read_frame(&mut after, &mut data) {
                Err(why) if why.kind() == ErrorKind::UnexpectedEof => break,
                kind => kind?,
            };
            rest = after;
            let Some(&(stream, _)) = KINDS.iter().find(|(_, own)| *own == kind) else { continue };
            match entries.last_mut().filter(|(last, _)| *last == stream) {
                Some((_, last)) => last.extend(&data),
                None => entries.push((stream, data.clone())),
            }
        }
        self.unread = rest.to_vec();
        Ok(())
    }
}

/// `goes_on` says whether more may come, and is still wanted.
pub fn read(
    folder: &Folder,
    query: LogQuery,
    goes_on: impl Fn() -> bool,
    mut output: impl FnMut(Stream, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut reader = LogReader::default();
    let mut tail = query.tail;
    loop {
        let is_last = !query.follow || !goes_on();
        let mut entries = reader.read(folder, query)?;
        tail.take().inspect(|lines| keep_last_lines(&mut entries, *lines));
        entries.iter().try_for_each(|(stream, data)| output(*stream, data))?;
        if is_last {
            return Ok(());
        }
        thread::sleep(if entries.is_empty() { LOOK_EVERY } else { LOOK_EVERY / 50 });
    }
}

fn keep_last_lines(entries: &mut Entries, lines: usize) {
    let bytes = entries.iter().enumerate().flat_map(|(index, (_, data))| {
        data.iter().enumerate().map(move |(at, byte)| (index, at, *byte))
    });
    // The last byte ends a line, whatever it is.
    let ends = bytes.rev().enumerate().filter(|(back, (.., byte))| *back == 0 || *byte == b'\n');
    if let Some((index, at, _)) = ends.map(|(_, place)| place).nth(lines) {
        entries[index].1.drain(..=at);
        entries.drain(..index);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};

    use super::*;

    fn collect(folder: &Folder, query: LogQuery, goes_on: impl Fn() -> bool) -> String {
        let mut all = Vec::new();
        read(folder, query, goes_on, |_, data| io::Write::write_all(&mut all, data)).unwrap();
        String::from_utf8(all).unwrap()
    }

    #[test]
    fn streams_stay_apart_and_a_tail_counts_lines() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = Folder::open(scratch.path()).unwrap();
        let mut log = LogWriter::new(folder.clone());
        log.write(Stream::Stdout, b"a\nb");
        log.write(Stream::Monitor, b"log\n");
        log.write(Stream::Stderr, b"c\nd\n");
        for (stream, tail, expected) in [
            (None, None, "a\nbc\nd\n"),
            (None, Some(0), ""),
            (None, Some(2), "bc\nd\n"),
            (None, Some(9), "a\nbc\nd\n"),
            (Some(Stream::Stdout), Some(1), "b"),
            (Some(Stream::Monitor), None, "log\n"),
        ] {
            assert_eq!(
                collect(&folder, LogQuery { follow: false, tail, stream }, || true),
                expected
            );
        }
    }

    #[test]
    fn the_log_is_bounded_and_a_follower_misses_nothing() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = Folder::open(scratch.path()).unwrap();
        let log = RefCell::new(LogWriter::new(folder.clone()));
        let piece = |number: usize| format!("{number:03}").repeat(400_000);
        let written = Cell::new(0);
        let write = || {
            let number = written.replace(written.get() + 1);
            log.borrow_mut().write(Stream::Stdout, piece(number).as_bytes());
            number < 19
        };
        let all = String::from_iter((0..20).map(piece));
        assert!(collect(&folder, LogQuery { follow: true, ..LogQuery::default() }, write) == all);
        let kept = collect(&folder, LogQuery::default(), || true);
        assert!(
            all.ends_with(&kept) && (FILE_BYTES..=2 * FILE_BYTES).contains(&(kept.len() as u64))
        );
    }
}
