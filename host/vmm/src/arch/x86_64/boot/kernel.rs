//! Loads an ELF or bzImage kernel, told apart by their contents.
//!
//! An ELF kernel that has relocations goes to a random place, and one that has a plan can have its
//! functions shuffled too. A bzImage places itself.

use std::ops::Range;
use std::time::{Duration, Instant};

use linux_loader::bootparam::{KASLR_FLAG, LOADED_HIGH, XLF_KERNEL_64, setup_header};
use rekindle_kernel::plan::{self, Plan};
use rekindle_kernel::{Elf, Placement, Relocations, Shuffle, ShuffleMap};
use vm_memory::ByteValued;

use crate::arch::Kaslr;
use crate::arch::layout::HIGH_RAM;
use crate::boot_files::{BootFiles, BootReader};
use crate::error::{Context, Error, ensure};

const BZIMAGE_MAGIC: u32 = u32::from_le_bytes(*b"HdrS");
const SETUP_HEADER_AT: usize = 0x1f1;
/// The first version of the boot protocol that tells of a 64-bit entry point.
const PROTOCOL_2_12: u16 = 0x20c;
const ENTRY_64_OFFSET: u64 = 0x200;
const PAGE: u64 = 4096;

const NO_PLAN: &str = "it has no plan for `shuffle_functions`; `rekindle publish --kernel` makes \
                       one from the file that `images/guests/make small-sections` builds";

pub struct Kernel {
    pub entry: u64,
    /// With the initrd's place filled in.
    pub(super) header: setup_header,
    /// How long it took to choose a random place and to relocate, if that was done.
    pub kaslr: Option<Duration>,
    pub moves: ShuffleMap,
}

/// `ram` starts at address zero. Leaves room in it for the initrd.
pub fn load(ram: &mut [u8], files: &mut BootFiles, wanted: Kaslr) -> Result<Kernel, Error> {
    let head = files.kernel.read_head()?;
    match Elf::parse(&head) {
        Ok(elf) => load_elf(ram, files, &elf, wanted),
        Err(_) if wanted == Kaslr::BaseAndFunctions => Err(Error::new(NO_PLAN)),
        Err(rekindle_kernel::Error::NotElf) => load_bzimage(ram, files, &head),
        Err(why) => Err(Error::new(why.to_string())),
    }
}

fn load_elf(
    ram: &mut [u8],
    files: &mut BootFiles,
    elf: &Elf,
    wanted: Kaslr,
) -> Result<Kernel, Error> {
    ensure!(elf.memory.start >= HIGH_RAM, "it is linked for an address below 1 MiB");
    // An ELF kernel has no header of its own; these are the values in a 64-bit bzImage's.
    let mut header = setup_header {
        boot_flag: 0xaa55,
        header: BZIMAGE_MAGIC,
        version: PROTOCOL_2_12,
        kernel_alignment: 2 << 20,
        initrd_addr_max: 0x7fff_ffff,
        ..Default::default()
    };
    let free_end = place_initrd(&mut header, files, elf.memory.end, ram)?;

    let began = Instant::now();
    let wants_kaslr = wanted != Kaslr::Off;
    let table = if wants_kaslr { read_relocations(files, elf)? } else { Vec::new() };
    let relocations = Relocations::parse(&table).ok();
    let placement = match relocations {
        Some(_) => Placement::random(&elf.memory, free_end, || {
            rekindle_disk::os::random::array().map(u64::from_ne_bytes)
        })
        .context("the host gives no random numbers")?,
        None => Placement::default(),
    };
    let wants_order = wanted == Kaslr::BaseAndFunctions;
    ensure!(relocations.is_some() || !wants_order, "{NO_PLAN}");
    let plan = wants_order.then(|| read_plan(files, elf)).transpose()?;
    let Range { start, end } = elf.memory;
    let image = part(ram, start + placement.physical_offset..end + placement.physical_offset);
    let mut shuffle = plan.as_ref().map(|plan| choose_order(plan, image.len())).transpose()?;
    let choosing = began.elapsed();

    for segment in &elf.segments {
        let at = (segment.address - start) as usize;
        let place = at..at + (segment.file.end - segment.file.start) as usize;
        let mut read = |at, to: &mut [u8]| files.kernel.read(segment.file.start + at as u64, to);
        match &mut shuffle {
            Some(shuffle) => shuffle.load(image, place, read)?,
            None => read(0, &mut image[place])?,
        }
    }

    let began = Instant::now();
    if let Some(relocations) = &relocations {
        let applied = match &shuffle {
            Some(shuffle) => shuffle.finish(image, relocations, start, placement.virtual_offset),
            None => relocations.apply(image, start, placement.virtual_offset),
        };
        applied.map_err(|why| Error::new(why.to_string()))?;
        // Without it, the kernel would leave its other memory regions where they always are.
        header.loadflags |= KASLR_FLAG;
    }
    let kaslr = relocations.map(|_| choosing + began.elapsed());
    let moves = shuffle.map(|shuffle| shuffle.moves(start)).unwrap_or_default();
    Ok(Kernel { entry: elf.entry + placement.physical_offset, header, kaslr, moves })
}

