//! Turns a hypervisor's disk image into a raw disk.
//!
//! A reader gets one open file and no path, so an image can never have another file read. It visits
//! only what the image has allocated, and takes no missing byte for a zero. The crates for these
//! formats each lack one of those, or the compressed form that vendors ship.

mod conversion;
mod qcow2;
mod vdi;
mod vhd;
mod vhdx;
mod vmdk;

use std::fs::File;
use std::io;
use std::path::Path;

use self::conversion::Conversion;

#[derive(Clone, Copy)]
pub(super) struct VirtualDisk {
    name: &'static str,
    read: fn(&mut Conversion) -> io::Result<()>,
}

impl VirtualDisk {
    /// By the first and the last 512 bytes of a file.
    pub fn of(head: &[u8], tail: &[u8]) -> Option<Self> {
        Some(match head {
            [b'Q', b'F', b'I', 0xfb, 0, 0, 0, 2..=255, ..] => {
                Self { name: "qcow2", read: qcow2::read }
            }
            _ if head.starts_with(b"KDMV") => Self { name: "VMDK", read: vmdk::read },
            _ if head.starts_with(b"vhdxfile") => Self { name: "VHDX", read: vhdx::read },
            _ if head.get(64..68) == Some(vdi::MAGIC) => Self { name: "VDI", read: vdi::read },
            _ if head.starts_with(vhd::MAGIC) || vhd::footer_in(tail).is_some() => {
                Self { name: "VHD", read: vhd::read }
            }
            _ => return None,
        })
    }

    /// The result is a nameless file in `scratch`.
    pub fn to_raw(self, image: File, scratch: &Path) -> io::Result<File> {
        let mut conversion = Conversion::new(image, scratch)?;
        let raw = (self.read)(&mut conversion).and_then(|()| conversion.finish());
        raw.map_err(|why| io::Error::other(format!("as a {} image, {why}", self.name)))
    }
}
