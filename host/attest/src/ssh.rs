//! A VM's SSH host key, behind as much of the agent protocol as `sshd` uses.

use base64::prelude::{BASE64_STANDARD, Engine};
use rekindle_format::SecretKey;

use crate::bytes::{Reader, long};

const ALGORITHM: &str = "ssh-ed25519";
const FAILURE: u8 = 5;
const LIST: u8 = 11;
const LISTED: u8 = 12;
const SIGN: u8 = 13;
const SIGNED: u8 = 14;
const EXCHANGE_HASH_BYTES: [usize; 4] = [20, 32, 48, 64];
const PROOF: &[u8] = b"hostkeys-prove-00@openssh.com";

pub struct HostKey(pub SecretKey);

impl HostKey {
    /// As in a `.pub` file.
    pub fn public(&self) -> String {
        format!("{ALGORITHM} {}", BASE64_STANDARD.encode(self.blob()))
    }

    /// `may_sign` is asked once for each signature that is wanted.
    pub fn answer(&self, request: &[u8], may_sign: impl FnOnce() -> bool) -> Vec<u8> {
        let answer = || match request.split_first()? {
            (&LIST, _) => {
                Some([&[LISTED, 0, 0, 0, 1][..], &long(&self.blob()), &long(b"")].concat())
            }
            (&SIGN, body) => {
                let mut body = Reader(body);
                let key = body.long()?;
                let data = body.long()?;
                (key == self.blob() && is_host_challenge(data) && may_sign()).then_some(())?;
                let signature = [long(ALGORITHM.as_bytes()), long(&self.0.sign(data))].concat();
                Some([vec![SIGNED], long(&signature)].concat())
            }
            _ => None,
        };
        answer().unwrap_or_else(|| vec![FAILURE])
    }

    fn blob(&self) -> Vec<u8> {
        [long(ALGORITHM.as_bytes()), long(&self.0.public().to_bytes())].concat()
    }
}

/// Whether it is what a host signs. So a guest cannot make the key sign a login or a release.
fn is_host_challenge(data: &[u8]) -> bool {
    EXCHANGE_HASH_BYTES.contains(&data.len()) || Reader(data).long() == Some(PROOF)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_signs_only_what_a_host_does_and_only_when_it_may() {
        let key = HostKey(SecretKey::from_seed([3; 32]));
        let sign = |data: &[u8], may: bool| {
            key.answer(&[vec![SIGN], long(&key.blob()), long(data), vec![0; 4]].concat(), || may)
        };
        let signature = *sign(&[1; 32], true).last_chunk().unwrap();
        assert!(key.0.public().verifies(&[1; 32], &signature));
        assert_eq!(sign(&[1; 32], false), [FAILURE]);
        assert_eq!(sign(b"rekindle-release 1\n{}\n", true), [FAILURE]);
    }
}
