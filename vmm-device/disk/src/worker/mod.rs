//! The daemon's side of a verified image: runs a [`Repairer`](crate::repairer::Repairer) for each
//! disk that has clients, on a thread that ends with the last of them.
//!
//! The daemon admits the clients, opens the files and makes the fetches, so nothing here knows
//! keys, the state folder or HTTP.

mod event_loop;
mod mailbox;
mod pool;

pub use event_loop::{Backend, LenderFiles};
pub use mailbox::{Client, Mail, Mailbox, Sharing};
pub use pool::{WorkerKey, WorkerPool};
