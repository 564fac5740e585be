//! Finds the monitor, and the files that Rekindle brings for guests.

use std::path::PathBuf;

use rekindle_disk::protocol::Refusal;

pub const MONITOR: &str = "rekindle-vmm";

#[derive(Clone, Copy, Debug)]
pub enum GuestFile {
    Kernel,
    /// An initrd.
    Agent,
    /// The first process of an attested guest.
    Witness,
}

#[derive(Clone, Debug)]
pub struct Installation {
    pub monitor: PathBuf,
    /// Searched in order.
    pub guest_dirs: Vec<PathBuf>,
}

impl Installation {
    /// The monitor is beside this program, or else on the `PATH`. Guest files are in
    /// `$REKINDLE_GUEST_DIR` alone if that is set. Otherwise they are in `guest` beside this program,
    /// in `../share/rekindle` from there, or in `/usr/share/rekindle`.
    pub fn find() -> Self {
        let own = std::env::current_exe().unwrap_or_default();
        let beside = |name| own.with_file_name(name);
        let guest_dirs = match std::env::var_os("REKINDLE_GUEST_DIR").filter(|it| !it.is_empty()) {
            Some(folder) => vec![folder.into()],
            None => {
                vec![beside("guest"), beside("../share/rekindle"), "/usr/share/rekindle".into()]
            }
        };
        let monitor = Some(beside(MONITOR)).filter(|path| path.exists());
        Self { monitor: monitor.unwrap_or_else(|| MONITOR.into()), guest_dirs }
    }

    pub fn guest_file(&self, file: GuestFile) -> Result<PathBuf, Refusal> {
        let (name, what) = match file {
            GuestFile::Kernel => ("kernel", "default kernel"),
            GuestFile::Agent => ("agent.cpio", "guest agent"),
            GuestFile::Witness => ("rekindle-witness", "witness for attested guests"),
        };
        let folders = &self.guest_dirs;
        folders.iter().map(|folder| folder.join(name)).find(|path| path.is_file()).ok_or_else(
            || {
                Refusal::failed(format!(
                    "there is no {what} ({name}) in {folders:?}; in Rekindle's source, \
                 `images/guests/install {:?}` makes it",
                    folders.first().cloned().unwrap_or_default()
                ))
            },
        )
    }
}
