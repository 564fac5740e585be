//! Looks for boot files where distributions put them. Only the publisher looks; it signs what it found.

use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;

use crate::{Disk, Error, Volume};

/// The second is for a partition that is mounted at `/boot`.
const FOLDERS: [&str; 2] = ["/boot/", "/"];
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
const MAX_COMMAND_LINE_FILE: usize = 64 << 10;
const ROOT_MARKS: [&str; 3] = ["/etc/os-release", "/usr/lib/os-release", "/sbin/init"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BootFiles {
    /// The one that holds the kernel and the initrd.
    pub partition: Option<u32>,
    pub kernel: Option<String>,
    pub initrd: Option<String>,
    pub command_line: Option<String>,
    /// The UUID of the partition that holds the root file system.
    pub root_partition: Option<String>,
}

/// Finds nothing on a disk that holds no ext4, bare or in a GPT partition.
pub fn find(disk: &Rc<dyn Disk>) -> Result<BootFiles, Error> {
    let mut found = BootFiles::default();
    let mut has_root = false;
    for (partition, offset) in Volume::locate_all(&**disk)? {
        let volume = Volume::at(disk.clone(), offset)?;
        let (number, uuid) = partition.map(|it| (it.number, it.uuid)).unzip();
        if found.kernel.is_none()
            && let Some(kernel) = find_kernel(&volume)?
        {
            found.initrd = find_initrd(&volume, &kernel)?;
            (found.kernel, found.partition) = (Some(kernel), number);
        }
        if !has_root && (uuid.is_none() || first_file(&volume, ROOT_MARKS)?.is_some()) {
            (found.command_line, found.root_partition) = (find_command_line(&volume)?, uuid);
            has_root = true;
        }
    }
    Ok(found)
}

/// One without a version in its name, which is usually a link to the default; else the newest.
fn find_kernel(volume: &Volume) -> Result<Option<String>, Error> {
    let plain = FOLDERS.iter().flat_map(|folder| KERNELS.map(|name| format!("{folder}{name}")));
    let mut versioned = Vec::new();
    for folder in FOLDERS {
        let names = volume.names_in(folder)?.into_iter();
        versioned.extend(names.map(|name| format!("{folder}{name}")));
    }
    versioned.retain(|path| split(path).1.starts_with('-'));
    versioned.sort_by_cached_key(|path| (numbers(split(path).1), path.contains(KERNELS[0])));
    first_file(volume, plain.chain(versioned.into_iter().rev()))
}

fn find_initrd(volume: &Volume, kernel: &str) -> Result<Option<String>, Error> {
    let (folder, version) = split(kernel);
    first_file(volume, INITRDS.map(|(before, after)| format!("{folder}{before}{version}{after}")))
}

fn find_command_line(volume: &Volume) -> Result<Option<String>, Error> {
    let Some(path) = first_file(volume, COMMAND_LINES)? else { return Ok(None) };
    let text = volume.read(&path, MAX_COMMAND_LINE_FILE)?;
    let text = String::from_utf8_lossy(&text);
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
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
