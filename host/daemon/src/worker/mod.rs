//! One thread for each disk that has clients. It ends with the last of them.

mod fetches;
mod parts;
mod run;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::Wake;
use std::time::Duration;

use rekindle_disk::congestion::Budget;
use rekindle_disk::protocol::{Connection, DiskStatus, Opened, Refusal, Traffic};
use rekindle_disk::repairer::{FetchFailure, FetchId};
use rekindle_format::{Digest, Manifest, Signed};
use rustix::event::EventfdFlags;
use tokio::runtime::Handle;

use self::run::Worker;
use crate::admission::Release;
use crate::disk_file::DiskFile;
use crate::host::refuse;
use crate::listener::Caller;
use crate::lock;
use crate::origins::OriginClient;
use crate::state::State;

/// How long a stopping daemon waits for workers to record their progress.
const STOPPING_TIME: Duration = Duration::from_secs(10);

/// An admitted client, and all that a worker for it would need.
pub(crate) struct Assignment {
    pub(crate) release: Release,
    pub(crate) sources: Vec<OriginClient>,
    /// `None` for a client that only checks, and needs nothing but the tree.
    pub(crate) disk: Option<DiskFile>,
    pub(crate) client: Client,
}

pub(crate) struct Client {
    pub(crate) opened: Opened,
    pub(crate) is_drive: bool,
    /// The disk file and the tree, which go to the client.
    pub(crate) files: [File; 2],
    /// The daemon's own locks on those, kept while the client is there.
    pub(crate) holds: (File, File),
    pub(crate) caller: Caller,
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
    /// A fetch's next bytes, and its outcome if it has ended.
    Fetched(FetchId, Vec<u8>, Option<Result<(), FetchFailure>>),
    /// So many bytes have come that lie before its range.
    Skipped(FetchId, u64),
    Stop,
}

/// Bounded by the admissions and the fetches that may be under way.
struct Mailbox {
    mail: Mutex<Vec<Mail>>,
    bell: OwnedFd,
    /// What the worker last said of itself.
    status: Mutex<DiskStatus>,
    manifest: Signed<Manifest>,
}

impl Mailbox {
    fn post(&self, mail: Mail) {
        lock(&self.mail).push(mail);
        self.ring();
    }

    fn ring(&self) {
        // It can fail only if it has been rung more often than it can count.
        let _ = rustix::io::write(&self.bell, &1_u64.to_ne_bytes());
    }

    fn take(&self) -> Vec<Mail> {
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        std::mem::take(&mut lock(&self.mail))
    }
}

impl Wake for Mailbox {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}

#[derive(Default)]
struct Registry {
    mailboxes: HashMap<Key, Arc<Mailbox>>,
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

pub(crate) struct Workers {
    registry: Mutex<Registry>,
    thread_ended: Condvar,
    runtime: Handle,
    budget: Budget,
    state: Arc<State>,
}

impl Workers {
    pub(crate) fn new(runtime: Handle, budget: Budget, state: Arc<State>) -> Arc<Self> {
        let registry = Mutex::default();
        Arc::new(Self { registry, thread_ended: Condvar::new(), runtime, budget, state })
    }

    /// The disks in use, and the traffic of all disks so far.
    pub(crate) fn status(&self) -> (Vec<DiskStatus>, Traffic) {
        let registry = lock(&self.registry);
        let (mut disks, mut traffic) = (Vec::new(), registry.past_traffic);
        for (key, mailbox) in &registry.mailboxes {
            let status = lock(&mailbox.status);
            traffic += status.traffic;
            disks.extend(key.disk.as_ref().map(|_| status.clone()));
        }
        disks.sort_by(|one, other| (&one.release, &one.disk).cmp(&(&other.release, &other.disk)));
        (disks, traffic)
    }

    /// Of the releases in use, by their ids.
    pub(crate) fn manifests(&self) -> HashMap<Digest, Signed<Manifest>> {
        let registry = lock(&self.registry);
        registry.mailboxes.iter().map(|(key, own)| (key.release, own.manifest.clone())).collect()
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
            None => match self.spawn(&client.opened, release, sources, disk) {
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
        opened: &Opened,
        release: Release,
        sources: Vec<OriginClient>,
        disk: Option<DiskFile>,
    ) -> io::Result<Arc<Mailbox>> {
        let bell = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let status = Mutex::new(DiskStatus {
            release: opened.release_name(),
            id: release.id,
            revoked: None,
            disk: opened.disk.clone(),
            drives: Vec::new(),
            healing: None,
            traffic: Traffic::default(),
        });
        let manifest = release.signed.clone();
        let mailbox = Arc::new(Mailbox { mail: Mutex::default(), bell, status, manifest });
        let (workers, own) = (self.clone(), mailbox.clone());
        std::thread::Builder::new().name("disk".to_owned()).spawn(move || {
            let worker = Worker::new(release, sources, disk, own.clone(), workers.clone());
            let outcome = worker.and_then(|mut worker| worker.run());
            let mut registry = lock(&workers.registry);
            registry.remove(&own);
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
    fn retire(&self, mailbox: &Mailbox) -> bool {
        let mut registry = lock(&self.registry);
        let is_wanted = lock(&mailbox.mail).iter().any(|mail| matches!(mail, Mail::Client(_)));
        if !is_wanted {
            registry.remove(mailbox);
        }
        !is_wanted
    }
}

fn cannot_serve(why: &io::Error) -> Refusal {
    Refusal::failed(format!("the daemon cannot serve another disk: {why}"))
}
