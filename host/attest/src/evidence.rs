//! What an attester shows a verifier. Only the two quotes are signed; the rest must agree with them.

use std::collections::{BTreeMap, BTreeSet};

use rekindle_format::Digest;
use serde::{Deserialize, Serialize};

use crate::Quote;

const MAGIC: &str = "rekindle-evidence 1\n";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Challenge {
    pub nonce: Digest,
    pub host_pcrs: BTreeSet<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evidence {
    pub vm: VmEvidence,
    pub host: HostEvidence,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VmEvidence {
    pub quote: Quote,
    #[serde(with = "crate::bytes")]
    pub event_log: Vec<u8>,
    /// IMA's, end to end, as they reached the TPM.
    #[serde(with = "crate::bytes")]
    pub measurements: Vec<u8>,
    pub manifest: Option<String>,
    #[serde(with = "crate::bytes")]
    pub files: Vec<u8>,
    pub patches: Vec<String>,
    /// Those in force.
    pub permits: Vec<String>,
    /// The first file to run that neither the release nor the policy lists, and the later ones.
    pub named: Option<File>,
    #[serde(default)]
    pub later_named: Vec<File>,
}

/// A digest, which a measurement can prove, and the name that the guest has given.
pub type File = (Digest, String);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostEvidence {
    pub quote: Quote,
    pub pcrs: BTreeMap<u8, Digest>,
}

/// What the host's TPM signs beside its PCRs. It ties that VM's TPM to this host, at this moment.
pub(crate) fn host_nonce(nonce: &Digest, vm: &Quote) -> Digest {
    Digest::of_parts(&[b"rekindle-host-quote\0", &nonce.0, &vm.fingerprint().0])
}

impl Evidence {
    pub const MAX_SIZE: usize = 64 << 20;

    pub fn encode(&self) -> Vec<u8> {
        let json = serde_json::to_string(self).expect("its keys are numbers and text");
        format!("{MAGIC}{json}\n").into_bytes()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, String> {
        let json = bytes.strip_prefix(MAGIC.as_bytes());
        let json = json.ok_or("it is not Rekindle's evidence, or is of a later format")?;
        serde_json::from_slice(json).map_err(|why| why.to_string().replace(char::is_control, " "))
    }

    /// By their names: the evidence itself, and its parts as `tpm2-tools` reads them.
    pub fn files(&self, nonce: &Digest) -> Vec<(String, Vec<u8>)> {
        let mut files = vec![
            ("evidence".to_owned(), self.encode()),
            ("event-log".to_owned(), self.vm.event_log.clone()),
        ];
        let host_nonce = host_nonce(nonce, &self.vm.quote);
        for (who, quote, nonce) in
            [("vm", &self.vm.quote, nonce), ("host", &self.host.quote, &host_nonce)]
        {
            let parts = [
                ("pem", quote.key_pem().into_bytes()),
                ("message", quote.message.clone()),
                ("signature", quote.signature.clone()),
                ("nonce", format!("{nonce}\n").into_bytes()),
            ];
            files.extend(parts.map(|(kind, bytes)| (format!("{who}.{kind}"), bytes)));
        }
        files
    }
}
