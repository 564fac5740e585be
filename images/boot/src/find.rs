//! Looks for boot files where distributions put them. Only the publisher looks; it signs what it found.

use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;

use crate::loader_entry::LoaderEntry;
use crate::volume::Place;
use crate::{Disk, Error, FileSystemType, Volume};

/// The second is for a partition that is mounted at `/boot`.
const FOLDERS: [&str; 2] = ["/boot/", "/"];
/// Where distributions put the root on a btrfs whose default subvolume is the top level.
const SUBVOLUMES: [&str; 3] = ["/@", "/@rootfs", "/root"];
const MAX_LOADER_ENTRIES: usize = 64;
const KERNELS: [&str; 2] = ["vmlinuz", "vmlinux"];
/// What stands before and after the kernel's `-VERSION`.
const INITRDS: [(&str, &str); 5] = [
    ("initrd.img", ""),
    ("initramfs", ".img"),
    ("initramfs", ""),
    ("initrd", ".img"),
    ("initrd", ""),
];
const COMMAND_LINES: [&str; 2] = ["/etc/kernel/cmdline", "/usr/lib/kernel/cmdline"];
const MAX_TEXT_FILE: usize = 64 << 10;
const ROOT_MARKS: [&str; 3] = ["/etc/os-release", "/usr/lib/os-release", "/sbin/init"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BootFiles {
    /// The one that holds the kernel and the initrd.
    pub partition: Option<u32>,
    /// That partition's.
    pub file_system: Option<FileSystemType>,
    pub kernel: Option<String>,
    pub initrd: Option<String>,
    pub command_line: Option<String>,
    /// The UUID of the partition that holds the root file system.
    pub root_partition: Option<String>,
}

/// A file system that cannot be read is an error only if no other has a kernel.
pub fn find(disk: &Rc<dyn Disk>) -> Result<BootFiles, Error> {
    let mut places = Place::all(&**disk)?;
    // An EFI system partition often has a copy of the kernel, which may be older.
    places.sort_by_key(|place| place.kind == FileSystemType::Fat);
    let mut search = Search::default();
    let mut failure = None;
    for place in &places {
        let searched = place.open(disk).and_then(|volume| search.look_in(&volume, place));
        failure = failure.or(searched.err());
    }
    let Search { mut found, has_root, loader_options } = search;
    if !has_root {
        // The root is in LVM, LUKS or a subvolume, and only the initrd can find it.
        found.command_line = found.command_line.or(loader_options);
    }
    failure.filter(|_| found.kernel.is_none()).map_or(Ok(found), Err)
}

#[derive(Default)]
struct Search {
    found: BootFiles,
    has_root: bool,
    /// The command line in the kernel's loader entry.
    loader_options: Option<String>,
}

impl Search {
    fn look_in(&mut self, volume: &Volume, place: &Place) -> Result<(), Error> {
        let partition = place.partition.as_ref();
        let mut root = "";
        if place.kind == FileSystemType::Btrfs {
            for candidate in SUBVOLUMES.into_iter().chain([""]) {
                if is_root(volume, candidate)? {
                    root = candidate;
                }
            }
        }
        if self.found.kernel.is_none()
            && let Some(LoaderEntry { kernel, initrd, options }) = find_entry(volume, root)?
        {
            self.found.partition = partition.map(|it| it.number);
            self.found.file_system = Some(place.kind);
            self.found.kernel = Some(kernel);
            self.found.initrd = initrd;
            self.loader_options = options;
        }
        if !self.has_root && (partition.is_none() || is_root(volume, root)?) {
            self.found.command_line = find_command_line(volume, root)?;
            self.has_root = root.is_empty();
            self.found.root_partition = partition.map(|it| it.uuid.clone());
        }
        Ok(())
    }
}

fn is_root(volume: &Volume, root: &str) -> Result<bool, Error> {
    Ok(first_file(volume, ROOT_MARKS.map(|mark| format!("{root}{mark}")))?.is_some())
}

/// A kernel with a usual name, or else the one of the newest loader entry.
fn find_entry(volume: &Volume, root: &str) -> Result<Option<LoaderEntry>, Error> {
    let folders = FOLDERS.map(|folder| format!("{root}{folder}"));
    let mut entries = loader_entries(volume, &folders).into_iter();
    let Some(kernel) = find_kernel(volume, &folders)? else { return Ok(entries.next()) };
    let entry = entries.find(|entry| entry.kernel == kernel).unwrap_or_default();
    let initrd = find_initrd(volume, &kernel)?.or(entry.initrd);
    Ok(Some(LoaderEntry { kernel, initrd, options: entry.options }))
}

/// One without a version in its name, which is usually a link to the default; else the newest.
fn find_kernel(volume: &Volume, folders: &[String]) -> Result<Option<String>, Error> {
    let plain = folders.iter().flat_map(|folder| KERNELS.map(|name| format!("{folder}{name}")));
    let mut versioned = Vec::new();
    for folder in folders {
        let names = volume.names_in(folder)?.into_iter();
        versioned.extend(names.map(|name| format!("{folder}{name}")));
    }
    versioned.retain(|path| split(path).1.starts_with('-'));
    versioned.sort_by_cached_key(|path| (numbers(split(path).1), path.contains(KERNELS[0])));
    first_file(volume, plain.chain(versioned.into_iter().rev()))
}

/// Those whose files are there, the newest first. A boot loader skips the others too.
fn loader_entries(volume: &Volume, folders: &[String]) -> Vec<LoaderEntry> {
    let mut paths = Vec::new();
    for folder in folders {
        let entries = format!("{folder}loader/entries/");
        let names = volume.names_in(&entries).unwrap_or_default().into_iter();
        let names = names.filter(|name| name.ends_with(".conf"));
        paths.extend(names.map(|name| (folder, format!("{entries}{name}"))));
    }
    paths.sort_by_cached_key(|(_, path)| core::cmp::Reverse((numbers(path), path.clone())));
    let read = |(folder, path): &(&String, String)| {
        let entry = LoaderEntry::parse(read_text(volume, path).ok()?.lines())?;
        // Its paths may start at the file system's root, or at `/boot`.
        let resolve = |path: &str| first_file(volume, [path, &format!("{folder}{path}")]).ok()?;
        let initrd = match &entry.initrd {
            Some(path) => Some(resolve(path)?),
            None => None,
        };
        Some(LoaderEntry { kernel: resolve(&entry.kernel)?, initrd, options: entry.options })
    };
    paths.iter().take(MAX_LOADER_ENTRIES).filter_map(read).collect()
}

fn find_initrd(volume: &Volume, kernel: &str) -> Result<Option<String>, Error> {
    let (folder, version) = split(kernel);
    first_file(volume, INITRDS.map(|(before, after)| format!("{folder}{before}{version}{after}")))
}

fn read_text(volume: &Volume, path: &str) -> Result<String, Error> {
    let bytes = volume.read(path, MAX_TEXT_FILE)?;
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').into())
}

fn find_command_line(volume: &Volume, root: &str) -> Result<Option<String>, Error> {
    let paths = COMMAND_LINES.map(|path| format!("{root}{path}"));
    let Some(path) = first_file(volume, paths)? else { return Ok(None) };
    let text = read_text(volume, &path)?;
    let lines = text.lines().map(str::trim);
    let lines: Vec<_> = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
    Ok(Some(lines.join(" ")).filter(|line| !line.is_empty()))
}

fn first_file(
    volume: &Volume,
    paths: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<Option<String>, Error> {
    paths.into_iter().find_map(|path| volume.resolve(path.as_ref()).transpose()).transpose()
}

/// A path's folder, and what follows the word for a kernel in its name.
fn split(path: &str) -> (&str, &str) {
    let (folder, name) = path.split_at(path.rfind('/').map_or(0, |at| at + 1));
    (folder, KERNELS.iter().find_map(|word| name.strip_prefix(word)).unwrap_or_default())
}

fn numbers(version: &str) -> Vec<u64> {
    version.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect()
}
