//! The block device for a transport in this process: an [`Engine`] on a thread of its own.
//!
//! The thread lives as long as the device, so the disk is served across resets. The transport
//! talks to it by messages, and so holds no lock that a request needs.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use rekindle_disk::os::threads::{self, Kind};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::events::{EventLoop, EventSource, NoInterrupt};
use super::{BlockDisk, Counters, DiskProperties, Engine, Ring, Settings};
use crate::limiter::Limits;
use crate::lock;
use crate::virtio::{
    ActivateError, Activation, ActiveQueue, DeviceState, GuestRam, Interrupt, VirtioDevice,
};

const QUEUE_SIZES: [u16; 1] = [256];

type Command = Box<dyn FnOnce(&mut Worker) + Send>;

struct Driver {
    kick: EventFd,
    interrupt: Arc<dyn Interrupt>,
}

/// Its clones are the same device. Dropping the last stops the thread and drops the disk.
#[derive(Clone)]
pub struct Block {
    properties: Arc<Mutex<DiskProperties>>,
    counters: Arc<Counters>,
    link: Arc<Mutex<WorkerHandle>>,
}

struct WorkerHandle {
    commands: SyncSender<Command>,
    doorbell: EventFd,
    thread: Option<JoinHandle<()>>,
}

impl WorkerHandle {
    /// Runs `work` on the thread, between two requests, and waits for its result.
    fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Worker) -> T + Send + 'static,
    ) -> io::Result<T> {
        let gone = || io::Error::other("it has ended");
        let (reply, result) = mpsc::sync_channel(1);
        let command: Command = Box::new(move |worker| drop(reply.send(work(worker))));
        self.commands.send(command).map_err(|_| gone())?;
        self.doorbell.write(1)?;
        result.recv().map_err(|_| gone())
    }
}

impl Block {
    pub fn new(disk: BlockDisk, settings: &Settings) -> io::Result<Self> {
        let engine = Engine::new(disk, settings, QUEUE_SIZES.len() as u16);
        let properties = Arc::new(Mutex::new(engine.properties().clone()));
        let counters = engine.counters();
        let doorbell = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?;
        let events = EventLoop::new(&engine)?;
        events.watch(doorbell.as_raw_fd(), EventSource::Doorbell)?;
        let (commands, inbox) = mpsc::sync_channel(1);
        let worker = Worker {
            engine,
            events,
            properties: properties.clone(),
            driver: None,
            is_paused: false,
            is_ending: false,
        };
        let thread = Some(threads::spawn(Kind::Block, move || worker.run(&inbox))?);
        let link = Arc::new(Mutex::new(WorkerHandle { commands, doorbell, thread }));
        Ok(Self { properties, counters, link })
    }

    pub fn counters(&self) -> Arc<Counters> {
        self.counters.clone()
    }

    /// From its return until it is undone, the device touches no guest memory. It waits for no
    /// origin: requests that the disk holds stay unfinished.
    pub fn set_paused(&self, is_paused: bool) {
        // A thread that has ended touches nothing either.
        let _ = lock(&self.link).call(move |worker| worker.is_paused = is_paused);
    }

    /// Changes the rates that `limits` names.
    pub fn set_limits(&self, limits: Limits) -> io::Result<()> {
        lock(&self.link).call(move |worker| worker.engine.set_limits(limits))
    }

    /// The guest is told of the new size. `disk` is read-only if the old one was.
    pub fn replace_disk(&self, disk: BlockDisk) -> io::Result<()> {
        lock(&self.link).call(|worker| worker.replace_disk(disk))?
    }

    /// Runs `work` on the device's thread, between two requests.
    pub fn with_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut BlockDisk) -> T + Send + 'static,
    ) -> io::Result<T> {
        lock(&self.link).call(|worker| work(worker.engine.disk()))
    }
}

impl VirtioDevice for Block {
    fn device_type(&self) -> u32 {
        VIRTIO_ID_BLOCK
    }

