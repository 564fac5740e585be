//! A kernel's ELF file with its sections and symbols, and what can be wrong with it.

use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol};
use rekindle_kernel::Elf;

pub(super) const ORC_ADDRESSES: &str = ".orc_unwind_ip";
pub(super) const EXCEPTIONS: &str = "__ex_table";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Kernel(#[from] rekindle_kernel::Error),
    #[error("its ELF file is damaged")]
    Damaged,
    #[error("its functions cannot be shuffled: {0}")]
    Unfit(String),
}

impl From<object::Error> for Error {
    fn from(_: object::Error) -> Self {
        Self::Damaged
    }
}

pub(super) fn unfit(why: impl Into<String>) -> Error {
    Error::Unfit(why.into())
}

pub(super) struct Kernel<'a> {
    pub file: ElfFile64<'a, LittleEndian>,
    pub elf: Elf,
}

/// A section's bytes, its linked address, and its offset in the loaded image.
pub(super) struct Section<'a> {
    pub bytes: &'a [u8],
    pub address: u64,
    pub offset: u32,
}

impl<'a> Kernel<'a> {
    pub fn place(&self, section: &impl ObjectSection<'a>) -> Option<Section<'a>> {
        let (start, _) = section.file_range()?;
        let segment = self.elf.segments.iter().find(|segment| segment.file.contains(&start))?;
        let offset = segment.address - self.elf.memory.start + (start - segment.file.start);
        let bytes = section.data().ok().filter(|bytes| offset + (bytes.len() as u64) < 1 << 30)?;
        Some(Section { bytes, address: section.address(), offset: offset as u32 })
    }

    pub fn section(&self, name: &str) -> Result<Section<'a>, Error> {
        let section = self.file.section_by_name(name).and_then(|section| self.place(&section));
        section.ok_or_else(|| unfit(format!("it has no section {name}")))
    }

    pub fn symbol(&self, name: &str) -> Option<u64> {
        self.file.symbol_by_name(name).map(|symbol| symbol.address())
    }
}
