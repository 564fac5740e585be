//! A worker's loop: carries messages between its clients, its [`Repairer`] and the origins.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rekindle_format::SPAN_BYTES;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::mailbox::{Client, Mail, Mailbox, Sharing};
use crate::lock;
use crate::os::HostFile;
use crate::protocol::{
    Checkpoint, ClientMessage, Connection, Control, HealingPass, Message, Pass, Request,
};
use crate::repairer::{ClientId, Fetch, FetchId, Repairer, RepairerParts, Requester};

/// The mailbox's token; those of clients count up from it.
const MAILBOX: u64 = 0;
const REST_EVERY: Duration = Duration::from_secs(1);

/// A disk file's map and lenders, by their slots.
pub type LenderFiles = Arc<BTreeMap<u32, Arc<HostFile>>>;

/// What a worker needs of the daemon. Dropping it aborts the fetches that are under way.
pub trait Backend {
    /// Its bytes and its outcome come to the worker's mailbox.
    fn start_fetch(&mut self, fetch: Fetch);

    /// The fetch is over, or `is_stalled` and must be aborted.
    fn end_fetch(&mut self, id: FetchId, is_stalled: bool);

    /// Whether a new worker would do better. The clients then reconnect to one.
    fn should_restart(&self) -> bool;

    /// A client has come. From now on the disk file borrows only what that one may read too.
    fn restrict_sharing(&self, sharing: Sharing);

    /// The same `Arc`, until they change.
    fn lenders(&self) -> LenderFiles;

    /// A drive's place in the pool, which lasts until it is dropped, and the drive's link to it.
    fn join_pool(&mut self) -> Option<(Box<dyn Send>, OwnedFd)>;

    /// The last client has left.
    fn note_unused(&self);
}

struct Peer {
    connection: Connection,
    watches_writable: bool,
    drive_pid: Option<i32>,
    /// Those that it has been sent, if it takes any.
    lenders: Option<LenderFiles>,
    /// Its locks, its permits and its place in the pool.
    guards: Vec<Box<dyn Send>>,
}

impl Peer {
    /// Attaches those that it lacks to its next message, and returns their slots.
    fn attach_lenders(&mut self, current: &LenderFiles) -> io::Result<Vec<u32>> {
        let Some(sent) = self.lenders.as_mut().filter(|sent| !Arc::ptr_eq(sent, current)) else {
            return Ok(Vec::new());
        };
        let sent = std::mem::replace(sent, current.clone());
        let mut slots = Vec::new();
        for (slot, file) in current.iter() {
            if sent.get(slot).is_none_or(|sent| !Arc::ptr_eq(sent, file)) {
                self.connection.attach([file.reopen()?.into()]);
                slots.push(*slot);
            }
        }
        Ok(slots)
    }

    fn send_lenders(&mut self, current: &LenderFiles) -> io::Result<()> {
        let slots = self.attach_lenders(current)?;
        if slots.is_empty() {
            Ok(())
        } else {
            self.connection.queue(&Control::Lenders { slots }.into())
        }
    }
}

pub(super) struct Worker<B> {
    repairer: Repairer,
    backend: B,
    spans: u64,
    only_checks: bool,
    mailbox: Arc<Mailbox>,
    epoll: OwnedFd,
    peers: HashMap<ClientId, Peer>,
    last_client: ClientId,
    /// Those that all peers have been told of.
    announced: LenderFiles,
    _span: tracing::span::EnteredSpan,
}

