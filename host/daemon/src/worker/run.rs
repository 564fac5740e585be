//! A worker's loop: carries messages between its clients, its [`Mender`] and the origins.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rekindle_disk::{Ask, Checkpoint, Outgoing, Pass};
use rekindle_format::{BLOCK_BYTES, FANOUT, ImageName, Stream, layout};
use rekindle_proto::{Connection, Control, HealingPass, Message, Traffic};
use rekindle_repair::{Asker, ClientId, Journal, Mender, MenderParts, RepairStats};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use tokio::task::JoinSet;

use super::{Client, Mail, Mailbox, Workers};
use crate::admission::Release;
use crate::disk_file::DiskFile;
use crate::journal::FileJournal;
use crate::listener::Caller;
use crate::origins::Source;
use crate::state::DomainState;
use crate::{holders, lock};

/// The mailbox's token; those of clients count up from it.
const MAILBOX: u64 = 0;
const REST_AFTER: Duration = Duration::from_secs(1);

struct Peer {
    connection: Connection,
    watches_writable: bool,
    is_drive: bool,
    caller: Caller,
    _holds: (File, File),
}

pub(super) struct Worker {
    mender: Mender,
    name: ImageName,
    sources: Vec<Source>,
    state: DomainState,
    stream: Stream,
    only_checks: bool,
    mailbox: Arc<Mailbox>,
    workers: Arc<Workers>,
    /// The budget allows the healer no fetch before this.
    background_at: Instant,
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
        workers: Arc<Workers>,
    ) -> io::Result<Self> {
        let Release { manifest, disk: stream, state, .. } = release;
        let (tree, index) = (state.tree(&stream).open()?, state.index(&stream).open()?);
        let (copies, journal): (_, Box<dyn Journal>) = match &disk {
            Some(disk) => {
                let files = [disk.file.clone(), tree.clone(), index.clone()];
                let journal = FileJournal::open(&state, &stream, &disk.path, files);
                (holders::join(&state, disk)?, Box::new(journal))
            }
            None => (holders::none(&state)?, Box::new(NoJournal)),
        };
        let cache = disk.as_ref().and_then(|disk| disk.file.cache().cloned());
        let parts = MenderParts {
            stream: stream.clone(),
            room: Box::new(move || cache.as_ref().map_or(Ok(()), |cache| cache.room_to_heal())),
            packs: manifest.packs,
            origins: sources.iter().map(|source| source.origin.to_string()).collect(),
            tree,
            index,
            copies,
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
            state,
            stream,
            only_checks: disk.is_none(),
            mailbox,
            workers,
            background_at: Instant::now(),
            fetches: JoinSet::new(),
            epoll,
            peers: HashMap::new(),
            last_client: MAILBOX,
        })
    }

    /// Returns on [`Mail::Stop`], or when it has no client left.
    pub(super) fn run(&mut self) -> io::Result<()> {
        let mut events = Vec::with_capacity(256);
        let mut is_rested = true;
        while !(self.peers.is_empty() && self.workers.retire(&self.mailbox)) {
            let now = Instant::now();
            self.mender.tick(now);
            self.start_fetches(now);
            let budget_at = Some(self.background_at).filter(|at| *at > now);
            let wake_in = self
                .mender
                .wake_at(now)
                .into_iter()
                .chain(budget_at)
                .min()
                .map(|at| at.saturating_duration_since(now));
            let timeout = wake_in.or((!is_rested).then_some(REST_AFTER));
            let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
            events.clear();
            match epoll::wait(&self.epoll, spare_capacity(&mut events), timeout.as_ref()) {
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
            is_rested = events.is_empty() && wake_in != Some(Duration::ZERO);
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
            lock(&self.mailbox.status).traffic = traffic(self.mender.stats());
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
        connection.attach(client.files.map(Into::into));
        connection.queue(&Control::Opened(client.opened).into())?;
        epoll::add(&self.epoll, &connection, EventData::new_u64(id), EventFlags::IN)?;
        let Client { is_drive, caller, holds: _holds, .. } = client;
        self.peers
            .insert(id, Peer { connection, watches_writable: false, is_drive, caller, _holds });
        self.publish_drives();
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
                    if let Ask::Record(checkpoint) = ask {
                        self.publish_healing(checkpoint);
                    }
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
            self.publish_drives();
            if self.peers.is_empty() {
                self.state.touch(crate::state::content_id(&self.stream));
            }
        }
    }

    fn publish_drives(&self) {
        let drives = self.peers.values().filter(|peer| peer.is_drive);
        let mut status = lock(&self.mailbox.status);
        status.drives = drives.map(|peer| peer.caller.pid).collect();
        status.drives.sort_unstable();
    }

    fn publish_healing(&self, Checkpoint { pass, span }: Checkpoint) {
        let spans = self.stream.size.div_ceil(FANOUT * BLOCK_BYTES);
        let percent = (span.min(spans) * 100 / spans) as u8;
        lock(&self.mailbox.status).healing = Some(match pass {
            Pass::Survey => HealingPass::Checking { percent },
            Pass::Fetch => HealingPass::Fetching { percent },
            Pass::Copy => HealingPass::Copying { percent },
            Pass::Whole => HealingPass::Whole,
        });
    }

    fn start_fetches(&mut self, now: Instant) {
        while self.fetches.try_join_next().is_some() {}
        while let Some(fetch) = self.mender.next_fetch(now, now >= self.background_at) {
            if fetch.background {
                self.background_at =
                    lock(&self.workers.budget).spend(now, fetch.range.end - fetch.range.start);
            }
            let (source, mailbox) = (self.sources[fetch.origin].clone(), self.mailbox.clone());
            let path = layout::pack(&self.name, &fetch.pack);
            let task = async move {
                mailbox.post(Mail::Fetched(fetch.id, source.read_range(&path, fetch.range).await));
            };
            self.fetches.spawn_on(task, &self.workers.runtime);
        }
    }
}

fn traffic(stats: RepairStats) -> Traffic {
    let RepairStats { fetched_blocks, copied_blocks, zeroed_blocks, fetched_bytes, requests } =
        stats;
    Traffic { fetched_blocks, copied_blocks, zeroed_blocks, fetched_bytes, requests }
}
