//! Finds the fields that must change when pieces move, from the linker's relocations.

use object::read::elf::{Rela, SectionHeader, Sym};
use object::{LittleEndian as LE, Object, ObjectSection, SectionKind, SymbolIndex, elf};
use rekindle_kernel::plan::ABSOLUTE;

use super::kernel::{EXCEPTIONS, Error, Kernel, ORC_ADDRESSES, unfit};
use super::pieces::Pieces;

pub(super) struct Reference {
    /// Of the field: as linked, and in the image.
    pub address: u64,
    offset: u32,
    /// An address in the piece that it refers to.
    target: u64,
    kind: u32,
}

pub(super) fn read(kernel: &Kernel) -> Result<Vec<Reference>, Error> {
    let file = &kernel.file;
    let mut references = Vec::new();
    for header in file.elf_section_table().iter() {
        let Some((relocations, _)) = header.rela(LE, file.data())? else { continue };
        let section = file.section_by_index(header.info_link(LE))?;
        // The build has sorted these two since, so their relocations are stale.
        let is_sorted = [EXCEPTIONS, ORC_ADDRESSES].contains(&section.name()?);
        let Some(place) = kernel.place(&section).filter(|_| !is_sorted) else { continue };
        for relocation in relocations {
            let address = relocation.r_offset(LE);
            let kind = relocation.r_type(LE, false);
            if kind == elf::R_X86_64_NONE {
                continue;
            }
            let index = SymbolIndex(relocation.r_sym(LE, false) as usize);
            let symbol = file.elf_symbol_table().symbol(index).ok();
            let value = symbol.map_or(0, |symbol| symbol.st_value(LE));
            // In code, a distance counts from the end of its field.
            let is_relative = matches!(kind, elf::R_X86_64_PC32 | elf::R_X86_64_PLT32);
            let bias = if is_relative && section.kind() == SectionKind::Text { 4 } else { 0 };
            let target = match symbol.map(|symbol| symbol.st_type()) {
                Some(elf::STT_SECTION) => {
                    value.wrapping_add_signed(relocation.r_addend(LE)).wrapping_add(bias)
                }
                _ => value,
            };
            let within =
                Some(address.wrapping_sub(place.address)).filter(|&at| at < section.size());
            let offset = place.offset + within.ok_or(Error::Damaged)? as u32;
            references.push(Reference { address, offset, target, kind });
        }
    }
    Ok(references)
}

/// As the words of a plan's groups.
pub(super) fn encode(references: &[Reference], pieces: &Pieces) -> Result<Vec<u32>, Error> {
    let mut fixups = Vec::new();
    for &Reference { address, offset, target, kind } in references {
        let own = pieces.number_at(address);
        let target = pieces.number_at(target);
        match kind {
            elf::R_X86_64_64 | elf::R_X86_64_32 | elf::R_X86_64_32S if target == 0 => {}
            elf::R_X86_64_64 | elf::R_X86_64_32 | elf::R_X86_64_32S => {
                fixups.push((own, ABSOLUTE, offset, target));
            }
            _ if own == target => {}
            elf::R_X86_64_PC32 | elf::R_X86_64_PLT32 | elf::R_X86_64_PC64 => {
                // Only the low half changes, which is right unless the distance changes its sign.
                if kind == elf::R_X86_64_PC64 && own != 0 {
                    return Err(unfit(format!("{address:#x} holds a distance of 64 bits")));
                }
                fixups.push((own, 0, offset, target));
            }
            _ => return Err(unfit(format!("{address:#x} has a relocation of type {kind}"))),
        }
    }
    fixups.sort_unstable();
    let mut words = Vec::new();
    let mut rest = &fixups[..];
    while let Some(&(own, flag, base, _)) = rest.first() {
        let belongs =
            |it: &&(u16, u16, u32, u16)| (it.0, it.1) == (own, flag) && it.2 - base < 1 << 16;
        let count = rest.iter().take(usize::from(!ABSOLUTE)).take_while(belongs).count();
        words.extend([base, u32::from(own) | u32::from(count as u16 | flag) << 16]);
        words.extend(rest[..count].iter().map(|it| (it.2 - base) | u32::from(it.3) << 16));
        rest = &rest[count..];
    }
    Ok(words)
}
