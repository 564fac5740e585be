//! One thread for each disk that has clients. It ends with the last of them.

mod run;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use rekindle_format::Digest;
use rekindle_proto::{Connection, Opened, Refusal};
use rekindle_repair::{FetchFailure, FetchId};
use rustix::event::EventfdFlags;
use tokio::runtime::Handle;

use self::run::Worker;
use crate::admission::Release;
use crate::disk_file::DiskFile;
use crate::host::refuse;
use crate::lock;
use crate::origins::Source;

/// How long a stopping daemon waits for workers to record their progress.
const STOPPING_TIME: Duration = Duration::from_secs(10);

/// An admitted client, and all that a worker for it would need.
pub(crate) struct Assignment {
    pub(crate) release: Release,
    pub(crate) sources: Vec<Source>,
    /// `None` for a client that only checks, and needs nothing but the tree.
    pub(crate) disk: Option<DiskFile>,
    pub(crate) client: Client,
}

pub(crate) struct Client {
    pub(crate) opened: Opened,
    /// Goes to the client.
    pub(crate) disk_file: File,
    /// Stays here while the client does.
    pub(crate) claim: File,
}

/// Clients with the same key share a worker, and so their fetches.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    domain: String,
    release: Digest,
    origins: Vec<String>,
    disk: Option<(PathBuf, Option<(u64, u64)>)>,
}

enum Mail {
    Client(Box<(Client, Connection)>),
    Fetched(FetchId, Result<Bytes, FetchFailure>),
    Stop,
}

/// Bounded by the admissions and the fetches that may be under way.
struct Mailbox {
    mail: Mutex<Vec<Mail>>,
    bell: OwnedFd,
}

impl Mailbox {
    fn post(&self, mail: Mail) {
        lock(&self.mail).push(mail);
        // It can fail only if it has been rung more often than it can count.
        let _ = rustix::io::write(&self.bell, &1_u64.to_ne_bytes());
    }

    fn take(&self) -> Vec<Mail> {
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        std::mem::take(&mut lock(&self.mail))
    }
}

#[derive(Default)]
struct Registry {
    mailboxes: HashMap<Key, Arc<Mailbox>>,
    /// Includes those that have left `mailboxes` and are still closing their files.
    threads: usize,
}

pub(crate) struct Workers {
    registry: Mutex<Registry>,
    thread_ended: Condvar,
    runtime: Handle,
}

impl Workers {
    pub(crate) fn new(runtime: Handle) -> Arc<Self> {
        Arc::new(Self { registry: Mutex::default(), thread_ended: Condvar::new(), runtime })
    }

    pub(crate) fn assign(self: &Arc<Self>, assignment: Assignment, connection: Connection) {
        let Assignment { release, sources, disk, client } = assignment;
        let key = Key {
            domain: release.domain.name().to_owned(),
            release: release.id,
            origins: sources.iter().map(|source| source.address.clone()).collect(),
            disk: disk.as_ref().map(|disk| (disk.path.clone(), disk.identity())),
        };
        // Held while posting, so that a worker cannot retire with a client in its mailbox.
        let mut registry = lock(&self.registry);
        let mailbox = match registry.mailboxes.get(&key) {
            Some(mailbox) => mailbox.clone(),
            None => match self.spawn(key.clone(), release, sources, disk) {
                Ok(mailbox) => {
                    registry.threads += 1;
                    registry.mailboxes.entry(key).or_insert(mailbox).clone()
                }
                Err(why) => return refuse(connection, cannot_serve(&why)),
            },
        };
        mailbox.post(Mail::Client(Box::new((client, connection))));
    }

    pub(crate) fn stop(&self) {
        let registry = lock(&self.registry);
        registry.mailboxes.values().for_each(|mailbox| mailbox.post(Mail::Stop));
        let waited =
            self.thread_ended.wait_timeout_while(registry, STOPPING_TIME, |left| left.threads > 0);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
    }

    fn spawn(
        self: &Arc<Self>,
        key: Key,
        release: Release,
        sources: Vec<Source>,
        disk: Option<DiskFile>,
    ) -> io::Result<Arc<Mailbox>> {
        let bell = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let mailbox = Arc::new(Mailbox { mail: Mutex::default(), bell });
        let (workers, own) = (self.clone(), mailbox.clone());
        std::thread::Builder::new().name("disk".to_owned()).spawn(move || {
            let worker = Worker::new(release, sources, disk, own.clone(), workers.runtime.clone());
            let outcome = worker.and_then(|mut worker| worker.run(|| workers.retire(&key, &own)));
            let mut registry = lock(&workers.registry);
            registry.mailboxes.retain(|_, mailbox| !Arc::ptr_eq(mailbox, &own));
            for mail in own.take() {
                if let (Mail::Client(waiting), Err(why)) = (mail, &outcome) {
                    refuse(waiting.1, cannot_serve(why));
                }
            }
            registry.threads -= 1;
            workers.thread_ended.notify_all();
        })?;
        Ok(mailbox)
    }

    /// Takes an idle worker off the list, unless a client is on its way to it.
    fn retire(&self, key: &Key, mailbox: &Mailbox) -> bool {
        let mut registry = lock(&self.registry);
        let is_wanted = lock(&mailbox.mail).iter().any(|mail| matches!(mail, Mail::Client(_)));
        if !is_wanted {
            registry.mailboxes.remove(key);
        }
        !is_wanted
    }
}

fn cannot_serve(why: &io::Error) -> Refusal {
    Refusal::failed(format!("the daemon cannot serve another disk: {why}"))
}
