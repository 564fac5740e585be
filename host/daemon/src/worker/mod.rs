//! Gives the disk engine's workers what only the daemon has: files, space and origins.

mod backend;
mod lenders;
mod parts;
mod pooling;
mod relatives;

use std::sync::Arc;

use rekindle_disk::congestion::Budget;
use rekindle_disk::page_pool::PagePool;
use rekindle_disk::protocol::Connection;
use rekindle_disk::worker::{Client, Mailbox, WorkerKey, WorkerPool};
use tokio::runtime::Handle;

use self::backend::DaemonBackend;
use self::parts::Opened;
use self::pooling::Pooling;
use crate::admission::{OriginClient, Release};
use crate::disk_file::DiskFile;
use crate::state::State;

/// An admitted client, and all that a worker for it would need.
pub(crate) struct Assignment {
    pub(crate) release: Release,
    pub(crate) origins: Vec<OriginClient>,
    /// `None` for a client that only checks, and needs nothing but the tree.
    pub(crate) disk: Option<DiskFile>,
    pub(crate) client: Client,
}

#[derive(Clone)]
pub(crate) struct Workers {
    pub(crate) pool: Arc<WorkerPool>,
    pub(crate) page_pool: Arc<PagePool>,
    runtime: Handle,
    budget: Budget,
    state: Arc<State>,
}

impl Workers {
    pub(crate) fn new(
        runtime: Handle,
        budget: Budget,
        state: Arc<State>,
        page_pool: PagePool,
    ) -> Self {
        Self { pool: Arc::default(), page_pool: page_pool.into(), runtime, budget, state }
    }

    pub(crate) fn assign(&self, assignment: Assignment, connection: Connection) {
        let Assignment { release, origins, disk, client } = assignment;
        let key = WorkerKey {
            domain: release.domain.name().to_owned(),
            release: release.id,
            origins: origins.iter().map(|origin| origin.address.clone()).collect(),
            disk: disk.as_ref().map(|disk| (disk.path.clone(), disk.identity())),
        };
        let manifest = release.signed.clone();
        let Self { runtime, budget, state, page_pool, .. } = self.clone();
        let open = move |mailbox: Arc<Mailbox>| {
            let waker = mailbox.clone().into();
            let Opened { parts, missing, lenders, tree } =
                parts::open(&release, &origins, disk.as_ref(), &state, budget, waker)?;
            let pooling = disk.and_then(|disk| Pooling::new(page_pool, &release, &disk, tree));
            let running = Default::default();
            Ok((
                parts,
                DaemonBackend {
                    release,
                    state,
                    missing,
                    lenders,
                    pooling,
                    origins,
                    mailbox,
                    runtime,
                    running,
                },
            ))
        };
        self.pool.assign(key, manifest, (client, connection), open);
    }
}
