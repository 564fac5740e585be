//! Takes the disk out of an archive that is only its packaging: a cloud image's tar, an OVA, a
//! Vagrant box or a zip.
//!
//! Such an archive has a few plain files side by side, at its top or in one folder. Any other tar is
//! a root file system, even if a disk is among its files.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use rekindle_boot::{Superblock, read_mbr};
use zip::ZipArchive;

use super::format::Format;
use super::sparse_file::{CHUNK_BYTES, SparseFile, check_size, damaged};
use crate::container::clean;
use crate::container::tar::{Archive, Contents, SparseMap, Type};
use crate::files::head;

const MAX_MEMBERS: usize = 64;
/// As far as any superblock lies.
const HEAD_BYTES: u64 = 68 << 10;
const DISK_SUFFIXES: [&str; 7] = [".raw", ".img", ".qcow2", ".vmdk", ".vhd", ".vhdx", ".vdi"];
const PACKED_SUFFIXES: [&str; 5] = [".gz", ".zst", ".xz", ".bz2", ".lz4"];
/// A folder with such a name is part of a root file system, and no wrapper.
const ROOT_FOLDERS: [&str; 12] =
    ["app", "bin", "boot", "data", "etc", "home", "lib", "opt", "root", "srv", "usr", "var"];

/// `None` if the tar is a root file system. `wanted` names one of several disks.
pub(super) fn disk_in_tar(
    mut tar: &File,
    wanted: Option<&str>,
    scratch: &Path,
) -> io::Result<Option<File>> {
    tar.rewind()?;
    let mut archive = Archive::new(BufReader::new(tar));
    let mut listing = Listing::default();
    while let Some(member) = archive.next()? {
        let is_plain = matches!(member.kind, Type::File | Type::Folder);
        let place = (archive.skip()?, member.map);
        let size = place.1.size;
        if !is_plain
            || !listing.add(&member.path, (member.kind == Type::File).then_some(size), place)
        {
            return Ok(None);
        }
    }
    let chosen =
        listing.choose(wanted, |(offset, map)| head(contents(tar, *offset, map)?, HEAD_BYTES));
    let Some((offset, map)) = chosen? else { return Ok(None) };
    check_size(map.size)?;
    let mut data = contents(tar, offset, &map)?;
    let disk = SparseFile::new(scratch)?;
    let mut buffer = vec![0; CHUNK_BYTES];
    for extent in &map.extents {
        for offset in extent.clone().step_by(CHUNK_BYTES) {
            let chunk = &mut buffer[..(extent.end - offset).min(CHUNK_BYTES as u64) as usize];
            data.read_exact_at(offset, chunk)?;
            disk.write(offset, chunk)?;
        }
    }
    disk.finish(map.size).map(Some)
}

fn contents<'a>(
    mut tar: &'a File,
    offset: u64,
    map: &'a SparseMap,
) -> io::Result<Contents<'a, &'a File>> {
    tar.seek(SeekFrom::Start(offset))?;
    Ok(Contents::new(map, tar))
}

pub(super) fn disk_in_zip(zip: File, wanted: Option<&str>, scratch: &Path) -> io::Result<File> {
    let no_disk = || {
        io::Error::other(
            "it is a zip archive, and not of a disk; extract it, and publish the folder",
        )
    };
    let mut archive = ZipArchive::new(BufReader::new(zip)).map_err(damaged)?;
    let mut listing = Listing::default();
    for index in 0..archive.len() {
        let member = archive.by_index_raw(index).map_err(damaged)?;
        let size = (!member.is_dir()).then(|| member.size());
        if member.is_symlink() || !listing.add(member.name_raw(), size, (index, member.size())) {
            return Err(no_disk());
        }
    }
    let unreadable = |why| io::Error::other(format!("{why}; extract it, and publish the disk"));
    let chosen = listing.choose(wanted, |(index, _)| {
        head(archive.by_index(*index).map_err(unreadable)?, HEAD_BYTES).map_err(damaged)
    });
    let (index, size) = chosen?.ok_or_else(no_disk)?;
    check_size(size)?;
    SparseFile::of(archive.by_index(index).map_err(unreadable)?, scratch)
}

