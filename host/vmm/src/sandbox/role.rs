//! What a thread is for, which decides its name and what it may do.

use rekindle_disk::os::threads::Kind;

#[derive(Clone, Copy, Debug)]
pub enum Role {
    /// Tells the guest's module of changes.
    Announcer,
    Api,
    /// Hears what the VM's attester says.
    Attester,
    Console,
    /// Waits for the daemon or a vhost-user server, so that the main thread need not.
    Opener,
    /// Supplies the pages of a published snapshot.
    Pager,
    Recovery,
    Signals,
    Vcpu {
        index: u8,
        has_pci: bool,
    },
    /// One that a drive or a device starts for itself.
    Other(Kind),
}
