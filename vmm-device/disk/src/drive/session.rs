//! A client's session with the daemon for one release. When the daemon goes away it reconnects
//! and repeats what was open, so that its user only sees late answers.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rekindle_format::{Geometry, ImageRef};

use crate::drive::poller::Poller;
use crate::drive::target::{COMMAND_TIMEOUT, Target};
use crate::os::HostFile;
use crate::page_pool::PoolClient;
use crate::protocol::{
    ClientMessage, Connection, Control, MAX_OPEN_REQUESTS, Message, Opened, Refusal, Request,
    RequestId, Response, Traffic, client,
};
use crate::{ImageFiles, Leaf, MAX_LENDERS, MappedDisk, Tree};

const RETRY_AFTER: Duration = Duration::from_millis(100);
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(2);
/// So that a flood of answers leaves time for other work.
const READS_PER_POLL: usize = 16;

pub(crate) enum Event {
    Response(RequestId, Response),
    /// After a reconnection, [`Session::files`] are other files than before.
    NewFiles,
    /// After a reconnection, [`Session::pool`] is another or none.
    NewPool,
}

enum State {
    Down { retry_at: Instant },
    Opening(Connection),
    Up(Connection),
}

pub(crate) struct Session {
    pub(crate) target: Target,
    pub(crate) opened: Opened,
    pub(crate) geometry: Geometry,
    pub(crate) poller: Poller,
    pub(crate) pool: Option<PoolClient>,
    files: [Arc<HostFile>; 2],
    /// The first of them, with what it borrows.
    disk: Arc<MappedDisk>,
    state: State,
    watches_writable: bool,
    /// Why the daemon cannot be asked now.
    outage: Option<String>,
    sent: BTreeMap<RequestId, Request>,
    /// No longer than the list of requests that the user has in flight.
    unsent: VecDeque<(RequestId, Request)>,
    events: Vec<Event>,
}

impl Session {
    /// Blocks until the daemon has admitted the release or refused it.
    pub(crate) fn open(target: &Target) -> Result<Self, Refusal> {
        let request = Control::Open(target.request.clone());
        let (reply, mut connection) = client::call(&target.socket, &request, target.timeout())?;
        let (opened, (files, lenders)) = accept(&mut connection, reply)?;
        let disk = MappedDisk::new(files[0].clone());
        add_lenders(&disk, lenders);
        let poller = Poller::new().map_err(Refusal::failed)?;
        poller.watch(&connection).map_err(Refusal::failed)?;
        let pool = take_pool(&mut connection, &opened, &poller);
        Ok(Self {
            target: target.pinned(&opened),
            geometry: Geometry::new(opened.size).map_err(Refusal::failed)?,
            opened,
            poller,
            pool,
            files,
            disk,
            state: State::Up(connection),
            watches_writable: false,
            outage: None,
            sent: BTreeMap::new(),
            unsent: VecDeque::new(),
            events: Vec::new(),
        })
    }

    pub(crate) fn files(&self) -> ImageFiles {
        ImageFiles { disk: self.disk.clone(), tree: self.files[1].clone() }
    }

    pub(crate) fn disk_file(&self) -> &File {
        self.files[0].file()
    }

    /// `NAME:VERSION`.
    pub(crate) fn release(&self) -> &ImageRef {
        &self.target.request.image
    }

    pub(crate) fn close_pool(&mut self) {
        self.pool.take().into_iter().for_each(|pool| self.poller.unwatch(pool));
    }

    pub(crate) fn send(&mut self, outbox: &mut Vec<ClientMessage>) {
        if outbox.is_empty() {
            return;
        }
        let mut cancelled = Vec::new();
        for message in outbox.drain(..) {
            match message {
                ClientMessage::Request(request_id, request) => {
                    self.unsent.push_back((request_id, request));
                    self.explain_outage([request_id]);
                }
                ClientMessage::Cancel(request_id) if self.sent.remove(&request_id).is_some() => {
                    cancelled.push(request_id);
                }
                ClientMessage::Cancel(request_id) => {
                    self.unsent.retain(|(unsent, _)| *unsent != request_id)
                }
            }
        }
        let result = self.transmit(&cancelled);
        self.settle(result);
        if !self.events.is_empty() {
            self.poller.doorbell().ring();
        }
    }

    pub(crate) fn poll(&mut self) -> Vec<Event> {
        self.poller.reset();
        let result =
            self.reconnect().and_then(|()| self.receive()).and_then(|()| self.transmit(&[]));
        self.settle(result);
        std::mem::take(&mut self.events)
    }

