//! Makes a guest's memory, with a kernel that is ready to start in it. Nothing here runs a guest.

pub mod command_line;
mod ram;

use std::time::Duration;

use ram::FreshRam;
use rekindle_devices::virtio::GuestRam;
use rekindle_kernel::ShuffleMap;

use crate::arch::{self, Kaslr, VirtioLayout};
use crate::boot_files::BootFiles;
use crate::config::MachineConfig;
use crate::error::Error;

/// A guest that is ready to run.
pub struct LoadedGuest {
    pub memory: GuestRam,
    /// Where its first vCPU starts.
    pub entry: u64,
    /// How long KASLR took, if the monitor did it.
    pub kaslr: Option<Duration>,
    /// Empty unless its functions were shuffled.
    pub moves: ShuffleMap,
    pub command_line: String,
}

pub fn load(
    machine: &MachineConfig,
    files: &mut BootFiles,
    arguments: &str,
    root_arguments: &[String],
    virtio: VirtioLayout,
    has_tpm: bool,
) -> Result<LoadedGuest, Error> {
    let mut memory = FreshRam::new(machine)?;
    let kaslr = match (command_line::has_word(arguments, "nokaslr"), machine.shuffle_functions) {
        (true, true) => {
            return Err(Error::new("`shuffle_functions` and nokaslr exclude each other"));
        }
        (true, false) => Kaslr::Off,
        (false, false) => Kaslr::Base,
        (false, true) => Kaslr::BaseAndFunctions,
    };
    let kernel = arch::load_kernel(memory.low(), files, kaslr)?;
    let memory = memory.share();

    let command_line = command_line::assemble(arguments, root_arguments, virtio)?;
    arch::write_boot_tables(&memory, &kernel, machine, &command_line, virtio, has_tpm)?;
    Ok(LoadedGuest {
        memory,
        entry: kernel.entry,
        kaslr: kernel.kaslr,
        moves: kernel.moves,
        command_line,
    })
}
