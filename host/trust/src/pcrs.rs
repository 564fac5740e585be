//! The host's own measurements, as its TPM reads and signs them.

use std::collections::{BTreeMap, BTreeSet};

use rekindle_format::Digest;

use crate::AnchorError;
use crate::impatient::Impatient;

pub const PCR_COUNT: u8 = 24;

pub struct SignedPcrs {
    /// An uncompressed point on P-256. It is the same for the TPM's life.
    pub key: Vec<u8>,
    /// A `TPMS_ATTEST`.
    pub message: Vec<u8>,
    /// A `TPMT_SIGNATURE`.
    pub signature: Vec<u8>,
    pub values: BTreeMap<u8, Digest>,
}

/// Of the SHA-256 bank. Each call may block.
pub(crate) trait Pcrs: Send + Sync {
    fn read(&self, pcrs: &BTreeSet<u8>) -> Result<BTreeMap<u8, Digest>, AnchorError>;

    fn quote(&self, pcrs: &BTreeSet<u8>, nonce: &Digest) -> Result<SignedPcrs, AnchorError>;
}

/// No call takes more than ten seconds, and one at a time succeeds.
pub struct HostTpm(Impatient<dyn Pcrs>);

impl HostTpm {
    /// `device` is a path, or a TCTI such as `swtpm:port=2321`. It is not touched yet.
    pub fn open(device: &str) -> Result<Self, String> {
        #[cfg(feature = "tpm")]
        return Ok(Self(Impatient::new(Box::new(crate::tpm::Device::new(device)?))));
        #[cfg(not(feature = "tpm"))]
        Err(crate::anchor::not_built_in(device))
    }

    pub fn read(&self, pcrs: BTreeSet<u8>) -> Result<BTreeMap<u8, Digest>, String> {
        self.0.call(None, move |tpm| tpm.read(&pcrs)).map_err(|why| why.to_string())
    }

    pub fn quote(&self, pcrs: BTreeSet<u8>, nonce: Digest) -> Result<SignedPcrs, String> {
        self.0.call(None, move |tpm| tpm.quote(&pcrs, &nonce)).map_err(|why| why.to_string())
    }
}
