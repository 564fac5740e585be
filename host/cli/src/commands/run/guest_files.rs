//! Finds the files that we bring for guests.

use std::path::PathBuf;

use rekindle_disk::protocol::Refusal;

const VARIABLE: &str = "REKINDLE_GUEST_DIR";
const INSTALLED: &str = "/usr/share/rekindle";

#[derive(Clone, Copy, Debug)]
pub enum GuestFile {
    Kernel,
    /// An initrd.
    Agent,
    /// The first process of an attested guest.
    Witness,
}

/// Looks in `$REKINDLE_GUEST_DIR` alone if that is set. Otherwise looks in `guest` beside this
/// program, in `../share/rekindle` from there, and in `/usr/share/rekindle`.
pub fn find_guest_file(file: GuestFile) -> Result<PathBuf, Refusal> {
    let (name, what) = match file {
        GuestFile::Kernel => ("kernel", "default kernel"),
        GuestFile::Agent => ("agent.cpio", "guest agent"),
        GuestFile::Witness => ("rekindle-witness", "witness for attested guests"),
    };
    let folders: Vec<PathBuf> = match std::env::var_os(VARIABLE).filter(|set| !set.is_empty()) {
        Some(folder) => vec![folder.into()],
        None => {
            let own = std::env::current_exe().unwrap_or_default();
            let near = ["guest", "../share/rekindle"].map(|folder| own.with_file_name(folder));
            near.into_iter().chain([INSTALLED.into()]).collect()
        }
    };
    folders.iter().map(|folder| folder.join(name)).find(|path| path.is_file()).ok_or_else(|| {
        Refusal::failed(format!(
            "there is no {what} ({name}) in {folders:?}; in Rekindle's source, \
             `images/guests/install {:?}` makes it",
            folders[0]
        ))
    })
}
