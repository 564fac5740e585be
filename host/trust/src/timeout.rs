//! A deadline on a TPM, whose library has none.

use std::fs::File;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use crate::AnchorError;

const TIMEOUT: Duration = Duration::from_secs(10);

/// Gives up on a TPM that does not answer, and asks it nothing more until it has.
pub(crate) struct TimeoutTpm<Tpm: ?Sized> {
    tpm: Arc<Tpm>,
    is_busy: Arc<AtomicBool>,
}

impl<Tpm: ?Sized + Send + Sync + 'static> TimeoutTpm<Tpm> {
    pub(crate) fn new(tpm: Box<Tpm>) -> Self {
        Self { tpm: tpm.into(), is_busy: Arc::default() }
    }

    pub(crate) fn ensure_idle(&self) -> Result<(), AnchorError> {
        if self.is_busy.load(Ordering::SeqCst) { Err(timed_out()) } else { Ok(()) }
    }

    /// `hold` stays open until the call has really ended, even after this has given up on it.
    pub(crate) fn call<T: Send + 'static>(
        &self,
        hold: Option<File>,
        work: impl FnOnce(&Tpm) -> Result<T, AnchorError> + Send + 'static,
    ) -> Result<T, AnchorError> {
        if self.is_busy.swap(true, Ordering::SeqCst) {
            return Err(timed_out());
        }
        let tpm = self.tpm.clone();
        let is_busy = self.is_busy.clone();
        let (sender, answer) = mpsc::sync_channel(1);
        let spawned = thread::Builder::new().name("tpm".to_owned()).spawn(move || {
            let outcome = work(&*tpm);
            drop(hold);
            is_busy.store(false, Ordering::SeqCst);
            let _ = sender.send(outcome);
        });
        if let Err(why) = spawned {
            self.is_busy.store(false, Ordering::SeqCst);
            return Err(AnchorError::Unavailable(format!("cannot ask the TPM: {why}")));
        }
        answer.recv_timeout(TIMEOUT).unwrap_or_else(|_| Err(timed_out()))
    }
}

fn timed_out() -> AnchorError {
    AnchorError::Unavailable(format!("the TPM has not answered in {TIMEOUT:?}"))
}
