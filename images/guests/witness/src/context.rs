//! Says in an error what failed.

use std::io;

/// For `map_err`.
pub fn about(what: &str) -> impl FnOnce(io::Error) -> io::Error {
    move |why| io::Error::other(format!("{what}: {why}"))
}
