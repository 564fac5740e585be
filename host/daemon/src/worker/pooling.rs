//! Joins one worker's drives to the pool, and gives the thread that fills it the worker's files.

use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use rekindle_disk::SharedStorage;
use rekindle_disk::os::HostFile;
use rekindle_disk::page_pool::{Filler, ImageKey, Membership, PagePool, PoolSource};
use rekindle_disk::worker::{Mail, Mailbox};
use rekindle_format::ReleaseKind;

use super::lenders::Lenders;
use crate::admission::Release;
use crate::disk_file::DiskFile;

/// The worker may have ended.
const RESTORE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Pooling {
    filler: Filler,
    disk: Arc<HostFile>,
    tree: SharedStorage,
}

impl Pooling {
    pub(super) fn new(
        pool: Arc<PagePool>,
        release: &Release,
        disk: &DiskFile,
        tree: SharedStorage,
    ) -> Option<Self> {
        let key = ImageKey {
            domain: release.domain.name().to_owned(),
            root_hash: release.disk.root_hash,
            size: release.disk.size,
            is_memory: release.kind() == ReleaseKind::Snapshot,
            disk: disk.identity().filter(|_| pool.is_enabled())?,
        };
        Some(Self { filler: Filler::new(pool, key), disk: disk.file.clone(), tree })
    }

    /// A drive that cannot join does without.
    pub(super) fn join(
        &mut self,
        lenders: &Arc<Lenders>,
        mailbox: &Arc<Mailbox>,
    ) -> Option<(Membership, OwnedFd)> {
        // The thread may outlive the worker, and must not keep its files.
        let lenders = Arc::downgrade(lenders);
        let mailbox = Arc::downgrade(mailbox);
        let restore = move |blocks| {
            let (sender, outcome) = mpsc::sync_channel(1);
            let mail = Mail::Restore(blocks, sender);
            let posted = mailbox.upgrade().map(|mailbox| mailbox.post(mail));
            posted.is_some() && outcome.recv_timeout(RESTORE_TIMEOUT) == Ok(true)
        };
        let source = PoolSource {
            disk: self.disk.clone(),
            tree: self.tree.clone(),
            lenders: Box::new(move || lenders.upgrade().map(|it| it.files()).unwrap_or_default()),
            restore: Box::new(restore),
        };
        self.filler.join(source).ok()
    }
}