    fn features(&self) -> u64 {
        lock(&self.properties).features()
    }

    fn queue_sizes(&self) -> &[u16] {
        &QUEUE_SIZES
    }

    fn read_config(&self, offset: u64, data: &mut [u8]) {
        lock(&self.properties).read_config(offset, data);
    }

    fn activate(&mut self, activation: Activation) -> Result<(), ActivateError> {
        let Activation { memory, features, queues, interrupt } = activation;
        let ActiveQueue { queue, kick } =
            queues.into_iter().next().ok_or(ActivateError::BadQueue(0))?;
        let ring = Ring::new(queue, features, &memory).ok_or(ActivateError::BadQueue(0))?;
        let driver = Driver { kick, interrupt };
        let activate = move |worker: &mut Worker| worker.activate(driver, ring, memory, features);
        lock(&self.link).call(activate).flatten().map_err(ActivateError::Worker)
    }

    fn reset(&mut self) {
        // A thread that has ended touches nothing either.
        let _ = lock(&self.link).call(Worker::reset);
    }

    fn save(&self) -> io::Result<DeviceState> {
        let positions = lock(&self.link)
            .call(|worker| worker.engine.rings().map(|ring| ring.position()).collect())?;
        Ok(DeviceState { positions, own: lock(&self.properties).capacity.into() })
    }

    fn restore(&mut self, DeviceState { positions, own }: DeviceState) -> io::Result<()> {
        let capacity = lock(&self.properties).capacity;
        if own.as_u64().is_none_or(|saved| capacity < saved) {
            return Err(io::Error::other(format!("its disk had {own} bytes, and has {capacity}")));
        }
        lock(&self.link).call(move |worker| {
            for (ring, position) in worker.engine.rings().zip(positions) {
                ring.resume(position.used, &position.unfinished);
            }
        })
    }
}

impl Drop for WorkerHandle {
    fn drop(&mut self) {
        let _ = self.call(|worker| worker.is_ending = true);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

struct Worker {
    engine: Engine,
    events: EventLoop,
    properties: Arc<Mutex<DiskProperties>>,
    driver: Option<Driver>,
    is_paused: bool,
    is_ending: bool,
}

impl Worker {
    fn run(mut self, inbox: &Receiver<Command>) {
        while let Some(command) = self.next_command(inbox) {
            command(&mut self);
            if self.is_ending {
                return self.reset();
            }
        }
    }

    fn activate(
        &mut self,
        driver: Driver,
        ring: Ring,
        memory: Arc<GuestRam>,
        features: u64,
    ) -> io::Result<()> {
        self.reset();
        self.events.watch(driver.kick.as_raw_fd(), EventSource::Kick(0))?;
        self.driver = Some(driver);
        self.engine.set_features(features);
        self.engine.set_memory(memory);
        self.engine.start(0, ring);
        Ok(())
    }

    fn replace_disk(&mut self, disk: BlockDisk) -> io::Result<()> {
        self.engine.replace_disk(disk);
        let watched = self.events.watch_disk(&self.engine);
        *lock(&self.properties) = self.engine.properties().clone();
        self.driver.iter().for_each(|driver| driver.interrupt.config_changed());
        watched
    }

    /// Serves the guest until there is one.
    fn next_command(&mut self, inbox: &Receiver<Command>) -> Option<Command> {
        while !self.is_paused {
            let interrupt =
                self.driver.as_ref().map_or(&NoInterrupt as _, |driver| &*driver.interrupt);
            if let Err(error) = self.events.run(&mut self.engine, interrupt) {
                tracing::error!("a drive has stopped, since it cannot wait for events: {error}");
                interrupt.needs_reset();
                return None;
            }
            if let Ok(command) = inbox.try_recv() {
                return Some(command);
            }
        }
        inbox.recv().ok()
    }

    fn reset(&mut self) {
        self.engine.reset();
        if let Some(driver) = self.driver.take() {
            self.events.unwatch(driver.kick.as_raw_fd());
        }
    }
}
