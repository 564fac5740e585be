//! Where an overlay, or the layer beneath it, keeps a range of the drive.

use std::io::{self, ErrorKind};

use crate::SharedStorage;

#[derive(Clone)]
pub(crate) struct Extent {
    pub(super) file: SharedStorage,
    pub(super) file_offset: u64,
    pub(crate) drive_offset: u64,
    pub(crate) len: usize,
}

impl Extent {
    /// Fills the start of `buffer`.
    pub(crate) fn read(&self, buffer: &mut [u8]) -> io::Result<()> {
        self.expect_whole(self.file.read(&mut buffer[..self.len], self.file_offset)?)
    }

    /// Like [`Extent::read`], but gives false rather than wait for a device.
    pub(crate) fn read_ready(&self, buffer: &mut [u8]) -> io::Result<bool> {
        match self.file.read_ready(&mut buffer[..self.len], self.file_offset) {
            Err(why) if matches!(why.kind(), ErrorKind::WouldBlock | ErrorKind::Unsupported) => {
                Ok(false)
            }
            count => self.expect_whole(count?).map(|()| true),
        }
    }

    fn expect_whole(&self, count: usize) -> io::Result<()> {
        if count < self.len { Err(cut_short()) } else { Ok(()) }
    }
}

pub(super) fn cut_short() -> io::Error {
    io::Error::other("the overlay has been cut short")
}
