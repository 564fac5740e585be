//! What a host trusts: keys, grouped in domains; releases that it denies; and floors below which
//! it does not go, for which a TPM can vouch. And what that TPM says of the host.

mod anchor;
mod deny;
mod domain;
mod floors;
mod impatient;
mod lock;
mod pcrs;
mod policy;
#[cfg(feature = "tpm")]
mod tpm;

pub use anchor::{Anchor, AnchorError, TpmSettings, open_tpm};
pub use deny::Denial;
pub use domain::{Domain, NamePattern, TrustedKey};
pub use floors::{Floors, FloorsError, Reset, Subject, Table};
pub use lock::lock_within;
pub use pcrs::{HostTpm, PCR_COUNT, SignedPcrs};
pub use policy::{Policy, PolicyError, Verified, date};
