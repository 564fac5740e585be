//! Prepares guest memory for Linux's 64-bit boot protocol. Nothing here runs a guest.

mod acpi;
pub mod command_line;
mod kernel;
pub mod long_mode;
mod mp_table;
mod ram;
mod reader;
#[cfg(test)]
mod tests;

use std::time::Duration;

use linux_loader::bootparam::{boot_e820_entry, boot_params};
use rekindle_devices::virtio::GuestRam;
use rekindle_format::Digest;
use rekindle_kernel::Moves;
use vm_memory::{Bytes, GuestAddress, GuestMemoryError};

use crate::config::MachineConfig;
use crate::error::{Context, Error};
use crate::layout::{self, Slot};
use kernel::Randomness;
use ram::FreshRam;
pub use reader::BootReader;

const E820_RAM: u32 = 1;
const E820_RESERVED: u32 = 2;
const UNREGISTERED_LOADER: u8 = 0xff;

/// Without `reboot=k`, Linux reboots a machine like this one by jumping to the firmware. This is
/// all the firmware: `mov al, COMMAND; out PORT, al; hlt`.
const RESET_CODE: [u8; 5] = [0xb0, layout::RESET_COMMAND, 0xe6, layout::RESET_PORT as u8, 0xf4];

pub struct BootFiles {
    pub kernel: BootReader,
    /// Those in a file of their own.
    pub relocations: Option<BootReader>,
    pub initrd: Option<BootReader>,
}

/// Of the files that were hashed.
#[derive(Default)]
pub struct BootDigests {
    pub kernel: Option<Digest>,
    pub relocations: Option<Digest>,
    pub initrd: Option<Digest>,
}

impl BootFiles {
    /// `None` if a file that is hashed cannot be read to its end.
    pub fn digests(self) -> Option<BootDigests> {
        let digest = |reader: Option<BootReader>| {
            reader.filter(BootReader::is_hashed).map_or(Some(None), |it| it.digest().map(Some))
        };
        let (kernel, relocations) = (digest(Some(self.kernel))?, digest(self.relocations)?);
        Some(BootDigests { kernel, relocations, initrd: digest(self.initrd)? })
    }
}

/// A guest that is ready to run.
pub struct Loaded {
    pub memory: GuestRam,
    /// Where its first vCPU starts.
    pub entry: u64,
    /// How long KASLR took, if the monitor did it.
    pub kaslr: Option<Duration>,
    /// Empty unless its functions were shuffled.
    pub moves: Moves,
    pub command_line: String,
}

pub fn load(
    machine: &MachineConfig,
    files: &mut BootFiles,
    arguments: &str,
    root_arguments: &[String],
    slots: &[Slot],
    has_tpm: bool,
) -> Result<Loaded, Error> {
    let (ram, mut memory) = (layout::ram(machine.memory_mib), FreshRam::new(machine)?);
    let failure = format!("cannot load the kernel {}", files.kernel.name);
    let order = match (command_line::has_word(arguments, "nokaslr"), machine.shuffle_functions) {
        (true, true) => {
            return Err(Error::new("`shuffle_functions` and nokaslr exclude each other"));
        }
        (true, false) => Randomness::None,
        (false, false) => Randomness::Place,
        (false, true) => Randomness::PlaceAndOrder,
    };
    let kernel = kernel::load(memory.low(), files, order).context(failure)?;
    if let Some(initrd) = &mut files.initrd {
        let place = &mut memory.low()[kernel.header.ramdisk_image as usize..];
        let read = initrd.read(0, &mut place[..kernel.header.ramdisk_size as usize]);
        read.context(format!("cannot load the initrd {}", initrd.name))?;
    }
    let memory = memory.share();

    let mut params = boot_params { hdr: kernel.header, ..Default::default() };
    params.hdr.type_of_loader = UNREGISTERED_LOADER;
    params.hdr.cmd_line_ptr = layout::COMMAND_LINE as u32;
    params.acpi_rsdp_addr = layout::ACPI_TABLES;

    let low = [
        (0..layout::LOW_RAM_END, E820_RAM),
        (layout::LOW_RAM_END..layout::HIGH_RAM, E820_RESERVED),
    ];
    let high = ram.iter().map(|range| (range.start.max(layout::HIGH_RAM)..range.end, E820_RAM));
    for (index, (range, kind)) in low.into_iter().chain(high).enumerate() {
        params.e820_table[index] =
            boot_e820_entry { addr: range.start, size: range.end - range.start, r#type: kind };
        params.e820_entries += 1;
    }

    let command_line = command_line::assemble(arguments, root_arguments, slots)?;
    let write_all = || -> Result<(), GuestMemoryError> {
        for (address, bytes) in [
            (layout::GDT, long_mode::gdt()),
            (layout::PAGE_TABLES, long_mode::page_tables()),
            (layout::COMMAND_LINE, format!("{command_line}\0").into_bytes()),
            (layout::MP_TABLE, mp_table::table(machine.vcpus)),
            (layout::ACPI_TABLES, acpi::tables(machine.vcpus, slots, has_tpm)),
            (layout::RESET_VECTOR, RESET_CODE.to_vec()),
        ] {
            memory.write_slice(&bytes, GuestAddress(address))?;
        }
        memory.write_obj(params, GuestAddress(layout::ZERO_PAGE))
    };
    write_all().context("cannot write the boot tables")?;
    Ok(Loaded {
        memory,
        entry: kernel.entry,
        kaslr: kernel.kaslr,
        moves: kernel.moves,
        command_line,
    })
}
