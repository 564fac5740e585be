//! How other threads reach a worker, and see how it is doing.

use std::fs::File;
use std::io;
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Mutex};
use std::task::Wake;

use rekindle_format::{Block, Manifest, Signed};

use crate::lock;
use crate::os::Doorbell;
use crate::protocol::{Connection, DiskStatus, Opened, Traffic};
use crate::repairer::{FetchFailure, FetchId};

/// Which other disk files a client may be handed, to read the blocks that its own borrows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sharing {
    Nothing,
    /// Those of its image's other releases, and of public domains.
    OwnName,
    Domain,
}

/// A client that the daemon has admitted.
pub struct Client {
    pub opened: Opened,
    /// Its process, if it serves a guest.
    pub drive_pid: Option<i32>,
    /// The disk file and the tree, which go to the client.
    pub files: [File; 2],
    /// `None` if its disk file is one that never borrows.
    pub sharing: Option<Sharing>,
    pub takes_pool: bool,
    /// The daemon's locks and permits for it, which are dropped when it leaves.
    pub guard: Box<dyn Send>,
}

pub enum Mail {
    Client(Box<(Client, Connection)>),
    /// A fetch's next bytes, and its outcome if it has ended.
    Fetched(FetchId, Vec<u8>, Option<Result<(), FetchFailure>>),
    /// So many bytes have come that lie before its range.
    Skipped(FetchId, u64),
    /// Verified blocks that the disk file has lost. The sender waits to hear if they were stored.
    Restore(Vec<(u64, Block)>, SyncSender<bool>),
    Stop,
}

/// Bounded by the admissions, the fetches and the one restore that may be under way.
pub struct Mailbox {
    mail: Mutex<Vec<Mail>>,
    pub(super) doorbell: Doorbell,
    /// What the worker last said of itself.
    pub(super) status: Mutex<DiskStatus>,
    pub(super) manifest: Signed<Manifest>,
}

impl Mailbox {
    pub(super) fn new(opened: &Opened, manifest: Signed<Manifest>) -> io::Result<Self> {
        let status = Mutex::new(DiskStatus {
            release: opened.release_name(),
            id: manifest.id(),
            revoked: None,
            disk: opened.disk.clone(),
            drives: Vec::new(),
            healing: None,
            traffic: Traffic::default(),
        });
        Ok(Self { mail: Mutex::default(), doorbell: Doorbell::new()?, status, manifest })
    }

    pub fn post(&self, mail: Mail) {
        lock(&self.mail).push(mail);
        self.doorbell.ring();
    }

    pub(super) fn take(&self) -> Vec<Mail> {
        self.doorbell.reset();
        std::mem::take(&mut lock(&self.mail))
    }

    pub(super) fn has_client(&self) -> bool {
        lock(&self.mail).iter().any(|mail| matches!(mail, Mail::Client(_)))
    }
}

impl Wake for Mailbox {
    fn wake(self: Arc<Self>) {
        self.doorbell.ring();
    }
}
