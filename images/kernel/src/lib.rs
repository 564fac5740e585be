//! An unpacked x86-64 Linux kernel: its ELF file, its relocations, and where it may be placed.
//!
//! Everything works on byte slices that a tenant wrote, and returns an error rather than panicking.

mod elf;
mod placement;
mod relocations;

pub use elf::{Elf, Segment};
pub use placement::{Placement, SLOT};
pub use relocations::Relocations;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it is not a 64-bit ELF file")]
    NotElf,
    #[error("it is not for x86-64")]
    OtherMachine,
    #[error("its ELF headers are damaged")]
    Headers,
    #[error("its entry point lies outside it")]
    Entry,
    #[error("its relocations are not two or three lists of 32-bit words, each led by a zero")]
    Relocations,
    #[error("one of its relocations points outside it")]
    StrayRelocation,
}
