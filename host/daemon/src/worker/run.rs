//! A worker's loop: carries messages between its clients, its [`Mender`] and the origins.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rekindle_disk::{Ask, Checkpoint, Outgoing};
use rekindle_format::{ImageName, layout};
use rekindle_proto::{Connection, Control, Message, Traffic};
use rekindle_repair::{Asker, ClientId, Journal, Mender, MenderParts, RepairStats};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use super::{Client, Mail, Mailbox};
use crate::admission::Release;
use crate::disk_file::DiskFile;
use crate::holders;
use crate::journal::FileJournal;
use crate::origins::Source;
use crate::state::{StateFile, content_id};

/// The mailbox's token; those of clients count up from it.
const MAILBOX: u64 = 0;
const REST_AFTER: Duration = Duration::from_secs(1);

struct Peer {
    connection: Connection,
    watches_writable: bool,
    _claim: File,
}

pub(super) struct Worker {
    mender: Mender,
    name: ImageName,
    sources: Vec<Source>,
    tree: Arc<StateFile>,
    only_checks: bool,
    mailbox: Arc<Mailbox>,
    runtime: Handle,
    /// Dropping it ends the fetches that nobody waits for any more.
    fetches: JoinSet<()>,
    epoll: OwnedFd,
    peers: HashMap<ClientId, Peer>,
    last_client: ClientId,
    _span: tracing::span::EnteredSpan,
}

/// For a worker that writes no disk.
struct NoJournal;

impl Journal for NoJournal {
    fn recall(&mut self) -> Checkpoint {
        Checkpoint::default()
    }

    fn record(&mut self, _: Checkpoint) -> io::Result<()> {
        Ok(())
    }
}