    /// Blocks for the answer to `request`. Nothing else may be open.
    pub(crate) fn call(
        &mut self,
        request_id: RequestId,
        request: Request,
    ) -> Result<Response, String> {
        let mut deadline = Instant::now() + self.target.timeout();
        let mut reason = None;
        self.send(&mut vec![ClientMessage::Request(request_id, request)]);
        while Instant::now() < deadline {
            self.poller.wait(Some(deadline));
            for event in self.poll() {
                match event {
                    Event::Response(_, Response::Failed(why)) => return Err(why),
                    Event::Response(_, Response::Waiting(why)) => reason = Some(why),
                    Event::Response(_, Response::Fetched(_)) => {
                        deadline = Instant::now() + self.target.timeout();
                    }
                    Event::Response(_, response) if response.is_final() => return Ok(response),
                    _ => {}
                }
            }
        }
        let reason = reason.as_deref().unwrap_or("no answer came");
        Err(format!("gave up after {:?}: {reason}", self.target.timeout()))
    }

    /// What `tree` says of `span`, from the daemon if need be. Nothing else may be open.
    pub(crate) fn leaf(
        &mut self,
        tree: &mut Tree,
        span: u64,
        urgent: bool,
    ) -> Result<Leaf, Refusal> {
        if let Some(leaf) = tree.load(span, &*self.files[1]) {
            return Ok(leaf);
        }
        let leaf = match self.call(span, Request::Hashes { span, urgent }) {
            Ok(Response::Data(path)) => tree.accept(span, &path),
            Ok(_) => None,
            Err(why) => return Err(Refusal::failed(why).about(self.release())),
        };
        leaf.ok_or_else(|| Refusal::failed("the daemon sent a wrong hash block"))
    }

    /// Blocks briefly. Nothing else may be open.
    pub(crate) fn traffic(&mut self) -> Option<Traffic> {
        let State::Up(connection) = &mut self.state else { return None };
        connection.queue(&Control::GetTraffic.into()).ok()?;
        let deadline = Instant::now() + COMMAND_TIMEOUT;
        loop {
            match client::control(connection.exchange(deadline).ok()?).ok()? {
                Control::Traffic(traffic) => return Some(traffic),
                Control::Lenders { slots } => {
                    add_lenders(&self.disk, take_lenders(connection, slots).ok()?)
                }
                _ => return None,
            }
        }
    }

    fn reconnect(&mut self) -> io::Result<()> {
        if matches!(self.state, State::Down { retry_at } if Instant::now() >= retry_at) {
            let mut connection = Connection::connect(&self.target.socket)?;
            connection.queue(&Control::Open(self.target.request.clone()).into())?;
            self.poller.watch(&connection)?;
            self.state = State::Opening(connection);
            self.watches_writable = false;
        }
        Ok(())
    }

    fn receive(&mut self) -> io::Result<()> {
        for _ in 0..READS_PER_POLL {
            let has_read = self.connection().map_or(Ok(false), Connection::fill)?;
            // Some may have come along with the first reply.
            while let Some(message) = self.connection().map_or(Ok(None), Connection::take)? {
                self.handle(message)?;
            }
            if !has_read {
                break;
            }
        }
        Ok(())
    }

    fn handle(&mut self, message: Message) -> io::Result<()> {
        if let State::Opening(connection) = &mut self.state {
            let (opened, (files, lenders)) = client::control(message)
                .and_then(|reply| accept(connection, reply))
                .map_err(io::Error::other)?;
            let pool = take_pool(connection, &opened, &self.poller);
            self.close_pool();
            self.pool = pool;
            self.events.push(Event::NewPool);
            // The old descriptors may carry a healer's lock, so they stay if they will do.
            if files.each_ref().map(identity) != self.files.each_ref().map(identity) {
                self.disk = MappedDisk::new(files[0].clone());
                self.files = files;
                self.events.push(Event::NewFiles);
            }
            add_lenders(&self.disk, lenders);
            let down = State::Down { retry_at: Instant::now() };
            if let State::Opening(connection) = std::mem::replace(&mut self.state, down) {
                self.state = State::Up(connection);
                self.outage = None;
            }
        } else if let (State::Up(connection), Message::Control(control)) =
            (&mut self.state, &message)
            && let Control::Lenders { slots } = &**control
        {
            add_lenders(
                &self.disk,
                take_lenders(connection, slots.clone()).map_err(io::Error::other)?,
            );
        } else if let Message::Response(request_id, response) = message
            && self.sent.contains_key(&request_id)
        {
            if response.is_final() {
                self.sent.remove(&request_id);
            }
            self.events.push(Event::Response(request_id, response));
        }
        Ok(())
    }

