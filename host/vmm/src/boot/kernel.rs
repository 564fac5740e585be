//! Loads an ELF or bzImage kernel, told apart by their contents.

use std::fs::File;
use std::os::unix::fs::FileExt;

use linux_loader::bootparam::{XLF_KERNEL_64, setup_header};
use linux_loader::loader::{BzImage, Elf, KernelLoader};
use rekindle_devices::virtio::GuestRam;
use vm_memory::GuestAddress;

use super::reader::WholeReads;
use crate::error::{Context, Error, ensure};
use crate::layout::HIGH_RAM;

const BZIMAGE_MAGIC: [u8; 4] = *b"HdrS";
const BZIMAGE_MAGIC_AT: u64 = 0x202;
/// The first version of the boot protocol that tells of a 64-bit entry point.
const PROTOCOL_2_12: u16 = 0x20c;
const ENTRY_64_OFFSET: u64 = 0x200;
const ELF_MACHINE_AT: u64 = 18;
const ELF_X86_64: [u8; 2] = [62, 0];

pub struct Kernel {
    pub entry: u64,
    /// The end of the memory that it uses before it reads the memory map.
    pub end: u64,
    pub header: setup_header,
}

pub fn load(memory: &GuestRam, file: &File, ram_end: u64) -> Result<Kernel, Error> {
    let holds = |at, expected: &[u8]| {
        let mut found = vec![0; expected.len()];
        file.read_exact_at(&mut found, at).is_ok() && found == expected
    };
    let kernel = if holds(0, b"\x7fELF") {
        ensure!(holds(ELF_MACHINE_AT, &ELF_X86_64), "it is not for x86-64");
        load_elf(memory, file)?
    } else {
        ensure!(holds(BZIMAGE_MAGIC_AT, &BZIMAGE_MAGIC), "it is neither an ELF file nor a bzImage");
        load_bzimage(memory, file)?
    };
    let needed = kernel.end.div_ceil(1 << 20);
    ensure!(kernel.end <= ram_end, "it needs {needed} MiB to start; raise `mem_size_mib`");
    ensure!(kernel.entry < kernel.end, "its entry point lies outside it");
    Ok(kernel)
}

/// The loader cannot tell these apart.
const UNFIT: &str = "it is damaged, or too large for `mem_size_mib`";

fn load_elf(memory: &GuestRam, file: &File) -> Result<Kernel, Error> {
    // An offset, even of zero, keeps the loader from parsing the notes, which only PVH needs.
    let loaded = Elf::load(
        memory,
        Some(GuestAddress(0)),
        &mut WholeReads(file),
        Some(GuestAddress(HIGH_RAM)),
    )
    .context(UNFIT)?;
    // An ELF kernel has no header of its own; these are the values in a 64-bit bzImage's.
    let header = setup_header {
        boot_flag: 0xaa55,
        header: u32::from_le_bytes(BZIMAGE_MAGIC),
        version: PROTOCOL_2_12,
        kernel_alignment: 2 << 20,
        initrd_addr_max: 0x7fff_ffff,
        ..Default::default()
    };
    Ok(Kernel { entry: loaded.kernel_load.0, end: loaded.kernel_end, header })
}

fn load_bzimage(memory: &GuestRam, file: &File) -> Result<Kernel, Error> {
    let loaded = BzImage::load(memory, Some(GuestAddress(HIGH_RAM)), &mut WholeReads(file), None)
        .context(UNFIT)?;
    let header = loaded.setup_header.unwrap_or_default();
    ensure!(
        header.version >= PROTOCOL_2_12 && header.xloadflags & XLF_KERNEL_64 != 0,
        "it has no 64-bit entry point"
    );
    let payload_end = u64::from(header.payload_offset) + u64::from(header.payload_length);
    ensure!(HIGH_RAM + payload_end <= loaded.kernel_end, "it is cut short");
    // It unpacks itself at its preferred address, or the next aligned one if that is higher.
    let unpacked = header.pref_address.max(header.kernel_alignment.into());
    let end = unpacked.saturating_add(header.init_size.into()).max(loaded.kernel_end);
    Ok(Kernel { entry: HIGH_RAM + ENTRY_64_OFFSET, end, header })
}