struct Member<T> {
    name: String,
    size: u64,
    /// Where the archive has it.
    place: T,
}

struct Listing<T> {
    /// The one that holds the files. It is empty for the top.
    folder: Option<Vec<u8>>,
    files: Vec<Member<T>>,
    count: usize,
}

impl<T> Default for Listing<T> {
    fn default() -> Self {
        Self { folder: None, files: Vec::new(), count: 0 }
    }
}

impl<T> Listing<T> {
    /// A folder has no `size`. Returns whether the archive may still be a disk's packaging.
    fn add(&mut self, path: &[u8], size: Option<u64>, place: T) -> bool {
        self.count += 1;
        let mut names = clean(path);
        // macOS adds those, for attributes.
        let is_noise = |name: &&[u8]| name.starts_with(b"._") || *name == b"__MACOSX";
        if names.is_empty() || names.iter().any(is_noise) {
            return self.count <= MAX_MEMBERS;
        }
        if let Some(size) = size {
            let name = String::from_utf8_lossy(names.pop().unwrap_or_default()).into_owned();
            self.files.push(Member { name, size, place });
        }
        let folder = names.concat();
        self.count <= MAX_MEMBERS
            && names.len() <= 1
            && !ROOT_FOLDERS.iter().any(|name| name.as_bytes() == folder)
            && *self.folder.get_or_insert_with(|| folder.clone()) == folder
    }

    /// `None` if no file is a disk.
    fn choose(
        self,
        wanted: Option<&str>,
        mut head_of: impl FnMut(&T) -> io::Result<Vec<u8>>,
    ) -> io::Result<Option<T>> {
        let total = self.files.iter().fold(0, |sum: u64, file| sum.saturating_add(file.size));
        let mut disks = Vec::new();
        for file in self.files {
            if has_disk_suffix(&file.name) || starts_like_a_disk(head_of(&file.place)?) {
                disks.push(file);
            }
        }
        let names = Vec::from_iter(disks.iter().map(|disk| format!("{:?}", disk.name))).join(", ");
        if disks.is_empty() {
            return Ok(None);
        }
        disks.retain(|disk| wanted.is_none_or(|name| name == disk.name));
        let why = match (disks.pop(), disks.is_empty()) {
            (Some(disk), true) if wanted.is_some() || disk.size > total / 2 => {
                return Ok(Some(disk.place));
            }
            (Some(_), true) => {
                "it may be a disk's packaging, or a root file system, which you must extract"
            }
            (Some(_), false) => "it holds several disks",
            (None, _) => "it holds no disk of that name",
        };
        Err(io::Error::other(format!(
            "{why}; for a disk, add :NAME to its path, with one of: {names}"
        )))
    }
}

/// A disk that is blank, encrypted or compressed shows nothing at its start.
fn has_disk_suffix(name: &str) -> bool {
    let name = name.to_lowercase();
    let name = PACKED_SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(&name);
    DISK_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

fn starts_like_a_disk(head: Vec<u8>) -> bool {
    let is_virtual = matches!(Format::of(&head, &[]), Format::Virtual(_));
    let head = Head(head);
    is_virtual
        || Superblock::read(&head, 0).is_some_and(|found| found.size.is_some())
        || read_mbr(&head).is_ok_and(|mbr| mbr.is_protective || !mbr.partitions.is_empty())
}

/// The first bytes of a disk. The rest reads as zeros.
struct Head(Vec<u8>);

impl rekindle_boot::Disk for Head {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), String> {
        bytes.fill(0);
        let mut known = self.0.get(offset as usize..).unwrap_or_default();
        known.read(bytes).map(drop).map_err(|why| why.to_string())
    }
}
