//! The thread that gives each [`Service`] its turns, and their way to a transport.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread::JoinHandle;
use std::time::Instant;

use rekindle_disk::Throttle;
use rekindle_disk::os::threads::{self, Kind};
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::{NextTurn, Service};
use crate::lock;
use crate::queue::{self, Queues};
use crate::virtio::{
    ActivateError, Activation, DeviceState, Interrupt, VirtioDevice, millis_until, read_space,
};

/// The token of the bell, which gives every device a turn. The others are devices' indices.
const BELL: u64 = u64::MAX;

struct Driver {
    queues: Queues,
    kicks: Vec<EventFd>,
    interrupt: Arc<dyn Interrupt>,
    is_broken: bool,
}

struct State<S: ?Sized> {
    driver: Option<Driver>,
    is_paused: bool,
    complaints: Throttle,
    service: S,
}

struct Slot<S: ?Sized> {
    /// Held while waiting for `state`, so that a busy device cannot take it again first.
    turnstile: Mutex<()>,
    state: Mutex<State<S>>,
}

impl<S: Service + ?Sized> Slot<S> {
    fn lock(&self) -> MutexGuard<'_, State<S>> {
        let _next = lock(&self.turnstile);
        lock(&self.state)
    }

    fn turn(&self, now: Instant) -> NextTurn {
        let State { driver, is_paused, complaints, service } = &mut *self.lock();
        let driver = driver.as_mut().filter(|driver| !driver.is_broken && !*is_paused)?;
        let served = service.serve(&mut driver.queues, now);
        let notified = driver.queues.notify(&*driver.interrupt);
        notified.and(served).unwrap_or_else(|broken| {
            if complaints.admit(now) {
                let kind = service.device_type();
                tracing::warn!("the driver of virtio device type {kind} must reset it: {broken}");
            }
            driver.is_broken = true;
            driver.interrupt.needs_reset();
            None
        })
    }
}

struct Events {
    epoll: Epoll,
    bell: EventFd,
    is_ending: AtomicBool,
    /// By token. A device goes with its last handle, and a new one then takes its token.
    slots: Mutex<Vec<Weak<Slot<dyn Service>>>>,
}

impl Events {
    /// By edge, so an eventfd need never be read.
    fn watch(&self, fd: &impl AsRawFd, events: EventSet, token: u64) -> io::Result<()> {
        let event = EpollEvent::new(events | EventSet::EDGE_TRIGGERED, token);
        self.epoll.ctl(ControlOperation::Add, fd.as_raw_fd(), event)
    }

    fn ring(&self) {
        // The counter cannot fill up in any process's life.
        let _ = self.bell.write(1);
    }

    fn run(&self) -> io::Result<()> {
        let mut wakes: Vec<NextTurn> = Vec::new();
        let mut events = [EpollEvent::default(); 32];
        while !self.is_ending.load(Ordering::SeqCst) {
            let timeout = wakes.iter().flatten().min().map_or(-1, |&wake| millis_until(wake));
            let count = match self.epoll.wait(timeout, &mut events) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result?,
            };
            let now = Instant::now();
            wakes.resize(lock(&self.slots).len(), None);
            for (token, wake) in (0..).zip(&mut wakes) {
                let is_called = events[..count].iter().any(|e| [token, BELL].contains(&e.data()));
                if is_called || wake.is_some_and(|wake| wake <= now) {
                    let slot = lock(&self.slots)[token as usize].upgrade();
                    *wake = slot.and_then(|slot| slot.turn(now));
                }
            }
        }
        Ok(())
    }
}

/// Dropping it stops the thread.
pub struct Pool {
    events: Arc<Events>,
    kind: Kind,
    thread: Option<JoinHandle<()>>,
}

impl Pool {
    /// Its thread starts with its first device.
    pub fn new(kind: Kind) -> io::Result<Self> {
        let bell = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?;
        let slots = Mutex::default();
        let events = Events { epoll: Epoll::new()?, bell, is_ending: false.into(), slots };
        events.watch(&events.bell, EventSet::IN, BELL)?;
        Ok(Self { events: Arc::new(events), kind, thread: None })
    }

