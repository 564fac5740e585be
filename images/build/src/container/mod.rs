//! Reads container images and tar archives into a [`crate::ext4::Tree`].
//!
//! All input is hostile. No path from a layer is ever used on the host, every digest is checked,
//! and memory is bounded. An error's message is one line, and holds its whole cause.

mod blob;
mod digests;
mod documents;
mod image;
mod layer;
mod local;
mod resolve;
mod saved;
pub(crate) mod tar;

use std::fmt::Display;
use std::io;

pub(crate) use blob::MANIFEST_TYPES;
pub use blob::Store;
pub use image::Image;
pub(crate) use layer::clean;
pub use layer::{add_layer, add_root};
pub use tar::is_tar;

fn invalid(why: impl Display) -> io::Error {
    // Parsers quote their input, which may hold anything.
    io::Error::other(why.to_string().replace(char::is_control, " "))
}

/// For `map_err`: says what the error is about.
fn about<E: Display>(subject: impl Display) -> impl FnOnce(E) -> io::Error {
    move |why| invalid(format_args!("{subject}: {why}"))
}
