//! Why the server cannot start.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error("cannot serve {path:?}: {cause}; name the folder that `rekindle publish` wrote to")]
    Repo { path: PathBuf, cause: io::Error },
    #[error("cannot listen on {0}: it is in use; stop what listens there, or choose another port")]
    InUse(SocketAddr),
    #[error("cannot listen on {address}: {cause}; choose another address")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("cannot use the TLS {what} {path:?}: {why}")]
    Tls { what: &'static str, path: PathBuf, why: String },
    #[error("cannot start the server: {0}")]
    Start(io::Error),
}
