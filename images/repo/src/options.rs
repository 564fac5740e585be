//! How a process reaches origins and repositories.

use std::path::PathBuf;

use crate::Credentials;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OriginOptions {
    /// Files or folders of certificates to trust, beside the system's.
    pub ca_certs: Vec<PathBuf>,
    /// `None` for the process's own: the usual AWS chain, and the logins of Docker and Podman.
    pub credentials: Option<Credentials>,
}
