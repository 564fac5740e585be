//! The kernel's random numbers, for all that the monitor links.
//!
//! In a static program the `getrandom` crate opens `/dev/random`, which a jail does not have.

use std::io;

#[expect(unsafe_code)]
pub fn fill(mut bytes: &mut [u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        // SAFETY: The kernel writes to `bytes` only, which is borrowed for the call.
        let result = unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), bytes.len(), 0) };
        match usize::try_from(result).map_err(|_| io::Error::last_os_error()) {
            Ok(count) => bytes = &mut bytes[count..],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

pub fn array<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    fill(&mut bytes).map(|()| bytes)
}