    /// One clone of the result goes to a transport.
    pub fn add<S: Service>(&mut self, service: S) -> io::Result<Handle<S>> {
        if self.thread.is_none() {
            let events = self.events.clone();
            self.thread = Some(threads::spawn(self.kind, move || {
                if let Err(error) = events.run() {
                    tracing::error!("the devices have stopped: cannot wait for events: {error}");
                }
            })?);
        }
        let mut slots = lock(&self.events.slots);
        let token = slots.iter().position(|slot| slot.strong_count() == 0).unwrap_or(slots.len());
        if let Some(fd) = service.wake_fd() {
            self.events.watch(&fd, EventSet::IN | EventSet::OUT, token as u64)?;
        }
        let queue_sizes = service.queue_sizes();
        let state =
            State { driver: None, is_paused: false, complaints: Throttle::default(), service };
        let slot = Arc::new(Slot { turnstile: Mutex::new(()), state: Mutex::new(state) });
        let weak = Arc::downgrade(&slot);
        match slots.get_mut(token) {
            Some(free) => *free = weak,
            None => slots.push(weak),
        }
        Ok(Handle { slot, events: self.events.clone(), token: token as u64, queue_sizes })
    }

    /// From its return until it is undone, no device touches guest memory.
    pub fn set_paused(&self, is_paused: bool) {
        let slots = Vec::from_iter(lock(&self.events.slots).iter().filter_map(Weak::upgrade));
        slots.iter().for_each(|slot| slot.lock().is_paused = is_paused);
        self.events.ring();
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.events.is_ending.store(true, Ordering::SeqCst);
        self.events.ring();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// One device of a pool.
pub struct Handle<S> {
    slot: Arc<Slot<S>>,
    events: Arc<Events>,
    token: u64,
    queue_sizes: Vec<u16>,
}

impl<S> Clone for Handle<S> {
    fn clone(&self) -> Self {
        let Self { slot, events, token, queue_sizes } = self;
        let queue_sizes = queue_sizes.clone();
        Self { slot: slot.clone(), events: events.clone(), token: *token, queue_sizes }
    }
}

impl<S: Service> Handle<S> {
    /// Runs `visit` between two turns. The device then gets one, and its driver hears of any
    /// change to the configuration space.
    pub fn with<T>(&self, visit: impl FnOnce(&mut S) -> T) -> T {
        let State { driver, service, .. } = &mut *self.slot.lock();
        let before = service.config_space();
        let result = visit(service);
        if let Some(driver) = driver.as_ref().filter(|_| service.config_space() != before) {
            driver.interrupt.config_changed();
        }
        self.events.ring();
        result
    }

    /// Whether a driver has started the device.
    pub fn is_active(&self) -> bool {
        self.slot.lock().driver.is_some()
    }
}

impl<S: Service> VirtioDevice for Handle<S> {
    fn device_type(&self) -> u32 {
        self.slot.lock().service.device_type()
    }

    fn features(&self) -> u64 {
        self.slot.lock().service.features() | queue::FEATURES
    }

    fn queue_sizes(&self) -> &[u16] {
        &self.queue_sizes
    }

    fn read_config(&self, offset: u64, data: &mut [u8]) {
        read_space(&self.slot.lock().service.config_space(), offset, data);
    }

    fn write_config(&mut self, offset: u64, data: &[u8]) {
        self.slot.lock().service.write_config(offset, data);
    }

    fn activate(&mut self, activation: Activation) -> Result<(), ActivateError> {
        let Activation { memory, features, queues, interrupt } = activation;
        let (queues, kicks): (_, Vec<_>) = queues.into_iter().map(|q| (q.queue, q.kick)).unzip();
        let queues = Queues::new(queues, features, memory)?;
        let mut state = self.slot.lock();
        state.service.start(features);
        let driver = state.driver.insert(Driver { queues, kicks, interrupt, is_broken: false });
        self.events.ring();
        let watch = |kick| self.events.watch(kick, EventSet::IN, self.token);
        driver.kicks.iter().try_for_each(watch).map_err(ActivateError::Worker)
    }

    fn reset(&mut self) {
        let mut state = self.slot.lock();
        let Some(driver) = state.driver.take() else { return };
        for kick in driver.kicks {
            // The transport keeps a duplicate, so closing would end no watch.
            let unwatch = ControlOperation::Delete;
            let _ = self.events.epoll.ctl(unwatch, kick.as_raw_fd(), EpollEvent::default());
        }
        state.service.reset();
    }

    fn save(&self) -> io::Result<DeviceState> {
        let state = self.slot.lock();
        let positions = state.driver.as_ref().map(|driver| driver.queues.positions());
        Ok(DeviceState { positions: positions.unwrap_or_default(), own: state.service.save() })
    }

    fn restore(&mut self, saved: DeviceState) -> io::Result<()> {
        let mut state = self.slot.lock();
        state.driver.iter_mut().for_each(|driver| driver.queues.resume(&saved.positions));
        Ok(state.service.restore(saved.own)?)
    }
}
