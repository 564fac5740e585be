//! The file format of an overlay, which holds one VM's writes. A snapshot's release has frozen ones
//! among its streams.

mod error;
mod header;
pub mod layout;

pub use error::OverlayError;
pub use header::{Binding, Header, MAGIC, drive_size};