impl Worker {
    pub(super) fn new(
        release: Release,
        sources: Vec<Source>,
        disk: Option<DiskFile>,
        mailbox: Arc<Mailbox>,
        runtime: Handle,
    ) -> io::Result<Self> {
        let Release { manifest, disk: stream, state, .. } = release;
        let (tree, index) = (state.tree(&stream).open()?, state.index(&stream).open()?);
        let (library, journal): (_, Box<dyn Journal>) = match &disk {
            Some(disk) => {
                let record = state.holder(holders::id_of(&disk.path), "progress");
                let files = [disk.file.clone(), tree.clone(), index.clone()];
                let journal =
                    FileJournal::new(record, content_id(&stream), disk.path.clone(), files);
                (holders::join(&state, disk)?, Box::new(journal))
            }
            None => (holders::none(&state)?, Box::new(NoJournal)),
        };
        let parts = MenderParts {
            stream,
            packs: manifest.packs,
            origins: sources.iter().map(|source| source.origin.to_string()).collect(),
            tree: tree.clone(),
            index,
            library,
            journal,
            seed: fastrand::u64(..),
        };
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &mailbox.bell, EventData::new_u64(MAILBOX), EventFlags::IN)?;
        let release = format!("{}:{}", manifest.name, manifest.version);
        Ok(Self {
            mender: Mender::new(parts).map_err(io::Error::other)?,
            _span: tracing::warn_span!("disk", release).entered(),
            name: manifest.name,
            sources,
            tree,
            only_checks: disk.is_none(),
            mailbox,
            runtime,
            fetches: JoinSet::new(),
            epoll,
            peers: HashMap::new(),
            last_client: MAILBOX,
        })
    }

    /// Returns on [`Mail::Stop`], or when it has no client and `may_retire`.
    pub(super) fn run(&mut self, may_retire: impl Fn() -> bool) -> io::Result<()> {
        let mut events = Vec::with_capacity(256);
        let mut is_rested = true;
        while !(self.peers.is_empty() && may_retire()) {
            let now = Instant::now();
            self.start_fetches(now);
            let wake_in = self.mender.wake_at(now).map(|at| at - now);
            let timeout = wake_in.or((!is_rested).then_some(REST_AFTER));
            let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
            events.clear();
            match epoll::wait(&self.epoll, spare_capacity(&mut events), timeout.as_ref()) {
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
            is_rested = events.is_empty();
            if is_rested {
                self.mender.rest();
            }
            for token in events.iter().map(|event| event.data.u64()) {
                if token != MAILBOX {
                    let received = self.receive(token);
                    self.settle(token, received);
                } else if !self.read_mail() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// False if the worker is to stop.
    fn read_mail(&mut self) -> bool {
        for mail in self.mailbox.take() {
            match mail {
                Mail::Client(arrival) => {
                    self.last_client += 1;
                    let welcomed = self.welcome(self.last_client, arrival.0, arrival.1);
                    self.settle(self.last_client, welcomed);
                }
                Mail::Fetched(id, result) => {
                    self.mender.fetched(
                        Instant::now(),
                        id,
                        result.as_deref().map_err(Clone::clone),
                    );
                    self.send_answers();
                }
                Mail::Stop => return false,
            }
        }
        true
    }

    fn welcome(
        &mut self,
        id: ClientId,
        client: Client,
        mut connection: Connection,
    ) -> io::Result<()> {
        connection.attach([client.disk_file.into(), self.tree.reopen()?.into()]);
        connection.queue(&Control::Opened(client.opened).into())?;
        epoll::add(&self.epoll, &connection, EventData::new_u64(id), EventFlags::IN)?;
        self.peers.insert(id, Peer { connection, watches_writable: false, _claim: client.claim });
        self.receive(id)
    }

    fn receive(&mut self, client: ClientId) -> io::Result<()> {
        self.peers.get_mut(&client).map_or(Ok(false), |peer| peer.connection.fill())?;
        while let Some(peer) = self.peers.get_mut(&client)
            && let Some(message) = peer.connection.take()?
        {
            match message {
                Message::Outgoing(Outgoing::Ask(ticket, ask))
                    if !self.only_checks || matches!(ask, Ask::Hashes { .. }) =>
                {
                    self.mender.ask(Instant::now(), Asker { client, ticket }, ask);
                }
                Message::Outgoing(Outgoing::Cancel(ticket)) => {
                    self.mender.cancel(Asker { client, ticket })
                }
                Message::Control(control) if *control == Control::GetTraffic => {
                    peer.connection
                        .queue(&Control::Traffic(traffic(self.mender.stats())).into())?;
                }
                _ => return Err(io::Error::other("the message is out of place")),
            }
            self.send_answers();
        }
        Ok(())
    }

    fn send_answers(&mut self) {
        let mut answered = BTreeSet::new();
        for (Asker { client, ticket }, answer) in std::mem::take(&mut self.mender.answers) {
            let Some(peer) = self.peers.get_mut(&client) else { continue };
            match peer.connection.queue(&Message::Answer(ticket, answer)) {
                Ok(()) => drop(answered.insert(client)),
                Err(error) => self.settle(client, Err(error)),
            }
        }
        answered.into_iter().for_each(|client| self.settle(client, Ok(())));
    }

    /// Sends what the client is owed, or drops it after an error. It reconnects if it lives.
    fn settle(&mut self, client: ClientId, so_far: io::Result<()>) {
        let Some(peer) = self.peers.get_mut(&client) else { return };
        let result = so_far.and_then(|()| peer.connection.flush()).and_then(|()| {
            if peer.connection.has_unsent() != peer.watches_writable {
                peer.watches_writable = peer.connection.has_unsent();
                let out = if peer.watches_writable { EventFlags::OUT } else { EventFlags::empty() };
                epoll::modify(
                    &self.epoll,
                    &peer.connection,
                    EventData::new_u64(client),
                    EventFlags::IN | out,
                )?;
            }
            Ok(())
        });
        if result.is_err() {
            // Closing is not enough: a child between fork and exec keeps a descriptor alive.
            let _ = epoll::delete(&self.epoll, &peer.connection);
            self.peers.remove(&client);
            self.mender.disconnect(client);
        }
    }

    fn start_fetches(&mut self, now: Instant) {
        while self.fetches.try_join_next().is_some() {}
        while let Some(fetch) = self.mender.next_fetch(now) {
            let (source, mailbox) = (self.sources[fetch.origin].clone(), self.mailbox.clone());
            let path = layout::pack(&self.name, &fetch.pack);
            let task = async move {
                let result = source.origin.read_range(&path, fetch.range).await;
                mailbox
                    .post(Mail::Fetched(fetch.id, result.map_err(|error| source.failure(error))));
            };
            self.fetches.spawn_on(task, &self.runtime);
        }
    }
}

fn traffic(stats: RepairStats) -> Traffic {
    let RepairStats { fetched_blocks, copied_blocks, zeroed_blocks, fetched_bytes, requests } =
        stats;
    Traffic { fetched_blocks, copied_blocks, zeroed_blocks, fetched_bytes, requests }
}
