//! Sockets that serve only named images, for monitors that are not to be trusted with more.
//!
//! A grant lasts for as long as its socket stays in the file system, across restarts of the daemon.

use std::collections::BTreeMap;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use rekindle_disk::os::socket::Socket;
use rekindle_disk::protocol::{Grant, Refusal};
use tokio::runtime::Handle;

use super::listener::{Handler, Listener};
use crate::lock;
use crate::state::State;

const MAX_GRANTS: usize = 4096;

pub(crate) struct Grants {
    state: Arc<State>,
    runtime: Handle,
    sockets: Mutex<BTreeMap<PathBuf, (Arc<Grant>, Listener)>>,
}

impl Grants {
    pub(crate) fn new(state: Arc<State>, runtime: Handle) -> Self {
        Self { state, runtime, sockets: Mutex::default() }
    }

    pub(crate) fn add(&self, grant: Grant, handler: Handler) -> Result<(), Refusal> {
        let mut grants = lock(&self.sockets);
        let path = grant.socket.clone();
        let standing = grants.get(&path).filter(|(_, listener)| listener.socket.is_in_place());
        if standing.is_some_and(|(same, _)| **same == grant) {
            return Ok(());
        }
        if !path.is_absolute() || grants.len() >= MAX_GRANTS {
            return Err(Refusal::failed(format!(
                "a grant needs an absolute path, and there can be {MAX_GRANTS}"
            )));
        }
        let socket = Socket::bind_lasting(&path).map_err(Refusal::failed)?;
        let record = serde_json::to_vec(&grant).map_err(Refusal::failed)?;
        if let Err(error) = self.state.grant(&path).replace(&record) {
            tracing::warn!("the grant at {path:?} will not outlast the daemon: {}", error.kind());
        }
        let grant = Arc::new(grant);
        let listener = Listener::start(&self.runtime, socket, Some(grant.clone()), handler)
            .map_err(Refusal::failed)?;
        grants.insert(path, (grant, listener));
        Ok(())
    }

    /// Takes up the grants of the daemon before.
    pub(crate) fn restore(&self, handler: &Handler) {
        for record in self.state.grants() {
            let is_wanted = |grant: &Grant| {
                grant.socket.symlink_metadata().is_ok_and(|found| found.file_type().is_socket())
            };
            match record.read_json().filter(is_wanted).map(|grant| self.add(grant, handler.clone()))
            {
                Some(Ok(())) => {}
                Some(Err(refusal)) => tracing::warn!("a grant could not be taken up: {refusal}"),
                None => record.remove(),
            }
        }
    }

    pub(crate) fn status(&self) -> Vec<Grant> {
        lock(&self.sockets).values().map(|(grant, _)| (**grant).clone()).collect()
    }

    /// Ends those whose socket is gone.
    pub(crate) fn sweep(&self) {
        for (path, _) in
            lock(&self.sockets).extract_if(.., |_, (_, listener)| !listener.socket.is_in_place())
        {
            self.state.grant(&path).remove();
        }
    }
}
