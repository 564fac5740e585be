//! Attestation. `docs/attestation.md` has the behaviour, and `docs/security.md` what it proves.
//!
//! An [`Attester`] stands between one VM and its TPM, and judges each measurement as it passes. A
//! tenant's [`verify`] judges the same measurements again, from [`Evidence`] that two TPMs have signed.

mod attester;
mod bytes;
mod checker;
mod events;
mod evidence;
mod ima;
mod measurements;
mod patches;
mod permits;
mod policy;
mod quote;
pub mod remote;
mod session;
mod ssh;
mod tpm;
mod verify;

pub use attester::{Attester, Settings};
pub use events::EventLog;
pub use evidence::{Challenge, Evidence};
pub use ima::measurement;
pub use policy::Policy;
pub use quote::Quote;
pub use rekindle_devices::tpm::attester::{PermitStatus, Violation};
pub use ssh::HostKey;
pub use tpm::GuestCommand;
pub use verify::{Verdict, draft, verify};

/// The time in which permits expire.
pub fn seconds_since_1970() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn random() -> std::io::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|why| std::io::Error::other(why.to_string()))?;
    Ok(bytes)
}

/// Returns a violation unless the condition holds.
macro_rules! require {
    ($condition:expr, $($reason:tt)+) => {
        if !$condition {
            return Err(rekindle_devices::tpm::attester::Violation::new(format!($($reason)+)));
        }
    };
}
use require;
