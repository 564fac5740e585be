//! What a release needs for attestation: the witness as its first process, and a list of its files.

use std::io::Write;
use std::path::Path;
use std::rc::Rc;

use rekindle_boot::FileVisitor;
use rekindle_format::{Digest, FILES_STREAM, FileList, Hasher};

use super::cpio;
use crate::BuildError;
use crate::source::Disk;

const WITNESS: &str = "rekindle-witness";
/// With this template a measurement depends on a file's content alone. It must come first, since
/// naming the hash settles the template.
const IMA_ARGUMENTS: &str = "ima_template_fmt=d-ng ima_hash=sha256";
const DEFAULT_CMDLINE: &str = "console=ttyS0 reboot=k panic=1";
/// Files, folders and links.
const MAX_ENTRIES: usize = 2 * FileList::MAX_FILES;

#[derive(Default)]
struct FileHasher {
    list: FileList,
    hasher: Hasher,
}

impl FileVisitor for FileHasher {
    fn part(&mut self, bytes: &[u8]) {
        self.hasher.update(bytes);
    }

    fn end_of_file(&mut self) {
        self.list.0.insert(std::mem::take(&mut self.hasher).finish());
    }
}

/// Adds the witness to the initrd and the command line, and lists the files of the initrd and the disk.
pub(super) fn prepare(
    witness: &[u8],
    initrd: Option<&mut Vec<u8>>,
    cmdline: &mut Option<String>,
    disk: &Rc<dyn rekindle_boot::Disk>,
) -> Result<FileList, BuildError> {
    let initrd = initrd.ok_or_else(|| refuse("it has no initrd; give --initrd"))?;
    let own = cmdline.as_deref().unwrap_or(DEFAULT_CMDLINE);
    let clashes = |word: &&str| {
        let word = word.trim_start_matches('"');
        ["rdinit=", "ima_", "ima-"].iter().any(|start| word.starts_with(start))
    };
    if let Some(word) = own.split_whitespace().find(clashes) {
        return Err(refuse(format!("leave {word} out of its command line")));
    }
    *cmdline = Some(format!("{IMA_ARGUMENTS} rdinit=/{WITNESS} {own}"));

    let mut files = FileHasher::default();
    let mut has_init = false;
    let listed = cpio::walk(initrd, &mut |name, data| {
        has_init |= matches!(name, b"init" | b"./init" | b"/init");
        files.list.0.extend(data.map(Digest::of));
    });
    listed.map_err(|why| refuse(format!("its initrd cannot be listed: {why}")))?;
    if !has_init {
        return Err(refuse("its initrd has no /init"));
    }
    cpio::append_program(initrd, WITNESS, witness);
    files.list.0.insert(Digest::of(witness));

    match rekindle_boot::walk(disk, MAX_ENTRIES, &mut files).map_err(refuse)? {
        0 => Err(refuse("its disk holds no ext4, so its files cannot be listed")),
        _ if files.list.0.len() > FileList::MAX_FILES => {
            Err(refuse(format!("it has more than {} distinct files", FileList::MAX_FILES)))
        }
        _ => Ok(files.list),
    }
}

/// Without the guard, the guest would power off at each boot under a policy.
pub(super) fn check_kernel(unpacked: &[u8]) -> Result<(), BuildError> {
    // The name is among the kernel's types. One that unpacks itself cannot be searched.
    let has_hooks = memchr::memmem::find(unpacked, b"\0bpf_lsm_file_open\0").is_some();
    match has_hooks || !unpacked.starts_with(b"\x7fELF") {
        true => Ok(()),
        false => Err(refuse("its kernel lacks CONFIG_BPF_LSM or CONFIG_DEBUG_INFO_BTF")),
    }
}

pub(super) fn write_stream(list: &FileList, scratch: &Path) -> Result<Disk, BuildError> {
    let file = tempfile::tempfile_in(scratch)
        .and_then(|mut file| file.write_all(&list.encode()).map(|()| file))
        .map_err(|why| refuse(format!("cannot write to {scratch:?}: {why}")))?;
    Disk::of_file(file, Path::new(FILES_STREAM))
}

fn refuse(why: impl std::fmt::Display) -> BuildError {
    BuildError::Attestable(why.to_string())
}
