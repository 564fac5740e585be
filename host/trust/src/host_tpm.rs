//! Opens the host's TPM, for quotes or as the floors' anchor, if this build has the feature.

use std::collections::{BTreeMap, BTreeSet};

use rekindle_format::Digest;

use crate::pcrs::Pcrs;
use crate::timeout::TimeoutTpm;
use crate::{Anchor, SignedPcrs};

/// No call takes more than ten seconds, and one at a time succeeds.
pub struct HostTpm(TimeoutTpm<dyn Pcrs>);

impl HostTpm {
    /// `device` is a path, or a TCTI such as `swtpm:port=2321`. It is not touched yet.
    pub fn open(device: &str) -> Result<Self, String> {
        #[cfg(feature = "tpm")]
        return Ok(Self(TimeoutTpm::new(Box::new(crate::tpm::Device::new(device)?))));
        #[cfg(not(feature = "tpm"))]
        Err(not_built_in(device))
    }

    pub fn read(&self, pcrs: BTreeSet<u8>) -> Result<BTreeMap<u8, Digest>, String> {
        self.0.call(None, move |tpm| tpm.read(&pcrs)).map_err(|why| why.to_string())
    }

    pub fn quote(&self, pcrs: BTreeSet<u8>, nonce: Digest) -> Result<SignedPcrs, String> {
        self.0.call(None, move |tpm| tpm.quote(&pcrs, &nonce)).map_err(|why| why.to_string())
    }
}

/// `device` is as for [`HostTpm::open`]. The password of `index` is derived from `secret`.
#[cfg_attr(not(feature = "tpm"), expect(unused_variables))]
pub fn open_tpm(
    device: &str,
    index: u32,
    secret: Option<String>,
) -> Result<Box<dyn Anchor>, String> {
    #[cfg(feature = "tpm")]
    return Ok(Box::new(crate::tpm::Index::new(device, index, secret)?));
    #[cfg(not(feature = "tpm"))]
    Err(not_built_in(device))
}

#[cfg(not(feature = "tpm"))]
fn not_built_in(device: &str) -> String {
    format!("cannot use the TPM {device}: this rekindle was built without `--features tpm`")
}

#[cfg(all(test, not(feature = "tpm")))]
mod tests {
    #[test]
    fn a_build_without_the_feature_refuses_a_tpm() {
        assert!(super::open_tpm("/nowhere", 1, None).err().unwrap().contains("--features tpm"));
    }
}
