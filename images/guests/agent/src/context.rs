//! Says in an error what failed.

use std::fmt::Display;
use std::io;

/// For `map_err`.
pub fn about<E: Into<io::Error>>(what: impl Display) -> impl FnOnce(E) -> io::Error {
    move |why| {
        let why = why.into();
        io::Error::new(why.kind(), format!("{what}: {why}"))
    }
}
