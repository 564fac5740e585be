//! Reads tar archives: v7, ustar, GNU, star, Solaris and pax.
//!
//! The `tar` crate does not serve here. It reads an extended header of any size into memory, and
//! ends a pax record at a line feed, which a binary value such as a capability may hold.

mod fields;
mod sparse;

use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom};

pub(crate) use self::fields::cut_short;
use self::fields::{
    Header, RECORD, Records, damaged, field, number, pax_records, record, text, time,
};
pub(crate) use self::sparse::{Contents, SparseMap};
use super::{about, invalid};
use crate::ext4::{MAX_BYTES, Time};

/// For all extended headers of one member.
const MAX_EXTENSIONS: u64 = 1 << 20;
const MAX_PATH: usize = 4096;
/// Those that a global header can set.
const GLOBAL_KEYS: [&str; 5] = ["gid", "linkpath", "mtime", "path", "uid"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Type {
    File,
    HardLink,
    Symlink,
    CharDevice,
    BlockDevice,
    Folder,
    Fifo,
}

pub(crate) struct Member {
    pub path: Vec<u8>,
    pub kind: Type,
    /// The target of a link.
    pub link: Vec<u8>,
    /// Empty for all but a file.
    pub map: SparseMap,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub modified: Time,
    pub device: (u32, u32),
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
}

/// Whether the data that starts with `head` is a tar archive.
pub fn is_tar(head: &[u8]) -> bool {
    head.first_chunk::<RECORD>().is_some_and(|header| {
        let sum = |value: fn(u8) -> i64| {
            let blanked = header[..148].iter().chain(&[b' '; 8]).chain(&header[156..]);
            blanked.map(|&byte| value(byte)).sum::<i64>()
        };
        // Some old writers summed signed bytes.
        let sums = [sum(i64::from), sum(|byte| byte.cast_signed().into())];
        number(&header[148..156]).is_some_and(|stored| stored > 0 && sums.contains(&stored))
    })
}

/// Reading from it gives the stored bytes of the member that `next` has returned.
pub(crate) struct Archive<R> {
    data: io::Take<R>,
    padding: u64,
    has_end_mark: bool,
    /// `None` if global headers are ignored, as container runtimes do.
    global: Option<Records>,
}

impl<R: Read> Archive<R> {
    /// Reads as `tar` does.
    pub fn new(data: R) -> Self {
        Self { global: Some(Records::new()), ..Self::of_layer(data) }
    }

    pub fn of_layer(data: R) -> Self {
        Self { data: data.take(0), padding: 0, has_end_mark: false, global: None }
    }

    /// After the last member, tells whether an end mark follows. Without one, an archive that was
    /// cut between two members looks whole.
    pub fn finish(mut self) -> io::Result<bool> {
        // One block of zeros with more after it is a header that was wiped.
        let next = crate::files::head(self.data.get_mut(), RECORD as u64)?;
        if next.iter().all(|&byte| byte == 0) { Ok(self.has_end_mark) } else { Err(damaged()) }
    }

    pub fn next(&mut self) -> io::Result<Option<Member>> {
        let mut extensions = Extensions::default();
        let mut budget = MAX_EXTENSIONS;
        while let Some(header) = self.header()? {
            let flag = header[156];
            if !b"xXgLKVNAE".contains(&flag) {
                let global = self.global.as_ref();
                let member = member(&header, &extensions, global.unwrap_or(&Records::new()))?;
                let path = String::from_utf8_lossy(&member.path);
                let map = self.start_data(&header, member.kind, &extensions.records);
                let map = map.map_err(about(format_args!("{path:?}")))?;
                return Ok(Some(Member { map, ..member }));
            }
            let size = field(&header[124..136], None)?;
            let cost = u64::saturating_add(size, RECORD as u64);
            budget = budget.checked_sub(cost).ok_or_else(|| invalid("a header is over 1 MiB"))?;
            self.expect(size);
            let mut bytes = vec![0; size as usize];
            self.read_exact(&mut bytes)?;
            match (flag, &mut self.global) {
                (b'x' | b'X', _) => extensions.records = pax_records(&bytes).ok_or_else(damaged)?,
                (b'g', Some(global)) => *global = global_records(&bytes).ok_or_else(damaged)?,
                (b'L', _) => extensions.long_path = Some(bytes),
                (b'K', _) => extensions.long_link = Some(bytes),
                // A volume's label, GNU's old list of renames, or Solaris's ACLs and attributes.
                _ => {}
            }
        }
        let Extensions { records, long_path, long_link } = extensions;
        if records.is_empty() && long_path.or(long_link).is_none() {
            return Ok(None);
        }
        Err(cut_short())
    }

    /// Reads up to the member's first stored byte.
    fn start_data(
        &mut self,
        header: &Header,
        kind: Type,
        records: &Records,
    ) -> io::Result<SparseMap> {
        // No data follows the other types, whatever their size says.
        let has_data = kind == Type::File || matches!(header[156], b'0' | b'7' | b'D');
        let stored = if has_data { field(&header[124..136], record(records, "size"))? } else { 0 };
        if stored > MAX_BYTES {
            return Err(invalid("it is larger than 1 TiB"));
        }
        self.expect(stored);
        let map = match header[156] {
            _ if kind != Type::File => return Ok(SparseMap::default()),
            b'S' => SparseMap::of_header(header, self.data.get_mut())?,
            _ => SparseMap::of_records(records, self)?.unwrap_or_else(|| SparseMap::dense(stored)),
        };
        if map.stored_bytes() == self.data.limit() { Ok(map) } else { Err(damaged()) }
    }

    fn expect(&mut self, size: u64) {
        self.data.set_limit(size);
        self.padding = size.next_multiple_of(RECORD as u64) - size;
    }

    fn header(&mut self) -> io::Result<Option<Header>> {
        io::copy(self, &mut io::sink())?;
        // Some builders end a layer right after its last member's data.
        let padding = std::mem::take(&mut self.padding);
        let mut bytes = Vec::with_capacity(2 * RECORD);
        self.data.get_mut().take(padding + RECORD as u64).read_to_end(&mut bytes)?;
        let bytes = bytes.get(padding as usize..).unwrap_or_default();
        if bytes.is_empty() {
            return Ok(None);
        }
        let header: Header = bytes.try_into().map_err(|_| cut_short())?;
        self.has_end_mark = header == [0; RECORD];
        match self.has_end_mark {
            true => Ok(None),
            false if is_tar(&header) => Ok(Some(header)),
            false => Err(damaged()),
        }
    }
}

impl<R: Read + Seek> Archive<R> {
    /// Moves past the member's data without reading it, and returns where that starts.
    pub fn skip(&mut self) -> io::Result<u64> {
        let size = self.data.limit();
        self.data.set_limit(0);
        Ok(self.data.get_mut().seek(SeekFrom::Current(size.cast_signed()))? - size)
    }
}

impl<R: Read> Read for Archive<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.data.read(buffer)? {
            0 if self.data.limit() > 0 && !buffer.is_empty() => Err(cut_short()),
            count => Ok(count),
        }
    }
}

