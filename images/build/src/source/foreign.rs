//! Recognizes disk images that are not raw. Published as they are, they would verify and never boot.

use super::Disk;

enum Remedy {
    /// The format's name to `qemu-img`.
    Convert(&'static str),
    /// The program that unpacks it.
    Unpack(&'static str),
}

/// A name, and a magic with its offset.
const FORMATS: [(&str, usize, &[u8], Remedy); 10] = [
    ("qcow2", 0, b"QFI\xfb", Remedy::Convert("qcow2")),
    ("VMDK", 0, b"KDMV", Remedy::Convert("vmdk")),
    ("VMDK", 0, b"COWD", Remedy::Convert("vmdk")),
    ("VMDK", 0, b"# Disk DescriptorFile", Remedy::Convert("vmdk")),
    ("VHDX", 0, b"vhdxfile", Remedy::Convert("vhdx")),
    ("VHD", 0, b"conectix", Remedy::Convert("vpc")),
    ("VDI", 64, b"\x7f\x10\xda\xbe", Remedy::Convert("vdi")),
    ("gzip", 0, b"\x1f\x8b\x08", Remedy::Unpack("gzip")),
    ("zstd", 0, b"\x28\xb5\x2f\xfd", Remedy::Unpack("zstd")),
    ("xz", 0, b"\xfd7zXZ\0", Remedy::Unpack("xz")),
];

pub(super) fn refuse(disk: &Disk) -> Result<(), String> {
    let mut head = [0; 128];
    disk.read_bytes(0, &mut head).map_err(|why| why.to_string())?;
    let found = FORMATS.iter().find(|(_, offset, magic, _)| head[*offset..].starts_with(magic));
    let Some((name, _, _, remedy)) = found else { return Ok(()) };
    let path = disk.path();
    let command = match remedy {
        Remedy::Convert(format) => format!("qemu-img convert -f {format} -O raw {path:?} disk.raw"),
        Remedy::Unpack(program) => format!("{program} -dc {path:?} > disk.raw"),
    };
    Err(format!("it is a {name} file, not a raw disk; convert it with: {command}"))
}
