//! A few threads for a drive's work that has to wait for a device, so that a slow or bad sector, or
//! a flush, holds up no other request.

use std::sync::mpsc::{self, Receiver, SyncSender, TrySendError};
use std::sync::{Arc, Mutex};

use crate::os::Doorbell;

const MAX_THREADS: usize = 8;
/// One for each request that a device may have in flight.
const QUEUE_LENGTH: usize = 2048;

type SharedReceiver<Task> = Arc<Mutex<Receiver<Task>>>;

pub(crate) struct Pool<Task, Outcome> {
    name: &'static str,
    work: fn(Task) -> Outcome,
    doorbell: Doorbell,
    /// Made with the first thread, since most drives need none.
    tasks: Option<(SyncSender<Task>, SharedReceiver<Task>)>,
    outcomes: (SyncSender<Outcome>, Receiver<Outcome>),
    threads: usize,
    unfinished: usize,
}

impl<Task: Send + 'static, Outcome: Send + 'static> Pool<Task, Outcome> {
    /// `doorbell` rings for each outcome.
    pub(crate) fn new(name: &'static str, work: fn(Task) -> Outcome, doorbell: Doorbell) -> Self {
        let outcomes = mpsc::sync_channel(MAX_THREADS);
        Self { name, work, doorbell, tasks: None, outcomes, threads: 0, unfinished: 0 }
    }

    /// Gives `task` back if the threads are too far behind, or if there can be none.
    pub(crate) fn start(&mut self, task: Task) -> Result<(), Task> {
        let (sender, receiver) = self.tasks.get_or_insert_with(|| {
            let (sender, receiver) = mpsc::sync_channel(QUEUE_LENGTH);
            (sender, Arc::new(Mutex::new(receiver)))
        });
        if self.unfinished >= self.threads && self.threads < MAX_THREADS {
            let receiver = receiver.clone();
            let next = move || receiver.lock().ok()?.recv().ok();
            let outcomes = self.outcomes.0.clone();
            let doorbell = self.doorbell.clone();
            let work = self.work;
            // It ends when its channels close, however long its last task takes.
            let thread = std::thread::Builder::new().name(self.name.to_owned()).spawn(move || {
                while next().is_some_and(|task| outcomes.send(work(task)).is_ok()) {
                    doorbell.ring();
                }
            });
            self.threads += usize::from(thread.is_ok());
        }
        if self.threads == 0 {
            return Err(task);
        }
        sender
            .try_send(task)
            .map_err(|(TrySendError::Full(task) | TrySendError::Disconnected(task))| task)?;
        self.unfinished += 1;
        Ok(())
    }

    pub(crate) fn finished(&mut self) -> Option<Outcome> {
        self.outcomes.1.try_recv().ok().inspect(|_| self.unfinished -= 1)
    }
}
