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
    /// Holds [`NamedFile`]s, and has an empty answer. So a witness without the guard names its files.
    Names = 0x2000_5203,
    /// Holds a [`Guarded`], and has an empty answer. It counts only before the first file is measured.
    Guarded = 0x2000_5204,
    /// Has an empty answer if the policy lets the host run processes and copy files.
    MayEnter = 0x2000_5205,
}

impl Question {
    pub fn from_code(code: u32) -> Option<Self> {
        let all = [Self::HostKey, Self::Agent, Self::Names, Self::Guarded, Self::MayEnter];
        all.into_iter().find(|it| *it as u32 == code)
    }
}

/// A TPM's command or response that has no sessions. A response's code is zero for success.
pub fn message(code: u32, body: &[u8]) -> Vec<u8> {
    let size = (HEADER_BYTES + body.len()) as u32;
    [&NO_SESSIONS[..], &size.to_be_bytes(), &code.to_be_bytes(), body].concat()
}

/// The witness's word that the guard is in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Guarded {
    /// The physical address of a [`NamedFile`], which is that of each measurement while the TPM has it.
    pub page: u64,
    /// The handle of a session of the TPM, which the kernel flushes when the guard ends.
    pub session: u32,
}

impl Guarded {
    pub fn encode(&self) -> Vec<u8> {
        [&self.page.to_be_bytes()[..], &self.session.to_be_bytes()].concat()
    }

    pub fn decode(body: &[u8]) -> Option<Self> {
        let (page, session) = body.split_first_chunk()?;
        let session = u32::from_be_bytes(session.try_into().ok()?);
        Some(Self { page: u64::from_be_bytes(*page), session })
    }
}

/// A file that IMA has measured. Its measurement holds no name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamedFile {
    pub sha256: [u8; 32],
    pub name: Vec<u8>,
}

impl NamedFile {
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
    fn only_whole_names_are_read() {
        let files = ["/tmp/x", "/a b"].map(|name| NamedFile { sha256: [7; 32], name: name.into() });
        let body = files.each_ref().map(NamedFile::encode).concat();
        assert_eq!(Vec::from_iter(NamedFile::decode(&body)), files);
        assert_eq!(NamedFile::decode(&body[..body.len() - 1]).count(), 1);
    }
}
