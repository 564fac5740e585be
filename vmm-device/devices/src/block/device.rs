//! The block device for a transport in this process: an [`Engine`] on a thread of its own.
//!
//! The thread lives as long as the device, so the disk is served across resets. The transport
//! talks to it by messages, and so holds no lock that a request needs.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::{self, JoinHandle};

use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::events::{Events, Nobody, Source};
use super::{BlockDisk, Counters, Engine, Profile, Ring, Settings};

use crate::virtio::{ActivateError, Activation, ActiveQueue, GuestRam, Interrupt, VirtioDevice};

const QUEUE_SIZES: [u16; 1] = [256];

enum Command {
    Activate { driver: Driver, ring: Ring, memory: Arc<GuestRam>, features: u64 },
    Reset,
    Exit,
}

struct Driver {
    kick: EventFd,
    interrupt: Arc<dyn Interrupt>,
}

/// Dropping it stops the thread and drops the disk.
pub struct Block {
    profile: Profile,
    counters: Arc<Counters>,
    commands: SyncSender<Command>,
    replies: Receiver<io::Result<()>>,
    doorbell: EventFd,
    thread: Option<JoinHandle<()>>,
}

impl Block {
    pub fn new(disk: BlockDisk, settings: &Settings) -> io::Result<Self> {
        let engine = Engine::new(disk, settings, QUEUE_SIZES.len() as u16);
        let (profile, counters) = (engine.profile().clone(), engine.counters());
        let doorbell = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?;
        let events = Events::new(&engine)?;
        events.watch(doorbell.as_raw_fd(), Source::Doorbell)?;
        let (commands, inbox) = mpsc::sync_channel(1);
        let (outbox, replies) = mpsc::sync_channel(1);
        let worker = Worker { engine, events, inbox, outbox, driver: None };
        let thread = thread::Builder::new().name("block".into()).spawn(|| worker.run())?;
        Ok(Self { profile, counters, commands, replies, doorbell, thread: Some(thread) })
    }

    pub fn counters(&self) -> Arc<Counters> {
        self.counters.clone()
    }

    /// Returns once the thread has carried out `command`.
    fn command(&self, command: Command) -> io::Result<()> {
        let gone = || io::Error::other("it has ended");
        self.commands.send(command).map_err(|_| gone())?;
        self.doorbell.write(1)?;
        self.replies.recv().map_err(|_| gone())?
    }
}

impl VirtioDevice for Block {
    fn device_type(&self) -> u32 {
        VIRTIO_ID_BLOCK
    }

    fn features(&self) -> u64 {
        self.profile.features()
    }

    fn queue_sizes(&self) -> &[u16] {
        &QUEUE_SIZES
    }

    fn read_config(&self, offset: u64, data: &mut [u8]) {
        self.profile.read_config(offset, data);
    }

    fn activate(&mut self, activation: Activation) -> Result<(), ActivateError> {
        let Activation { memory, features, queues, interrupt } = activation;
        let ActiveQueue { queue, kick } =
            queues.into_iter().next().ok_or(ActivateError::BadQueue(0))?;
        let ring = Ring::new(queue, features, &memory).ok_or(ActivateError::BadQueue(0))?;
        let driver = Driver { kick, interrupt };
        self.command(Command::Activate { driver, ring, memory, features })
            .map_err(ActivateError::Worker)
    }

    fn reset(&mut self) {
        // A thread that has ended touches nothing either.
        let _ = self.command(Command::Reset);
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let _ = self.command(Command::Exit);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

struct Worker {
    engine: Engine,
    events: Events,
    inbox: Receiver<Command>,
    outbox: SyncSender<io::Result<()>>,
    driver: Option<Driver>,
}

impl Worker {
    fn run(mut self) {
        loop {
            let interrupt = self.driver.as_ref().map_or(&Nobody as _, |driver| &*driver.interrupt);
            if let Err(error) = self.events.run(&mut self.engine, interrupt) {
                tracing::error!("a drive has stopped, since it cannot wait for events: {error}");
                return interrupt.needs_reset();
            }
            let Ok(command) = self.inbox.try_recv() else { continue };
            self.reset();
            let reply = match command {
                Command::Activate { driver, ring, memory, features } => {
                    self.events.watch(driver.kick.as_raw_fd(), Source::Kick(0)).map(|()| {
                        self.driver = Some(driver);
                        self.engine.set_features(features);
                        self.engine.set_memory(memory);
                        self.engine.start(0, ring);
                    })
                }
                Command::Reset => Ok(()),
                Command::Exit => return,
            };
            let _ = self.outbox.send(reply);
        }
    }

    fn reset(&mut self) {
        self.engine.reset();
        if let Some(driver) = self.driver.take() {
            self.events.unwatch(driver.kick.as_raw_fd());
        }
    }
}
