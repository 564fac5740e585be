//! Turns a folder into ext4, with `mke2fs` and `debugfs`.
//!
//! The same files give the same disk: whatever those tools would take from the clock or from
//! chance is fixed. Owners, modes, extended attributes and modification times are kept.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rekindle_format::{BLOCK_BYTES, Digest, Geometry, SecretKey};

use super::{Disk, ext4};
use crate::{BuildError, PublishOptions};

/// Stands for "now" in the file system, in seconds since 1970.
const FIXED_TIME: u64 = 1_000_000_000;
/// Added to a quarter of the contents: room for the journal, the inodes and the guest.
const SPARE_BYTES: u64 = 64 << 20;
const BYTES_PER_INODE: u64 = 16 << 10;
/// Inodes up to this one are the file system's own, and `lost+found`.
const LAST_BUILT_IN_INODE: u32 = 11;

pub(crate) struct Folder {
    path: PathBuf,
    size: u64,
    /// The size that would be chosen if none were asked for.
    ample_size: u64,
    inodes: u64,
    uuid: String,
}

impl Folder {
    pub fn survey(options: &PublishOptions, key: &SecretKey) -> Result<Self, String> {
        let path = options.source.canonicalize().map_err(|why| why.to_string())?;
        let repo = std::path::absolute(&options.repo).map_err(|why| why.to_string())?;
        let nearest = repo.ancestors().find_map(|folder| folder.canonicalize().ok());
        if nearest.is_some_and(|repo| repo.starts_with(&path)) {
            return Err("the repository lies inside it; put it elsewhere".to_owned());
        }
        let (bytes, inodes) = measure(&path, key.to_pem().as_bytes())?;
        let ample_size = (bytes + bytes / 4 + SPARE_BYTES).next_multiple_of(1 << 20);
        let size = options.size.unwrap_or(ample_size);
        Geometry::new(size).map_err(|why| why.to_string())?;
        let inodes = (inodes + inodes / 4 + 16).max(size / BYTES_PER_INODE);
        // Checksums in the metadata depend on it, so it stays the same from version to version.
        let hex = Digest::of(options.name.as_str().as_bytes()).to_string();
        let uuid = [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &hex[part]).join("-");
        Ok(Self { path, size, ample_size, inodes, uuid })
    }

    pub fn make_disk(&self, image: &Path) -> Result<Disk, BuildError> {
        let refuse = |why| BuildError::bad_source(&self.path, why);
        let cannot_write = |why: io::Error| refuse(format!("cannot write {image:?}: {why}"));
        // A relative path could pass for an option.
        let image = &std::path::absolute(image).map_err(cannot_write)?;
        File::create(image).and_then(|file| file.set_len(self.size)).map_err(cannot_write)?;

        let extended = format!(
            "hash_seed={},root_owner=0:0,lazy_itable_init=1,lazy_journal_init=1",
            self.uuid
        );
        let mut mke2fs = tool("mke2fs");
        mke2fs.args(["-q", "-F", "-t", "ext4", "-b", "4096", "-I", "256", "-m", "0"]);
        mke2fs.args(["-N", &self.inodes.to_string(), "-U", &self.uuid, "-E", &extended]);
        run(mke2fs.arg("-d").arg(&self.path).arg(image)).map_err(|why| {
            match self.size < self.ample_size {
                true => refuse(format!("{why}; --size {}M has room", self.ample_size >> 20)),
                false => refuse(why),
            }
        })?;

        let used = ext4::used_inodes(&Disk::open(image)?).map_err(|why| refuse(why.to_string()))?;
        let script = image.with_extension("debugfs");
        write_script(&script, used).map_err(cannot_write)?;
        run(tool("debugfs").arg("-w").arg("-f").arg(&script).arg(image)).map_err(refuse)?;
        Disk::open(image)
    }
}

/// The most bytes that the folder's contents can take in ext4, and how many inodes.
fn measure(root: &Path, secret: &[u8]) -> Result<(u64, u64), String> {
    let unreadable = |path: &Path, why: io::Error| format!("cannot read {path:?}: {why}");
    let (mut bytes, mut inodes) = (0_u64, 0);
    let mut linked = HashSet::new();
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(&folder).map_err(|why| unreadable(&folder, why))? {
            let entry = entry.map_err(|why| unreadable(&folder, why))?;
            let path = entry.path();
            let metadata = entry.metadata().map_err(|why| unreadable(&path, why))?;
            // Blocks of a folder can be half empty.
            bytes += 2 * (12 + entry.file_name().len() as u64);
            if metadata.nlink() > 1
                && !linked.insert((metadata.dev(), metadata.ino()))
                && !metadata.is_dir()
            {
                continue;
            }
            let length = if metadata.is_file() { metadata.len() } else { BLOCK_BYTES };
            if metadata.is_dir() {
                folders.push(path);
            } else if length == secret.len() as u64
                && fs::read(&path).is_ok_and(|text| text == secret)
            {
                return Err(format!("{path:?} is the secret key; move it out of the folder"));
            }
            // One more block holds the inode, its extended attributes and its extent tree.
            bytes += (length.div_ceil(BLOCK_BYTES) + 1) * BLOCK_BYTES;
            inodes += 1;
            Geometry::new(bytes).map_err(|_| "it holds more than 1 TiB".to_owned())?;
        }
    }
    Ok((bytes, inodes))
}

/// `mke2fs` copies the times of access and of change, which differ between two copies of a folder,
/// and after each read of one. It hands out inodes in order, from the first.
fn write_script(path: &Path, used_inodes: u32) -> io::Result<()> {
    let mut script = BufWriter::new(File::create(path)?);
    for inode in [2].into_iter().chain(LAST_BUILT_IN_INODE..=used_inodes) {
        for field in ["atime", "ctime"] {
            writeln!(script, "set_inode_field <{inode}> {field} @{FIXED_TIME}")?;
        }
    }
    // This counts the tools' own writes, which vary with the file system under the image.
    writeln!(script, "set_super_value kbytes_written 0")?;
    script.flush()
}

fn tool(name: &str) -> Command {
    // Debian keeps these off the path of users other than root.
    let mut path = std::env::var_os("PATH").unwrap_or_else(|| OsString::from("/usr/bin"));
    path.push(":/usr/sbin:/sbin");
    let mut command = Command::new(name);
    command.env("PATH", path).env("LC_ALL", "C").env_remove("SOURCE_DATE_EPOCH");
    command.env("E2FSPROGS_FAKE_TIME", FIXED_TIME.to_string());
    command.stdin(Stdio::null()).stdout(Stdio::null());
    command
}

fn run(command: &mut Command) -> Result<(), String> {
    let name = command.get_program().to_string_lossy().into_owned();
    let output = command.output().map_err(|why| match why.kind() {
        ErrorKind::NotFound => format!("{name} is missing; install e2fsprogs"),
        _ => format!("cannot run {name}: {why}"),
    })?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    // debugfs exits with 0 whatever happens, but says nothing after its banner unless it fails.
    let is_debugfs = name == "debugfs";
    let said: Vec<_> =
        stderr.lines().skip(is_debugfs.into()).flat_map(str::split_whitespace).take(60).collect();
    match output.status.success() && (said.is_empty() || !is_debugfs) {
        true => Ok(()),
        false if said.is_empty() => Err(format!("{name} failed ({})", output.status)),
        false => Err(format!("{name} failed: {}", said.join(" "))),
    }
}
