//! Finds each client the worker of its disk, or starts one.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use rekindle_format::{Digest, Manifest, Signed};

use super::event_loop::{Backend, Worker};
use super::mailbox::{Client, Mail, Mailbox};
use crate::lock;
use crate::protocol::{Connection, DiskStatus, Refusal, Traffic};
use crate::repairer::RepairerParts;

/// How long a stopping daemon waits for workers to record their progress.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// Clients with the same key share a worker, and so their fetches.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct WorkerKey {
    pub domain: String,
    pub release: Digest,
    pub origins: Vec<String>,
    /// The file's path, device and inode. `None` for clients that need nothing but the tree.
    pub disk: Option<(PathBuf, Option<(u64, u64)>)>,
}

#[derive(Default)]
struct Registry {
    mailboxes: HashMap<WorkerKey, Arc<Mailbox>>,
    /// Includes those that have left `mailboxes` and are still closing their files.
    threads: usize,
    /// Of the workers that have left `mailboxes`.
    past_traffic: Traffic,
}

impl Registry {
    fn remove(&mut self, own: &Mailbox) {
        for (_, mailbox) in self.mailboxes.extract_if(|_, mailbox| std::ptr::eq(&**mailbox, own)) {
            self.past_traffic += lock(&mailbox.status).traffic;
        }
    }
}

#[derive(Default)]
pub struct WorkerPool {
    registry: Mutex<Registry>,
    thread_ended: Condvar,
}

impl WorkerPool {
    /// The disks in use, and the traffic of all disks so far.
    pub fn status(&self) -> (Vec<DiskStatus>, Traffic) {
        let registry = lock(&self.registry);
        let mut disks = Vec::new();
        let mut traffic = registry.past_traffic;
        for (key, mailbox) in &registry.mailboxes {
            let status = lock(&mailbox.status);
            traffic += status.traffic;
            disks.extend(key.disk.as_ref().map(|_| status.clone()));
        }
        disks.sort_by(|one, other| (&one.release, &one.disk).cmp(&(&other.release, &other.disk)));
        (disks, traffic)
    }

    /// Of the releases in use, by their ids.
    pub fn manifests(&self) -> HashMap<Digest, Signed<Manifest>> {
        let registry = lock(&self.registry);
        registry.mailboxes.iter().map(|(key, own)| (key.release, own.manifest.clone())).collect()
    }

    /// If `key` has no worker, a new one calls `open` on its own thread.
    pub fn assign<B: Backend>(
        self: &Arc<Self>,
        key: WorkerKey,
        manifest: Signed<Manifest>,
        (client, connection): (Client, Connection),
        open: impl FnOnce(Arc<Mailbox>) -> io::Result<(RepairerParts, B)> + Send + 'static,
    ) {
        // Held while posting, so that a worker cannot retire with a client in its mailbox.
        let mut registry = lock(&self.registry);
        if !registry.mailboxes.contains_key(&key) {
            let mailbox = Mailbox::new(&client.opened, manifest);
            match mailbox.and_then(|mailbox| self.spawn(mailbox, key.disk.is_none(), open)) {
                Ok(mailbox) => registry.mailboxes.insert(key.clone(), mailbox),
                Err(why) => return connection.refuse(cannot_serve(&why)),
            };
            registry.threads += 1;
        }
        registry.mailboxes[&key].post(Mail::Client(Box::new((client, connection))));
    }

    pub fn stop(&self) {
        let registry = lock(&self.registry);
        registry.mailboxes.values().for_each(|mailbox| mailbox.post(Mail::Stop));
        let waited =
            self.thread_ended.wait_timeout_while(registry, STOP_TIMEOUT, |left| left.threads > 0);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
    }

    fn spawn<B: Backend>(
        self: &Arc<Self>,
        mailbox: Mailbox,
        only_checks: bool,
        open: impl FnOnce(Arc<Mailbox>) -> io::Result<(RepairerParts, B)> + Send + 'static,
    ) -> io::Result<Arc<Mailbox>> {
        let mailbox = Arc::new(mailbox);
        let own = mailbox.clone();
        let pool = self.clone();
        std::thread::Builder::new().name("disk".to_owned()).spawn(move || {
            let outcome = open(own.clone()).and_then(|(parts, backend)| {
                Worker::new(parts, backend, only_checks, own.clone())?.run(|| pool.retire(&own))
            });
            let mut registry = lock(&pool.registry);
            registry.remove(&own);
            for mail in own.take() {
                if let (Mail::Client(waiting), Err(why)) = (mail, &outcome) {
                    waiting.1.refuse(cannot_serve(why));
                }
            }
            registry.threads -= 1;
            pool.thread_ended.notify_all();
        })?;
        Ok(mailbox)
    }

    /// Takes an idle worker off the list, unless a client is on its way to it.
    fn retire(&self, mailbox: &Mailbox) -> bool {
        let mut registry = lock(&self.registry);
        let is_wanted = mailbox.has_client();
        if !is_wanted {
            registry.remove(mailbox);
        }
        !is_wanted
    }
}

fn cannot_serve(why: &io::Error) -> Refusal {
    Refusal::failed(format!("the daemon cannot serve another disk: {why}"))
}
