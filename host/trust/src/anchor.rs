//! The one digest that a host keeps outside its state folder, and a deadline on reaching it.

use std::fs::File;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use rekindle_format::Digest;

const TIME_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AnchorError {
    /// It cannot be asked, or cannot do what was asked.
    #[error("{0}")]
    Unavailable(String),
    /// It answers, but its place for the digest is not the one that was set up.
    #[error("{0}")]
    Foreign(String),
}

/// Each call may block.
pub trait Anchor: Send + Sync {
    /// `None` if no digest has been written.
    fn read(&self) -> Result<Option<Digest>, AnchorError>;

    /// All or nothing. After an error, it may have been either.
    fn write(&self, digest: Digest) -> Result<(), AnchorError>;

    /// Makes a place for the digest, unless there is one.
    fn prepare(&self, owner_password: &[u8]) -> Result<(), AnchorError>;
}

pub struct TpmSettings {
    /// A device's path, or a TCTI such as `swtpm:port=2321`.
    pub device: String,
    pub index: u32,
    /// What the index's password is derived from.
    pub secret: Option<String>,
}

/// Does not touch the TPM yet.
pub fn open_tpm(settings: TpmSettings) -> Result<Box<dyn Anchor>, String> {
    #[cfg(feature = "tpm")]
    return Ok(Box::new(crate::tpm::Tpm::new(settings)?));
    #[cfg(not(feature = "tpm"))]
    Err(format!(
        "cannot use the TPM {}: this rekindle was built without `--features tpm`",
        settings.device
    ))
}

/// Gives up on an anchor that does not answer, and asks it nothing more until it has.
pub(crate) struct Impatient {
    anchor: Arc<dyn Anchor>,
    is_busy: Arc<AtomicBool>,
}

impl Impatient {
    pub(crate) fn new(anchor: Box<dyn Anchor>) -> Self {
        Self { anchor: anchor.into(), is_busy: Arc::default() }
    }

    pub(crate) fn ensure_idle(&self) -> Result<(), AnchorError> {
        if self.is_busy.load(Ordering::SeqCst) { Err(silent()) } else { Ok(()) }
    }

    /// `hold` stays open until the call has really ended, even after this has given up on it.
    pub(crate) fn call<T: Send + 'static>(
        &self,
        hold: Option<File>,
        work: impl FnOnce(&dyn Anchor) -> Result<T, AnchorError> + Send + 'static,
    ) -> Result<T, AnchorError> {
        if self.is_busy.swap(true, Ordering::SeqCst) {
            return Err(silent());
        }
        let (anchor, is_busy) = (self.anchor.clone(), self.is_busy.clone());
        let (sender, answer) = mpsc::sync_channel(1);
        let spawned = thread::Builder::new().name("tpm".to_owned()).spawn(move || {
            let outcome = work(&*anchor);
            drop(hold);
            is_busy.store(false, Ordering::SeqCst);
            let _ = sender.send(outcome);
        });
        if let Err(why) = spawned {
            self.is_busy.store(false, Ordering::SeqCst);
            return Err(AnchorError::Unavailable(format!("cannot ask the TPM: {why}")));
        }
        answer.recv_timeout(TIME_LIMIT).unwrap_or_else(|_| Err(silent()))
    }
}

fn silent() -> AnchorError {
    AnchorError::Unavailable(format!("the TPM has not answered in {TIME_LIMIT:?}"))
}

#[cfg(all(test, not(feature = "tpm")))]
mod tests {
    #[test]
    fn a_build_without_the_feature_refuses_a_tpm() {
        let settings = super::TpmSettings { device: "/nowhere".to_owned(), index: 1, secret: None };
        assert!(super::open_tpm(settings).err().unwrap().contains("--features tpm"));
    }
}