    fn transmit(&mut self, cancelled: &[RequestId]) -> io::Result<()> {
        if let State::Up(connection) = &mut self.state {
            for &request_id in cancelled {
                connection.queue(&Message::ClientMessage(ClientMessage::Cancel(request_id)))?;
            }
            while self.sent.len() < MAX_OPEN_REQUESTS
                && let Some((request_id, request)) = self.unsent.pop_front()
            {
                self.sent.insert(request_id, request);
                connection
                    .queue(&Message::ClientMessage(ClientMessage::Request(request_id, request)))?;
            }
        }
        if let State::Up(connection) | State::Opening(connection) = &mut self.state {
            connection.flush()?;
            if connection.has_unsent() != self.watches_writable {
                self.watches_writable = connection.has_unsent();
                self.poller.watch_writable(&*connection, self.watches_writable)?;
            }
        }
        Ok(())
    }

    /// Drops a connection that failed, and sees to it that another is tried.
    fn settle(&mut self, result: io::Result<()>) {
        if let Err(error) = result {
            let refusal = error.get_ref().and_then(|inner| inner.downcast_ref::<Refusal>());
            let delay = if refusal.is_some() { RETRY_AFTER_REFUSAL } else { RETRY_AFTER };
            let outage = refusal.map_or_else(
                || client::unreachable(&self.target.socket, &error),
                Refusal::to_string,
            );
            let down = State::Down { retry_at: Instant::now() + delay };
            if let State::Up(lost) | State::Opening(lost) = std::mem::replace(&mut self.state, down)
            {
                self.poller.unwatch(&lost);
            }
            let resent = std::mem::take(&mut self.sent).into_iter();
            self.unsent = resent.chain(self.unsent.drain(..)).collect();
            if self.outage.as_ref() != Some(&outage) {
                self.outage = Some(outage);
                let request_ids: Vec<_> =
                    self.unsent.iter().map(|(request_id, _)| *request_id).collect();
                self.explain_outage(request_ids);
            }
        }
        if let State::Down { retry_at } = self.state {
            self.poller.wake_by(retry_at);
        }
    }

    fn explain_outage(&mut self, request_ids: impl IntoIterator<Item = RequestId>) {
        if let Some(outage) = &self.outage {
            let explain =
                |request_id| Event::Response(request_id, Response::Waiting(outage.clone()));
            self.events.extend(request_ids.into_iter().map(explain));
        }
    }

    fn connection(&mut self) -> Option<&mut Connection> {
        match &mut self.state {
            State::Up(connection) | State::Opening(connection) => Some(connection),
            State::Down { .. } => None,
        }
    }
}

/// The disk file and the tree, and the map and the lenders by their slots.
type Files = ([Arc<HostFile>; 2], Lenders);
type Lenders = Vec<(u32, OwnedFd)>;

fn accept(connection: &mut Connection, reply: Control) -> Result<(Opened, Files), Refusal> {
    let Control::Opened(mut opened) = reply else { return Err(client::nonsense()) };
    let files = connection.take_next_files(2).and_then(|it| <[_; 2]>::try_from(it).ok());
    let files = files.ok_or_else(client::nonsense)?;
    let lenders = take_lenders(connection, std::mem::take(&mut opened.lenders))?;
    Ok((opened, (files.map(|file| Arc::new(HostFile::new(file.into()))), lenders)))
}

fn take_pool(connection: &mut Connection, opened: &Opened, poller: &Poller) -> Option<PoolClient> {
    let link = connection.take_next_files(opened.has_pool.into())?.pop()?;
    poller.watch(&link).ok().map(|()| PoolClient::new(link, opened))
}

fn take_lenders(connection: &mut Connection, slots: Vec<u32>) -> Result<Lenders, Refusal> {
    let is_known = slots.iter().all(|slot| *slot as usize <= MAX_LENDERS);
    let files = connection.take_next_files(slots.len()).filter(|_| is_known);
    Ok(slots.into_iter().zip(files.ok_or_else(client::nonsense)?).collect())
}

fn add_lenders(disk: &MappedDisk, lenders: Lenders) {
    for (slot, file) in lenders {
        disk.set(slot, Some(Arc::new(HostFile::new(file.into()))));
    }
}

fn identity(file: &Arc<HostFile>) -> Option<(u64, u64)> {
    file.file().metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()))
}
