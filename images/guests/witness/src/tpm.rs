//! The way to the attester, which is the guest's TPM.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::thread;
use std::time::Duration;

use rekindle_witness::{Guarded, HEADER_BYTES, Question, message};

use rekindle_agent::context::about;

const RETRY_AFTER: Duration = Duration::from_millis(10);
const RETRIES: usize = 1000;
const START_AUTH_SESSION: u32 = 0x176;
/// No key and no object; a nonce of zeros; no salt; for HMACs, with no cipher and SHA-256.
const PLAIN_SESSION: &[u8] = b"\x40\0\0\x07\x40\0\0\x07\
    \0\x10\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x10\0\x0b";

/// `None` if the attester refuses. The device takes one user at a time, so it is not kept open.
pub fn ask(question: Question, body: &[u8]) -> io::Result<Option<Vec<u8>>> {
    let open = || open("/dev/tpm0");
    let is_busy = |opened: &io::Result<File>| {
        let is_busy = opened.as_ref().is_err_and(|why| why.kind() == ErrorKind::ResourceBusy);
        is_busy.then(|| thread::sleep(RETRY_AFTER)).is_some()
    };
    let opened = std::iter::repeat_with(open).take(RETRIES).find(|opened| !is_busy(opened));
    let tpm = opened.unwrap_or_else(open).map_err(about("cannot open the TPM"))?;
    call(&tpm, question as u32, body)
}

/// The guard ends with this process. So does the file that is returned, and then the kernel flushes a
/// session of the TPM, which tells the attester.
pub fn announce_guard(page: u64) -> io::Result<File> {
    let refused = || io::Error::other("the TPM does not take note of the guard");
    let manager = open("/dev/tpmrm0").map_err(about("cannot open the TPM's resource manager"))?;
    let started = call(&manager, START_AUTH_SESSION, PLAIN_SESSION)?;
    let session = started.and_then(|it| it.first_chunk().copied()).ok_or_else(refused)?;
    let guarded = Guarded { page, session: u32::from_be_bytes(session) };
    ask(Question::Guarded, &guarded.encode())?.map(|_| manager).ok_or_else(refused)
}

fn open(device: &str) -> io::Result<File> {
    File::options().read(true).write(true).open(device)
}

fn call(mut tpm: &File, code: u32, body: &[u8]) -> io::Result<Option<Vec<u8>>> {
    tpm.write_all(&message(code, body))?;
    let mut response = [0; 4096];
    let size = tpm.read(&mut response)?;
    let answer = response.get(HEADER_BYTES..size).filter(|_| response[6..HEADER_BYTES] == [0; 4]);
    Ok(answer.map(<[u8]>::to_vec))
}
