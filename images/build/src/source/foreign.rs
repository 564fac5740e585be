//! Recognizes files that are not raw disks. Published as if they were, they would verify and never
//! boot.

use std::io;
use std::path::Path;

use crate::compression::Compression;

enum Conversion {
    /// The format's name to `qemu-img`.
    Convert(&'static str),
    /// The program that unpacks it.
    Unpack(&'static str),
}

/// A name, and a magic with its offset.
const FORMATS: [(&str, usize, &[u8], Conversion); 10] = [
    ("qcow2", 0, b"QFI\xfb", Conversion::Convert("qcow2")),
    ("VMDK", 0, b"KDMV", Conversion::Convert("vmdk")),
    ("VMDK", 0, b"COWD", Conversion::Convert("vmdk")),
    ("VMDK", 0, b"# Disk DescriptorFile", Conversion::Convert("vmdk")),
    ("VHDX", 0, b"vhdxfile", Conversion::Convert("vhdx")),
    ("VHD", 0, b"conectix", Conversion::Convert("vpc")),
    ("VDI", 64, b"\x7f\x10\xda\xbe", Conversion::Convert("vdi")),
    ("bzip2", 4, b"1AY&SY", Conversion::Unpack("bzip2 -dc")),
    ("LZ4", 0, b"\x04\x22\x4d\x18", Conversion::Unpack("lz4 -dc")),
    ("zip", 0, b"PK\x03\x04", Conversion::Unpack("unzip -p")),
];

/// `head` is the start of the file at `path`, once the `outer` compression is undone.
pub(super) fn refuse(head: &[u8], path: &Path, outer: Option<Compression>) -> io::Result<()> {
    let holds =
        |offset, magic| head.get(offset..).is_some_and(|rest: &[u8]| rest.starts_with(magic));
    let found = FORMATS.iter().find(|(_, offset, magic, _)| holds(*offset, magic));
    let (first, input) = match outer {
        Some(outer) => (format!("{} -dc {path:?} > inner && ", outer.program()), "inner".into()),
        None => (String::new(), format!("{path:?}")),
    };
    let (name, command) = match (found, Compression::of(head)) {
        (Some((name, .., Conversion::Convert(format))), _) => {
            (*name, format!("qemu-img convert -f {format} -O raw {input} disk.raw"))
        }
        (Some((name, .., Conversion::Unpack(program))), _) => {
            (*name, format!("{program} {input} > unpacked"))
        }
        (None, Some(inner)) => {
            (inner.program(), format!("{} -dc {input} > unpacked", inner.program()))
        }
        (None, None) => return Ok(()),
    };
    let verb = if outer.is_some() { "holds" } else { "is" };
    let why = format!("it {verb} a {name} file, not a raw disk; convert it with: {first}{command}");
    Err(io::Error::other(why))
}
