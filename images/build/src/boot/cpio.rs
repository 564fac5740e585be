//! Initrds: `newc` archives that follow one another, the last of them perhaps compressed.

use std::io;

use crate::compression::{Compression, decompress};

const HEADER_BYTES: usize = 110;
const TRAILER: &str = "TRAILER!!!";
const KIND_BITS: usize = 0o170_000;
const REGULAR: usize = 0o100_000;
const MAX_UNPACKED: u64 = 2 << 30;

/// Visits each entry's name, and its contents if it is a regular file.
pub(super) fn walk(initrd: &[u8], visit: &mut impl FnMut(&[u8], Option<&[u8]>)) -> io::Result<()> {
    let rest = walk_plain(initrd, visit)?;
    if rest.is_empty() {
        return Ok(());
    }
    let unknown = || io::Error::other("it is not cpio, plain or under gzip, zstd or xz");
    Compression::of(rest).ok_or_else(unknown)?;
    let unpacked = crate::files::head(decompress(rest)?, MAX_UNPACKED)?;
    if unpacked.len() as u64 == MAX_UNPACKED {
        return Err(io::Error::other("it unpacks to 2 GiB or more"));
    }
    walk_plain(&unpacked, visit)?.is_empty().then_some(()).ok_or_else(unknown)
}

/// Returns what follows the last plain archive.
fn walk_plain<'a>(
    mut bytes: &'a [u8],
    visit: &mut impl FnMut(&[u8], Option<&[u8]>),
) -> io::Result<&'a [u8]> {
    loop {
        bytes = &bytes[bytes.iter().take_while(|&&byte| byte == 0).count()..];
        if !bytes.starts_with(b"070701") && !bytes.starts_with(b"070702") {
            return Ok(bytes);
        }
        let mut entry = || {
            let field = |number: usize| {
                let digits = str::from_utf8(bytes.get(6 + 8 * number..)?.get(..8)?).ok()?;
                usize::from_str_radix(digits, 16).ok()
            };
            let mode = field(1)?;
            let size = field(6)?;
            let name_end = HEADER_BYTES + field(11)?;
            let name = bytes.get(HEADER_BYTES..name_end)?.strip_suffix(b"\0")?;
            let (data, rest) = bytes.get(name_end.next_multiple_of(4)..)?.split_at_checked(size)?;
            if name != TRAILER.as_bytes() {
                visit(name, (mode & KIND_BITS == REGULAR).then_some(data));
            }
            Some(rest)
        };
        bytes = entry().ok_or_else(|| io::Error::other("an entry is damaged or cut short"))?;
    }
}

/// Adds an archive of one program. Coming last, it replaces any file of that name.
pub(super) fn append_program(initrd: &mut Vec<u8>, name: &str, program: &[u8]) {
    let align = |initrd: &mut Vec<u8>| initrd.resize(initrd.len().next_multiple_of(4), 0);
    for (name, mode, data) in [(name, REGULAR | 0o755, program), (TRAILER, 0, &[])] {
        align(initrd);
        let fields = [0, mode, 0, 0, 1, 0, data.len(), 0, 0, 0, 0, name.len() + 1, 0];
        let fields = fields.map(|field| format!("{field:08x}")).concat();
        initrd.extend(format!("070701{fields}{name}\0").bytes());
        align(initrd);
        initrd.extend(data);
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn shell(folder: &tempfile::TempDir, script: &str) -> Vec<u8> {
        let output = Command::new("sh").args(["-ec", script]).current_dir(folder).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        output.stdout
    }

    #[test]
    fn it_reads_a_plain_archive_and_then_a_compressed_one() {
        let folder = tempfile::tempdir().unwrap();
        for compressor in ["cat", "gzip", "zstd", "xz"] {
            let script = format!(
                "printf odd >early; printf 12345 >init; ln -sf init link
                echo early | cpio --quiet -o -H newc
                ls init link | cpio --quiet -o -H newc | {compressor}"
            );
            let initrd = shell(&folder, &script);
            let mut seen = Vec::new();
            walk(&initrd, &mut |name, data| seen.push([name, data.unwrap_or(b"-")].join(&b'=')))
                .unwrap();
            assert_eq!(seen.join(&b' '), b"early=odd init=12345 link=-");
            assert!(walk(&initrd[..HEADER_BYTES + 7], &mut |_, _| ()).is_err());
        }
        assert!(walk(b"\x02\x21\x4c\x18 LZ4", &mut |_, _| ()).is_err());
    }

    #[test]
    fn cpio_unpacks_an_added_program() {
        let folder = tempfile::tempdir().unwrap();
        let mut initrd = Vec::new();
        append_program(&mut initrd, "hello", b"#!/bin/sh\necho hi");
        std::fs::write(folder.path().join("initrd"), initrd).unwrap();
        assert_eq!(shell(&folder, "cpio --quiet -i <initrd; ./hello"), b"hi\n");
    }
}
