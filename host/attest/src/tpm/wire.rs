//! The numbers and the framing of TPM 2.0 commands.

use rekindle_trust::PCR_COUNT;
use rekindle_witness::{HEADER_BYTES, message};

use crate::bytes::{Reader, long, short};

pub(crate) const SHA256: u16 = 0x0b;
pub(crate) const ECDSA: u16 = 0x18;
/// Each bank that `swtpm` has, and the size of its digests.
pub(super) const BANKS: [(u16, usize); 4] = [(0x04, 20), (SHA256, 32), (0x0c, 48), (0x0d, 64)];
pub(super) const NULL: u16 = 0x10;
pub(super) const ECC: u16 = 0x23;
pub(super) const P256: u16 = 3;

pub(super) const PLATFORM: u32 = 0x4000_000c;
const PASSWORD_SESSION: u32 = 0x4000_0009;

pub(super) const EVICT_CONTROL: u32 = 0x120;
pub(super) const HIERARCHY_CHANGE_AUTH: u32 = 0x129;
pub(super) const PCR_ALLOCATE: u32 = 0x12b;
pub(super) const CREATE_PRIMARY: u32 = 0x131;
pub(super) const STARTUP: u32 = 0x144;
pub(super) const SHUTDOWN: u32 = 0x145;
pub(super) const QUOTE: u32 = 0x158;
pub(super) const FLUSH_CONTEXT: u32 = 0x165;
pub(super) const PCR_EXTEND: u32 = 0x182;
pub(super) const CLEAR: [u8; 2] = [0, 0];
/// The second byte of the tag of a command that has sessions.
const SESSIONS: u8 = 2;

/// That of a command or a response.
pub(crate) fn code(message: &[u8]) -> Option<u32> {
    Reader(message.get(HEADER_BYTES - 4..)?).u32()
}

/// A `TPML_PCR_SELECTION` of the SHA-256 bank. `None` if one of them is no PCR.
pub(crate) fn selection(mut pcrs: impl Iterator<Item = u8>) -> Option<Vec<u8>> {
    let bits = pcrs.try_fold(0_u32, |bits, pcr| (pcr < PCR_COUNT).then(|| bits | 1 << pcr))?;
    Some([&1_u32.to_be_bytes()[..], &SHA256.to_be_bytes(), &[3], &bits.to_le_bytes()[..3]].concat())
}

/// A command whose first handle takes a password.
pub(super) fn authorized(
    code: u32,
    handles: &[u32],
    password: &[u8],
    parameters: &[u8],
) -> Vec<u8> {
    let handles = Vec::from_iter(handles.iter().flat_map(|handle| handle.to_be_bytes()));
    // It has no nonce and no attributes.
    let session = [&PASSWORD_SESSION.to_be_bytes()[..], &[0; 3], &short(password)].concat();
    let mut command = message(code, &[&handles, &long(&session), parameters].concat());
    command[1] = SESSIONS;
    command
}
