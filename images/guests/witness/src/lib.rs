//! What a guest asks of its attester.
//!
//! Each question is a vendor's command to the TPM. So it needs no driver of ours, can reach no other
//! VM's attester, and arrives after every measurement that was made before it.

/// A tag, a size and a code, as for any command or response of a TPM.
pub const HEADER_BYTES: usize = 10;
pub const MAX_BODY: usize = 3072;
const NO_SESSIONS: [u8; 2] = [0x80, 0x01];
const MAX_NAME: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question {
    /// The answer is the SSH host key, as in a `.pub` file.
    HostKey = 0x2000_5201,
    /// Holds a message of the SSH agent protocol, without its length, and so does the answer.
    Agent = 0x2000_5202,
    /// Holds [`NamedFile`]s, and has an empty answer.
    Names = 0x2000_5203,
}

impl Question {
    pub fn from_code(code: u32) -> Option<Self> {
        [Self::HostKey, Self::Agent, Self::Names].into_iter().find(|it| *it as u32 == code)
    }
}

/// A TPM's command or response that has no sessions. A response's code is zero for success.
pub fn message(code: u32, body: &[u8]) -> Vec<u8> {
    let size = (HEADER_BYTES + body.len()) as u32;
    [&NO_SESSIONS[..], &size.to_be_bytes(), &code.to_be_bytes(), body].concat()
}

/// A file that IMA has measured. Its measurement holds no name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamedFile {
    pub sha256: [u8; 32],
    pub name: Vec<u8>,
}

impl NamedFile {
    /// From the text of IMA's audit record. The kernel writes a name with odd bytes in hexadecimal.
    pub fn from_audit(record: &str) -> Option<Self> {
        let field = |key| record.split(' ').find_map(|word| word.strip_prefix(key));
        let digest = field("hash=\"sha256:")?.strip_suffix('"')?;
        let mut name = match field("file=")? {
            quoted if quoted.starts_with('"') => quoted.trim_matches('"').into(),
            encoded => hex::decode(encoded).ok()?,
        };
        name.truncate(MAX_NAME);
        Some(Self { sha256: hex::FromHex::from_hex(digest).ok()?, name })
    }

    pub fn encode(&self) -> Vec<u8> {
        [&self.sha256[..], &self.name, b"\0"].concat()
    }

    /// As many as are whole.
    pub fn decode(mut body: &[u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let (sha256, rest) = body.split_first_chunk()?;
            let length = rest.iter().position(|&byte| byte == 0)?;
            body = &rest[length + 1..];
            Some(Self { sha256: *sha256, name: rest[..length.min(MAX_NAME)].to_vec() })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_and_encoded_names_reach_the_attester() {
        let record = |file| {
            let digest = "07".repeat(32);
            format!("audit(1.2:3): file={file} hash=\"sha256:{digest}\" ppid=1 comm=\"sh\"")
        };
        let files =
            ["\"/tmp/x\"", "2F612062"].map(|it| NamedFile::from_audit(&record(it)).unwrap());
        assert_eq!(files.each_ref().map(|it| &it.name[..]), [&b"/tmp/x"[..], b"/a b"]);
        assert_eq!(files[0].sha256, [7; 32]);
        let body = files.each_ref().map(NamedFile::encode).concat();
        assert_eq!(Vec::from_iter(NamedFile::decode(&body)), files);
        assert_eq!(NamedFile::decode(&body[..body.len() - 1]).count(), 1);
    }
}