impl<B: Backend> Worker<B> {
    pub(super) fn new(
        parts: RepairerParts,
        backend: B,
        only_checks: bool,
        mailbox: Arc<Mailbox>,
    ) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &mailbox.doorbell, EventData::new_u64(MAILBOX), EventFlags::IN)?;
        let release = lock(&mailbox.status).release.clone();
        let release = format!("{}:{}", release.name, release.version);
        Ok(Self {
            spans: parts.stream.size.div_ceil(SPAN_BYTES),
            repairer: Repairer::new(parts).map_err(io::Error::other)?,
            _span: tracing::warn_span!("disk", release).entered(),
            backend,
            only_checks,
            mailbox,
            epoll,
            peers: HashMap::new(),
            last_client: MAILBOX,
            announced: LenderFiles::default(),
        })
    }

    /// Returns on [`Mail::Stop`], when another would do better, or when it has no client left and
    /// `retire` agrees.
    pub(super) fn run(&mut self, retire: impl Fn() -> bool) -> io::Result<()> {
        let mut events = Vec::with_capacity(256);
        let mut rest_at = None::<Instant>;
        while !(self.peers.is_empty() && retire()) {
            let now = Instant::now();
            let wake_at = self.repairer.wake_at(now).into_iter().chain(rest_at).min();
            let timeout = wake_at.and_then(|at| at.saturating_duration_since(now).try_into().ok());
            events.clear();
            match epoll::wait(&self.epoll, spare_capacity(&mut events), timeout.as_ref()) {
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
            for token in events.iter().map(|event| event.data.u64()).filter(|it| *it != MAILBOX) {
                let received = self.receive(token);
                self.settle(token, received);
            }
            // Taken first: all that had arrived by then is read before a fetch is judged as stalled.
            let now = Instant::now();
            if !self.read_mail() {
                return Ok(());
            }
            self.repairer.tick(now);
            self.send_responses();
            self.start_fetches();
            if rest_at.take_if(|at| *at <= now).is_some() {
                self.repairer.rest();
                if self.backend.should_restart() {
                    return Ok(());
                }
            }
            if !events.is_empty() {
                rest_at.get_or_insert(now + REST_EVERY);
            }
            lock(&self.mailbox.status).traffic = self.repairer.traffic();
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
                Mail::Fetched(id, bytes, outcome) => {
                    if !bytes.is_empty() {
                        self.repairer.received(Instant::now(), id, &bytes);
                    }
                    if let Some(outcome) = outcome {
                        self.backend.end_fetch(id, false);
                        self.repairer.ended(Instant::now(), id, outcome);
                    }
                    self.send_responses();
                }
                Mail::Skipped(id, count) => self.repairer.skipped(Instant::now(), id, count),
                Mail::Restore(blocks, outcome) => {
                    let _ = outcome.send(self.repairer.restore(Instant::now(), &blocks).is_ok());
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
        let Client { mut opened, drive_pid, files, sharing, takes_pool, guard } = client;
        sharing.into_iter().for_each(|sharing| self.backend.restrict_sharing(sharing));
        connection.attach(files.map(Into::into));
        let lenders = (sharing > Some(Sharing::Nothing)).then(LenderFiles::default);
        let guards = vec![guard];
        let mut peer = Peer { connection, watches_writable: false, drive_pid, lenders, guards };
        opened.lenders = peer.attach_lenders(&self.backend.lenders())?;
        if let Some((membership, link)) = takes_pool.then(|| self.backend.join_pool()).flatten() {
            peer.guards.push(membership);
            peer.connection.attach([link]);
            opened.has_pool = true;
        }
        peer.connection.queue(&Control::Opened(opened).into())?;
        epoll::add(&self.epoll, &peer.connection, EventData::new_u64(id), EventFlags::IN)?;
        self.peers.insert(id, peer);
        self.publish_drives();
        self.repairer.connect();
        self.receive(id)
    }

    fn receive(&mut self, client: ClientId) -> io::Result<()> {
        self.peers.get_mut(&client).map_or(Ok(false), |peer| peer.connection.fill())?;
        while let Some(peer) = self.peers.get_mut(&client)
            && let Some(message) = peer.connection.take()?
        {
            match message {
                Message::ClientMessage(ClientMessage::Request(request_id, request))
                    if !self.only_checks || matches!(request, Request::Hashes { .. }) =>
                {
                    self.repairer.submit(Instant::now(), Requester { client, request_id }, request);
                    if let Request::Record(checkpoint) = request {
                        self.publish_healing(checkpoint);
                    }
                }
                Message::ClientMessage(ClientMessage::Cancel(request_id)) => {
                    self.repairer.cancel(Requester { client, request_id })
                }
                Message::Control(control) if *control == Control::GetTraffic => {
                    peer.connection.queue(&Control::Traffic(self.repairer.traffic()).into())?;
                }
                _ => return Err(io::Error::other("the message is out of place")),
            }
            self.send_responses();
        }
        Ok(())
    }

    fn send_responses(&mut self) {
        // First, since a response may speak of a block that a new lender has.
        let lenders = self.backend.lenders();
        if !Arc::ptr_eq(&std::mem::replace(&mut self.announced, lenders.clone()), &lenders) {
            for client in Vec::from_iter(self.peers.keys().copied()) {
                let sent =
                    self.peers.get_mut(&client).map_or(Ok(()), |it| it.send_lenders(&lenders));
                self.settle(client, sent);
            }
        }
        let mut answered = BTreeSet::new();
        for (Requester { client, request_id }, response) in
            std::mem::take(&mut self.repairer.responses)
        {
            let Some(peer) = self.peers.get_mut(&client) else { continue };
            match peer.connection.queue(&Message::Response(request_id, response)) {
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
            self.repairer.disconnect(client);
            self.publish_drives();
            if self.peers.is_empty() {
                self.backend.note_unused();
            }
        }
    }

    fn publish_drives(&self) {
        let mut status = lock(&self.mailbox.status);
        status.drives = self.peers.values().filter_map(|peer| peer.drive_pid).collect();
        status.drives.sort_unstable();
    }

    fn publish_healing(&self, Checkpoint { pass, span }: Checkpoint) {
        let percent = (span.min(self.spans) * 100 / self.spans) as u8;
        lock(&self.mailbox.status).healing = Some(match pass {
            Pass::Survey => HealingPass::Checking { percent },
            Pass::Fetch => HealingPass::Fetching { percent },
            Pass::Copy => HealingPass::Copying { percent },
            Pass::Whole => HealingPass::Whole,
        });
    }

    fn start_fetches(&mut self) {
        self.repairer.cancelled.drain(..).for_each(|id| self.backend.end_fetch(id, true));
        while let Some(fetch) = self.repairer.next_fetch(Instant::now()) {
            self.backend.start_fetch(fetch);
        }
    }
}
