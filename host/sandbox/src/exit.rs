//! How a VM has ended.

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Exit {
    /// A guest that runs its own init has powered off or rebooted.
    PoweredOff,
    Program(ProgramExit),
    /// The guest has stopped before its program ended, as it does on a kernel panic.
    ProgramLost,
    /// The monitor has failed or was stopped, with this status as a shell would give it.
    Monitor(u8),
}

/// All but `was_killed` is the guest's own word.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProgramExit {
    /// The program's exit status, or 128 plus the signal that ended it.
    pub status: u8,
    /// Why the program did not start.
    pub error: Option<String>,
    /// If not, its last output and the writes that it had not flushed may be lost.
    pub is_flushed: bool,
    /// The guest did not power off in time, so the monitor was killed.
    pub was_killed: bool,
}

impl Exit {
    /// For the process that stands for the VM. Only a clean end gives 0.
    pub fn status(&self) -> u8 {
        match self {
            Self::PoweredOff => 0,
            Self::Program(program) => program.status.max((!program.is_flushed).into()),
            Self::ProgramLost => 1,
            Self::Monitor(status) => *status,
        }
    }
}
