//! What a host trusts: keys, grouped in domains; releases that it denies; and floors below which
//! it does not go, for which a TPM can vouch. And what that TPM says of the host.

mod anchor;
mod deny;
mod domain;
mod floors;
mod host_tpm;
mod lock;
mod pcrs;
mod policy;
mod timeout;
#[cfg(feature = "tpm")]
mod tpm;

pub use anchor::{Anchor, AnchorError};
pub use deny::Denial;
pub use domain::{Domain, NamePattern, TrustedKey};
pub use floors::{Floors, FloorsError, Reset, Subject, Table};
pub use host_tpm::{HostTpm, open_tpm};
pub use lock::lock_within;
pub use pcrs::{PCR_COUNT, SignedPcrs, pad_scalar};
pub use policy::{Policy, PolicyError, Verified, date};