/// The extended headers that stand before a member.
#[derive(Default)]
struct Extensions {
    records: Records,
    long_path: Option<Vec<u8>>,
    long_link: Option<Vec<u8>>,
}

/// Without its map. `global` are the records that hold for all members.
fn member(header: &Header, extensions: &Extensions, global: &Records) -> io::Result<Member> {
    let Extensions { records, long_path, long_link } = extensions;
    // Even an empty record of the member's takes the place of a global one.
    let is_own = |key: &str| records.iter().any(|(name, _)| name == key.as_bytes());
    let extended = |key| record(if is_own(key) { records } else { global }, key);
    let named = extended("GNU.sparse.name").or(extended("path")).or(long_path.as_deref());
    // GNU keeps other things where ustar has the prefix.
    let path = match (named, &header[257..263], text(&header[345..500])) {
        (Some(path), ..) => text(path).to_vec(),
        (None, b"ustar\0", prefix @ [_, ..]) => [prefix, b"/", text(&header[..100])].concat(),
        _ => text(&header[..100]).to_vec(),
    };
    let link = extended("linkpath").or(long_link.as_deref()).unwrap_or(&header[157..257]);
    let link = text(link).to_vec();
    if path.len().max(link.len()) > MAX_PATH {
        return Err(invalid("a path in the archive is longer than 4096 bytes"));
    }
    let kind = match header[156] {
        b'1' => Type::HardLink,
        b'2' => Type::Symlink,
        b'3' => Type::CharDevice,
        b'4' => Type::BlockDevice,
        // The second is from an incremental archive.
        b'5' | b'D' => Type::Folder,
        b'6' => Type::Fifo,
        b'M' | b'I' => {
            let path = String::from_utf8_lossy(&path);
            return Err(invalid(format!("the data of {path:?} is in another archive or volume")));
        }
        _ if path.ends_with(b"/") => Type::Folder,
        // POSIX has a type that is unknown read as a file.
        _ => Type::File,
    };
    let device = match kind {
        Type::CharDevice | Type::BlockDevice => {
            (field(&header[329..337], None)?, field(&header[337..345], None)?)
        }
        _ => (0, 0),
    };
    let modified = match extended("mtime") {
        Some(decimal) => time(decimal).ok_or_else(damaged)?,
        None => Time { seconds: field(&header[136..148], None)?, nanoseconds: 0 },
    };
    let mode = field(&header[100..108], None)?;
    let uid = field(&header[108..116], extended("uid"))?;
    let gid = field(&header[116..124], extended("gid"))?;
    let xattr = |(key, value): &(Vec<u8>, Vec<u8>)| {
        Some((key.strip_prefix(b"SCHILY.xattr.")?.to_vec(), value.clone()))
    };
    let xattrs = records.iter().filter_map(xattr).collect();
    let map = SparseMap::default();
    Ok(Member { path, kind, link, map, mode, uid, gid, modified, device, xattrs })
}

/// Only a few short ones are kept, since each member looks through them.
fn global_records(bytes: &[u8]) -> Option<Records> {
    let records = pax_records(bytes)?;
    let kept = GLOBAL_KEYS.iter().filter_map(|key| Some((*key, record(&records, key)?)));
    kept.map(|(key, value)| (value.len() <= MAX_PATH).then(|| (key.into(), value.into()))).collect()
}
