//! Says in an error what failed.

use std::fmt::Display;
use std::io;

/// For `map_err`.
pub fn about<E: Display>(what: &str) -> impl FnOnce(E) -> io::Error {
    move |why| io::Error::other(format!("{what}: {why}"))
}