fn read_plan(files: &mut BootFiles, elf: &Elf) -> Result<Vec<u8>, Error> {
    let place = elf.plan.as_ref().ok_or_else(|| Error::new(NO_PLAN))?;
    ensure!(place.end - place.start <= plan::MAX_BYTES, "its plan for shuffling is too large");
    let mut bytes = vec![0; (place.end - place.start) as usize];
    files.kernel.read(place.start, &mut bytes).map(|()| bytes)
}

fn choose_order(plan: &[u8], image_size: usize) -> Result<Shuffle<'_>, Error> {
    let plan = Plan::parse(plan).map_err(|why| Error::new(why.to_string()))?;
    let mut random = Vec::new();
    while random.len() < plan.header.pieces as usize {
        let bytes: [u8; 4096] =
            rekindle_disk::os::random::array().context("the host gives no random numbers")?;
        random.extend(bytes.as_chunks().0.iter().map(|&word| u32::from_ne_bytes(word)));
    }
    Shuffle::new(plan, image_size, &random).map_err(|why| Error::new(why.to_string()))
}

/// A file beside the kernel must hold relocations. What follows the ELF file need not.
fn read_relocations(files: &mut BootFiles, elf: &Elf) -> Result<Vec<u8>, Error> {
    let fits =
        |reader: &BootReader, start| reader.size().saturating_sub(start) <= Relocations::MAX_BYTES;
    match &mut files.relocations {
        Some(beside) => {
            ensure!(fits(beside, 0), "{} is too large to be relocations", beside.name);
            let table = beside.read_tail(0)?;
            Relocations::parse(&table).context(&beside.name)?;
            Ok(table)
        }
        None if fits(&files.kernel, elf.file_end) => files.kernel.read_tail(elf.file_end),
        None => Ok(Vec::new()),
    }
}

fn load_bzimage(ram: &mut [u8], files: &mut BootFiles, head: &[u8]) -> Result<Kernel, Error> {
    let mut header = setup_header::default();
    if let Some(stored) = head.get(SETUP_HEADER_AT..SETUP_HEADER_AT + size_of_val(&header)) {
        header.as_mut_slice().copy_from_slice(stored);
    }
    ensure!(header.header == BZIMAGE_MAGIC, "it is neither an ELF file nor a bzImage");
    ensure!(
        header.version >= PROTOCOL_2_12
            && header.loadflags & LOADED_HIGH != 0
            && header.xloadflags & XLF_KERNEL_64 != 0,
        "it has no 64-bit entry point"
    );
    let setup_sectors = if header.setup_sects == 0 { 4 } else { header.setup_sects.into() };
    let start: u64 = (setup_sectors + 1) * 512;
    let size = files.kernel.size().saturating_sub(start);
    let payload_end = u64::from(header.payload_offset) + u64::from(header.payload_length);
    ensure!(payload_end <= size && ENTRY_64_OFFSET < size, "it is cut short");
    // It unpacks itself at its preferred address, or the next aligned one if that is higher.
    let unpacked = header.pref_address.max(header.kernel_alignment.into());
    let end = unpacked.saturating_add(header.init_size.into()).max(HIGH_RAM + size);
    place_initrd(&mut header, files, end, ram)?;
    files.kernel.read(start, part(ram, HIGH_RAM..HIGH_RAM + size))?;
    Ok(Kernel {
        entry: HIGH_RAM + ENTRY_64_OFFSET,
        header,
        kaslr: None,
        moves: ShuffleMap::default(),
    })
}

/// Puts it as high as the kernel allows. Returns where the RAM that is left for the kernel ends.
fn place_initrd(
    header: &mut setup_header,
    files: &BootFiles,
    kernel_end: u64,
    ram: &[u8],
) -> Result<u64, Error> {
    let ram_end = ram.len() as u64;
    let needed = kernel_end.div_ceil(1 << 20);
    ensure!(kernel_end <= ram_end, "it needs {needed} MiB to start; raise `mem_size_mib`");
    header.ramdisk_image = 0;
    header.ramdisk_size = 0;
    let Some(initrd) = &files.initrd else { return Ok(ram_end) };
    let limit = ram_end.min(u64::from(header.initrd_addr_max) + 1);
    let address = limit.saturating_sub(initrd.size()) / PAGE * PAGE;
    ensure!(
        address >= kernel_end,
        "the initrd {} does not fit beside the kernel; raise `mem_size_mib`",
        initrd.name
    );
    header.ramdisk_image = address as u32;
    header.ramdisk_size = initrd.size() as u32;
    Ok(address)
}

/// [`place_initrd`] has made sure that the range lies in `ram`.
fn part(ram: &mut [u8], range: Range<u64>) -> &mut [u8] {
    &mut ram[range.start as usize..range.end as usize]
}
