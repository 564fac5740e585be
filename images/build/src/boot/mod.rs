//! Decides how a release boots: by files that were named, or else by those on its disk.
//!
//! The files are unpacked here as the recovery VM will unpack them, so that the manifest can bind the
//! result, and a kernel that no host could load is refused now.

mod attestable;
mod cpio;

use std::fs::File;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use rekindle_boot::{BootFiles, FileSystemType, Volume, unpack_kernel};
use rekindle_format::{BOOT_STREAM, Boot, BootFile, DISK_STREAM, Digest, FILES_STREAM};
use rekindle_kernel::{Elf, Relocations};

use crate::ext4::{Attributes, Kind, Tree};
use crate::files::read_head;
use crate::source::Disk;
use crate::{BootOptions, BuildError};

const KERNEL_PATH: &str = "/kernel";
const INITRD_PATH: &str = "/initrd";

/// A boot file as it is stored, and what to call it in an error.
struct StoredFile {
    label: String,
    bytes: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct BootPlan {
    pub boot: Option<Boot>,
    /// Boot files that are not on the disk, and the list of an attestable release's files.
    pub streams: Vec<(&'static str, Disk)>,
    pub warnings: Vec<String>,
}

/// Its files in `scratch` have no name.
pub(crate) fn plan(
    options: &BootOptions,
    disk: &Arc<Disk>,
    scratch: &Path,
) -> Result<BootPlan, BuildError> {
    let mut planned = BootPlan::default();
    if options.skip {
        return Ok(planned);
    }
    let disk: Rc<dyn rekindle_boot::Disk> = Rc::new(disk.clone());
    let found = rekindle_boot::find(&disk).unwrap_or_else(|why| {
        planned.warnings.push(format!("the disk was not searched for boot files: {why}"));
        BootFiles::default()
    });
    let on_disk = |path: &String, limit: u64| {
        let volume = Volume::open(disk.clone(), found.partition);
        let bytes = volume.and_then(|volume| volume.read(path, limit as usize));
        bytes
            .map(|bytes| StoredFile { label: format!("{path} on the disk"), bytes })
            .map_err(unusable)
    };

    let kernel = match (&options.kernel, &found.kernel) {
        (Some(path), _) => read_kernel(path)?,
        (None, Some(path)) => on_disk(path, Boot::MAX_KERNEL_SIZE)?,
        (None, None) if !options.names_any() => return Ok(planned),
        (None, None) => {
            return Err(BuildError::Boot("the disk has no kernel; give --kernel".into()));
        }
    };
    let mut initrd = match (&options.initrd, &found.initrd) {
        (Some(path), _) => Some(read_file(path, Boot::MAX_INITRD_SIZE)?),
        (None, Some(path)) if options.kernel.is_none() => {
            Some(on_disk(path, Boot::MAX_INITRD_SIZE)?)
        }
        (None, _) => None,
    };

    let mut cmdline = options.cmdline.clone().or(found.command_line);
    if let Some(witness) = &options.witness {
        let witness = read_file(witness, Boot::MAX_INITRD_SIZE)?.bytes;
        let initrd = initrd.as_mut().map(|file| &mut file.bytes);
        let list = attestable::prepare(&witness, initrd, &mut cmdline, &disk)?;
        let stream = attestable::write_stream(&list, scratch)?;
        planned.streams.push((FILES_STREAM, stream));
    }

    // The recovery VM reads only ext4, so files from elsewhere are stored as named ones are.
    let elsewhere = found.file_system.filter(|kind| *kind != FileSystemType::Ext4);
    let is_named = options.needs_stream() || elsewhere.is_some();
    if let (Some(kind), None) = (elsewhere, &options.kernel) {
        planned.warnings.push(format!(
            "it boots with a copy of {}, which is on {}",
            kernel.label,
            kind.name()
        ));
    }
    let path = |in_stream: &str, on_disk: &Option<String>| {
        on_disk.clone().filter(|_| !is_named).unwrap_or_else(|| in_stream.to_owned())
    };
    let describe =
        |path, bytes: &[u8]| BootFile { path, size: bytes.len() as u64, sha256: Digest::of(bytes) };
    let unpacked = unpack(&kernel, &mut planned.warnings)?;
    if options.witness.is_some() {
        attestable::check_kernel(&unpacked)?;
    }
    let root = cmdline.as_deref().and_then(root_device);
    let boot = Boot {
        stream: if is_named { BOOT_STREAM } else { DISK_STREAM }.to_owned(),
        partition: found.partition.filter(|_| !is_named),
        kernel: describe(path(KERNEL_PATH, &found.kernel), &unpacked),
        initrd: initrd.as_ref().map(|file| describe(path(INITRD_PATH, &found.initrd), &file.bytes)),
        root: root.or(found.root_partition.map(|uuid| format!("PARTUUID={uuid}"))),
        cmdline,
    };
    if found.partition.is_some() && boot.root.is_none() {
        planned
            .warnings
            .push("no partition is seen to be the root; name it with root= in --cmdline".into());
    }
    boot.check().map_err(|why| BuildError::Boot(why.into()))?;
    if is_named {
        let files = [(KERNEL_PATH, Some(kernel)), (INITRD_PATH, initrd)];
        let stream = write_stream(files, scratch)
            .map_err(|why| BuildError::Boot(format!("cannot write to {scratch:?}: {why}")))?;
        planned.streams.insert(0, (BOOT_STREAM, Disk::of_file(stream, Path::new(BOOT_STREAM))?));
    }
    Ok(BootPlan { boot: Some(boot), ..planned })
}

/// An ELF kernel takes along the relocations in a file beside it. One that was built to be
/// shuffled gets its plan.
fn read_kernel(path: &Path) -> Result<StoredFile, BuildError> {
    let mut kernel = read_file(path, Boot::MAX_KERNEL_SIZE)?;
    let beside = path.with_added_extension("relocs");
    if let (Ok(elf), true) = (Elf::parse(&kernel.bytes), beside.exists()) {
        kernel.bytes.truncate(elf.file_end as usize);
        kernel.bytes.extend(read_file(&beside, Relocations::MAX_BYTES)?.bytes);
    }
    let planned = crate::shuffle_plan::plan(&kernel.bytes);
    let planned = planned.map_err(|why| BuildError::Boot(format!("{}: {why}", kernel.label)))?;
    Ok(StoredFile { bytes: planned.unwrap_or(kernel.bytes), ..kernel })
}

fn read_file(path: &Path, limit: u64) -> Result<StoredFile, BuildError> {
    let label = format!("{path:?}");
    let why = match read_head(path, limit + 1) {
        Ok(bytes) if bytes.len() as u64 <= limit => return Ok(StoredFile { label, bytes }),
        Ok(_) => format!("it is larger than {} MiB", limit >> 20),
        Err(why) => why.to_string(),
    };
    Err(BuildError::Boot(format!("{label}: {why}")))
}

fn unpack(kernel: &StoredFile, warnings: &mut Vec<String>) -> Result<Vec<u8>, BuildError> {
    let StoredFile { label, bytes } = kernel;
    let refuse = |why: &dyn std::fmt::Display| unusable(format!("{label}: {why}"));
    // Zeros that are never written take no memory.
    let mut unpacked = vec![0; Boot::MAX_KERNEL_SIZE as usize];
    let size = unpack_kernel(bytes, &mut unpacked).map_err(|why| refuse(&why))?;
    unpacked.truncate(size);
    match Elf::parse(&unpacked[..size.min(Elf::HEAD_BYTES)]) {
        Err(rekindle_kernel::Error::NotElf) if unpacked == *bytes => warnings.push(format!(
            "{label} is not packed with gzip, LZ4, zstd or xz, so it unpacks itself at each boot"
        )),
        Err(why) => return Err(refuse(&why)),
        Ok(elf) => match unpacked.get(elf.file_end as usize..).map(Relocations::parse) {
            None => return Err(refuse(&"it is cut short")),
            Some(Err(_)) => {
                warnings.push(format!("{label} has no relocations, so it gets no KASLR"))
            }
            Some(Ok(_)) => {}
        },
    }
    Ok(unpacked)
}

fn unusable(why: impl std::fmt::Display) -> BuildError {
    BuildError::Boot(format!("{why}; --no-boot publishes without any"))
}

/// The last one counts, as for Linux.
fn root_device(cmdline: &str) -> Option<String> {
    let for_kernel = cmdline.split_whitespace().take_while(|word| *word != "--");
    for_kernel.filter_map(|word| word.strip_prefix("root=")).last().map(|at| at.replace('"', ""))
}

fn write_stream(
    files: [(&str, Option<StoredFile>); 2],
    scratch: &Path,
) -> Result<File, crate::ext4::Error> {
    let mut tree = Tree::new(tempfile::tempfile_in(scratch)?);
    for (path, file) in files {
        let Some(StoredFile { bytes, .. }) = file else { continue };
        let content = Kind::File(tree.store(bytes.len() as u64, &bytes[..])?);
        let attributes = Attributes { mode: 0o444, ..Attributes::of_plain_folder() };
        tree.create(Tree::ROOT, &path.as_bytes()[1..], content, attributes)?;
    }
    let size = tree.ample_size();
    let output = tempfile::tempfile_in(scratch)?;
    tree.write(&output, size).map(|()| output)
}
