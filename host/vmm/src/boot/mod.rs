//! Prepares guest memory for Linux's 64-bit boot protocol. Nothing here runs a guest.

mod acpi;
pub mod command_line;
mod kernel;
pub mod long_mode;
mod reader;
#[cfg(test)]
mod tests;

use std::io::Seek;

use linux_loader::bootparam::{boot_e820_entry, boot_params};
use rekindle_devices::virtio::GuestRam;
use vm_memory::{Bytes, GuestAddress, GuestMemoryError};

use crate::config::{BootFile, BootSource, MachineConfig};
use crate::error::{Context, Error, ensure};
use crate::layout::{self, Slot};
use kernel::Kernel;
use reader::WholeReads;

const PAGE: u64 = 4096;
const E820_RAM: u32 = 1;
const E820_RESERVED: u32 = 2;
const UNREGISTERED_LOADER: u8 = 0xff;

/// Without `reboot=k`, Linux reboots a machine like this one by jumping to the firmware. This is
/// all the firmware: `mov al, COMMAND; out PORT, al; hlt`.
const RESET_CODE: [u8; 5] = [0xb0, layout::RESET_COMMAND, 0xe6, layout::RESET_PORT as u8, 0xf4];

/// Returns the address at which the first vCPU starts.
pub fn load(
    memory: &GuestRam,
    machine: &MachineConfig,
    source: &BootSource,
    root_arguments: &[String],
    slots: &[Slot],
) -> Result<u64, Error> {
    let ram = layout::ram(machine.memory_mib);
    let failure = format!("cannot load the kernel {}", source.kernel.path.display());
    let kernel = kernel::load(memory, &source.kernel.file, ram[0].end).context(failure)?;
    let mut params = boot_params { hdr: kernel.header, ..Default::default() };
    if let Some(initrd) = &source.initrd {
        (params.hdr.ramdisk_image, params.hdr.ramdisk_size) =
            load_initrd(memory, initrd, &kernel, ram[0].end)
                .context(format!("cannot load the initrd {}", initrd.path.display()))?;
    }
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

    let command_line = command_line::assemble(&source.arguments, root_arguments, slots)?;
    let write_all = || -> Result<(), GuestMemoryError> {
        for (address, bytes) in [
            (layout::GDT, long_mode::gdt()),
            (layout::PAGE_TABLES, long_mode::page_tables()),
            (layout::COMMAND_LINE, (command_line + "\0").into_bytes()),
            (layout::ACPI_TABLES, acpi::tables(machine.vcpus, slots)),
            (layout::RESET_VECTOR, RESET_CODE.to_vec()),
        ] {
            memory.write_slice(&bytes, GuestAddress(address))?;
        }
        memory.write_obj(params, GuestAddress(layout::ZERO_PAGE))
    };
    write_all().context("cannot write the boot tables")?;
    Ok(kernel.entry)
}

/// Puts it as high as the kernel allows. Returns its address and size, which are below 4 GiB.
fn load_initrd(
    memory: &GuestRam,
    initrd: &BootFile,
    kernel: &Kernel,
    ram_end: u64,
) -> Result<(u32, u32), Error> {
    let mut file = &*initrd.file;
    let size = file.rewind().and_then(|()| file.metadata()).context("cannot read it")?.len();
    let limit = ram_end.min(u64::from(kernel.header.initrd_addr_max) + 1);
    let address = limit.saturating_sub(size) / PAGE * PAGE;
    ensure!(address >= kernel.end, "it does not fit beside the kernel; raise `mem_size_mib`");
    memory
        .read_exact_volatile_from(GuestAddress(address), &mut WholeReads(file), size as usize)
        .context("cannot read it")?;
    Ok((address as u32, size as u32))
}
