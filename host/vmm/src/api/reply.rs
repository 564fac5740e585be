//! How a response gets to the API's thread from the thread that has it.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use rustix::event::{EventfdFlags, eventfd};
use rustix::fd::OwnedFd;

use super::http::Response;
use crate::sync::lock;

pub struct Waker {
    pub eventfd: OwnedFd,
    pub closing: AtomicBool,
}

impl Waker {
    pub fn new() -> io::Result<Self> {
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { eventfd, closing: false.into() })
    }

    pub fn wake(&self) {
        // It fails only when the counter is full, and then a wake-up is pending.
        let _ = rustix::io::write(&self.eventfd, &1u64.to_ne_bytes());
    }
}

#[derive(Clone)]
pub struct PendingResponse {
    response: Arc<Mutex<Option<Response>>>,
    waker: Arc<Waker>,
}

impl PendingResponse {
    pub fn new(waker: Arc<Waker>) -> Self {
        Self { response: Arc::default(), waker }
    }

    pub fn complete(&self, response: Response) {
        *lock(&self.response) = Some(response);
        self.waker.wake();
    }

    pub fn take(&self) -> Option<Response> {
        lock(&self.response).take()
    }
}

pub enum Reply {
    Now(Response),
    Later(PendingResponse),
}
