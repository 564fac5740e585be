//! Linux's 64-bit boot protocol.

mod acpi;
mod kernel;
pub(super) mod long_mode;
mod mp_table;
#[cfg(test)]
mod tests;

use kernel::Kernel;
use linux_loader::bootparam::{boot_e820_entry, boot_params};
use rekindle_devices::virtio::GuestRam;
use vm_memory::{Bytes, GuestAddress, GuestMemoryError};

use super::layout;
use crate::arch::{Kaslr, VirtioLayout};
use crate::boot_files::BootFiles;
use crate::config::MachineConfig;
use crate::error::{Context, Error};

/// Firecracker's: no console, and a panic ends the VM.
pub const DEFAULT_KERNEL_ARGUMENTS: &str = "reboot=k panic=1 nomodule 8250.nr_uarts=0 i8042.noaux \
                                            i8042.nomux i8042.dumbkbd swiotlb=noforce";

const E820_RAM: u32 = 1;
const E820_RESERVED: u32 = 2;
const UNREGISTERED_LOADER: u8 = 0xff;

/// Without `reboot=k`, Linux reboots a machine like this one by jumping to the firmware. This is
/// all the firmware: `mov al, COMMAND; out PORT, al; hlt`.
const RESET_CODE: [u8; 5] = [0xb0, layout::RESET_COMMAND, 0xe6, layout::RESET_PORT as u8, 0xf4];

/// Loads the initrd too. `ram` is the first region of the guest's.
pub fn load_kernel(ram: &mut [u8], files: &mut BootFiles, kaslr: Kaslr) -> Result<Kernel, Error> {
    let failure = format!("cannot load the kernel {}", files.kernel.name);
    let kernel = kernel::load(ram, files, kaslr).context(failure)?;
    if let Some(initrd) = &mut files.initrd {
        let place = &mut ram[kernel.header.ramdisk_image as usize..];
        let read = initrd.read(0, &mut place[..kernel.header.ramdisk_size as usize]);
        read.context(format!("cannot load the initrd {}", initrd.name))?;
    }
    Ok(kernel)
}

pub fn write_boot_tables(
    memory: &GuestRam,
    kernel: &Kernel,
    machine: &MachineConfig,
    command_line: &str,
    virtio: VirtioLayout,
    has_tpm: bool,
) -> Result<(), Error> {
    let mut params = boot_params { hdr: kernel.header, ..Default::default() };
    params.hdr.type_of_loader = UNREGISTERED_LOADER;
    params.hdr.cmd_line_ptr = layout::COMMAND_LINE as u32;
    params.acpi_rsdp_addr = layout::ACPI_TABLES;

    let low = [
        (0..layout::LOW_RAM_END, E820_RAM),
        (layout::LOW_RAM_END..layout::HIGH_RAM, E820_RESERVED),
    ];
    let high = layout::ram(machine.memory_mib)
        .into_iter()
        .map(|range| (range.start.max(layout::HIGH_RAM)..range.end, E820_RAM));
    for (index, (range, kind)) in low.into_iter().chain(high).enumerate() {
        params.e820_table[index] =
            boot_e820_entry { addr: range.start, size: range.end - range.start, r#type: kind };
        params.e820_entries += 1;
    }

    let write_all = || -> Result<(), GuestMemoryError> {
        for (address, bytes) in [
            (layout::GDT, long_mode::gdt()),
            (layout::PAGE_TABLES, long_mode::page_tables()),
            (layout::COMMAND_LINE, format!("{command_line}\0").into_bytes()),
            (layout::MP_TABLE, mp_table::table(machine.vcpus)),
            (layout::ACPI_TABLES, acpi::tables(machine.vcpus, virtio, has_tpm)),
            (layout::RESET_VECTOR, RESET_CODE.to_vec()),
        ] {
            memory.write_slice(&bytes, GuestAddress(address))?;
        }
        memory.write_obj(params, GuestAddress(layout::ZERO_PAGE))
    };
    write_all().context("cannot write the boot tables")
}
