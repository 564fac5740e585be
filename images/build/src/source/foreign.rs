//! Recognizes files that are neither raw disks nor anything that can be unpacked here. Published as
//! if they were disks, they would verify and never boot.

use std::io;
use std::path::Path;

use byteorder::{ByteOrder as _, LE};

use crate::files::shell_word;

use self::Remedy::{Advice, Convert, Unpack};

#[derive(Clone, Copy)]
enum Remedy {
    /// The format's name to `qemu-img`.
    Convert(&'static str),
    /// The program that prints its content.
    Unpack(&'static str),
    Advice(&'static str),
}

const EXTRACT: Remedy = Advice("extract it, and publish the disk or the folder");
const TO_RAW: Remedy = Advice("convert it to a raw disk with its own tools");
const AGAIN: Remedy = Advice("download the image itself");
const BY_NAME: Remedy = Advice("name that file itself, with no pipe, archive or compression");
const EXTENTS: Remedy = Advice(
    "its extents are other files, which are never read; if you trust it, flatten it with qemu-img convert",
);

/// A name, and a magic with its offset.
const FORMATS: &[(&str, usize, &[u8], Remedy)] = &[
    ("a qcow file", 0, b"QFI\xfb", Convert("qcow")),
    ("a QED file", 0, b"QED\0", Convert("qed")),
    ("an ESX VMDK file", 0, b"COWD", TO_RAW),
    ("an ESX VMDK file", 0, b"\xbe\xba\xfe\xca\0\0\0\0", TO_RAW),
    ("a VMDK descriptor", 0, b"# Disk DescriptorFile", EXTENTS),
    ("a Parallels disk", 0, b"WithoutFreeSpace", Convert("parallels")),
    ("a Parallels disk", 0, b"WithouFreSpacExt", Convert("parallels")),
    ("a Bochs disk", 0, b"Bochs Virtual HD Image", Convert("bochs")),
    ("an Android sparse image", 0, b"\x3a\xff\x26\xed", TO_RAW),
    ("an EWF image", 0, b"EVF\x09\x0d\x0a\xff\0", TO_RAW),
    ("a partclone image", 0, b"partclone-image", TO_RAW),
    ("a Proxmox VMA archive", 0, b"VMA\0\0\0\0\x01", EXTRACT),
    ("a Singularity image", 32, b"SIF_MAGIC", EXTRACT),
    ("a legacy LZ4 file", 0, b"\x02\x21\x4c\x18", Unpack("lz4 -dc")),
    ("an lzip file", 0, b"LZIP\x01", Unpack("lzip -dc")),
    ("an lzop file", 0, b"\x89LZO\0\r\n\x1a\n", Unpack("lzop -dc")),
    ("a compress (.Z) file", 0, b"\x1f\x9d\x90", Unpack("gzip -dc")),
    ("a 7z archive", 0, b"7z\xbc\xaf\x27\x1c", EXTRACT),
    ("a RAR archive", 0, b"Rar!\x1a\x07", EXTRACT),
    ("a split zip archive", 0, b"PK\x07\x08PK", EXTRACT),
    ("a cabinet archive", 0, b"MSCF\0\0\0\0", EXTRACT),
    ("a WIM archive", 0, b"MSWIM\0\0\0", EXTRACT),
    ("a xar archive", 0, b"xar!\0", EXTRACT),
    ("a cpio archive", 0, b"070701", EXTRACT),
    ("a cpio archive", 0, b"070702", EXTRACT),
    ("a cpio archive", 0, b"070707", EXTRACT),
    ("an ar archive or a Debian package", 0, b"!<arch>\n", EXTRACT),
    ("an RPM package", 0, b"\xed\xab\xee\xdb", EXTRACT),
    ("a tar archive whose first header is damaged", 257, b"ustar", Advice("copy or make it again")),
    ("a web page", 0, b"<!DOCTYPE html", AGAIN),
    ("a web page", 0, b"<!doctype html", AGAIN),
    ("a web page", 0, b"<html", AGAIN),
    ("a Git LFS pointer", 0, b"version https://git-lfs", AGAIN),
    ("a snapshot's state file", 0, rekindle_format::snapshot::MAGIC.as_bytes(), BY_NAME),
    ("a live patch", 0, b"rekindle-patch", BY_NAME),
    ("an overlay", 0, b"rekindle-overlay", Advice("make a disk of it with `rekindle export`")),
];

pub(super) struct Foreign {
    name: &'static str,
    remedy: Remedy,
}

impl Foreign {
    /// By the first and the last 512 bytes of a file.
    pub fn of(head: &[u8], tail: &[u8]) -> Option<Self> {
        let holds =
            |offset, magic| head.get(offset..).is_some_and(|it: &[u8]| it.starts_with(magic));
        match FORMATS.iter().find(|(_, offset, magic, _)| holds(*offset, magic)) {
            Some(&(name, .., remedy)) => Some(Self { name, remedy }),
            None if is_lzma(head) => {
                Some(Self { name: "an lzma file", remedy: Unpack("lzma -dc") })
            }
            None if tail.starts_with(b"koly\0\0\0\x04") => {
                Some(Self { name: "an Apple disk image", remedy: Convert("dmg") })
            }
            None => None,
        }
    }

    /// `path` is the file, unless it lies inside another or comes from a pipe.
    pub fn refusal(&self, path: Option<&Path>) -> io::Error {
        let advice = match (self.remedy, path.map(shell_word)) {
            (Convert(format), Some(path)) => {
                format!("convert it with: qemu-img convert -f {format} -O raw {path} disk.raw")
            }
            (Unpack(program), Some(path)) => {
                format!("convert it with: {program} <{path} >unpacked")
            }
            (Convert(format), None) => format!("take that out, for `qemu-img convert -f {format}`"),
            (Unpack(program), None) => format!("take that out, and pipe it through `{program}`"),
            (Advice(advice), _) => advice.to_owned(),
        };
        let verb = if path.is_some() { "is" } else { "holds" };
        io::Error::other(format!("it {verb} {}, not a raw disk; {advice}", self.name))
    }
}

/// It has no magic, but its parameters, its dictionary's size and its own size must be sensible.
fn is_lzma(head: &[u8]) -> bool {
    let Some(head) = head.first_chunk::<14>() else { return false };
    let dictionary = LE::read_u32(&head[1..]);
    let size = LE::read_u64(&head[5..]);
    let is_round = dictionary.is_power_of_two() || (dictionary / 3).is_power_of_two();
    // The range coder's first byte is always zero.
    let is_plausible = dictionary >= 4096 && is_round && head[13] == 0;
    is_plausible && if size == u64::MAX { head[0] < 225 } else { head[0] == 0x5d && size < 1 << 48 }
}
