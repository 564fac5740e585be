//! An unpacked x86-64 Linux kernel: its ELF file, its symbols, its relocations, and its placing.
//!
//! Everything works on byte slices that a tenant wrote, and returns an error rather than panicking.

mod elf;
pub mod kallsyms;
mod placement;
pub mod plan;
mod relocations;
mod shuffle;

pub use elf::{Elf, Segment};
pub use placement::{Placement, SLOT};
pub use relocations::Relocations;
pub use shuffle::{Shuffle, ShuffleMap};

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
    #[error("its plan for shuffling has an unknown format")]
    PlanVersion,
    #[error("its plan for shuffling is cut short")]
    Plan,
    #[error("its plan for shuffling points outside it")]
    StrayPlan,
}
