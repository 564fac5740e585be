//! A user's VMs, by name. There is no service behind it: each VM has a folder, and a [`Keeper`] in some
//! process, which is alive for as long as its socket there is.
//!
//! ```text
//! sandboxes-UID/vms/NAME/   vm.json, log.N, the keeper's socket, and the VM's in sockets/
//! sandboxes-UID/volumes/    NAME.ext4
//! ```

mod index;
mod keeper;
mod log;
mod record;
mod vm;

pub use self::index::Registry;
pub use self::keeper::{Keeper, Listing};
pub use self::log::LogQuery;
pub use self::record::{State, VmInfo};
pub use self::vm::{STOP_TIMEOUT, Vm};
