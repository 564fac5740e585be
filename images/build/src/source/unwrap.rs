//! Takes a file out of one wrapping after another, until it is a disk or a set of files.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::bundle::{disk_in_tar, disk_in_zip};
use super::format::Format;
use super::sparse_file::{SparseFile, damaged};
use crate::compression::decompress;
use crate::container::Image;

/// A zip of a compressed OVA with a compressed VMDK in it has five.
const MAX_WRAPPINGS: usize = 6;

pub(super) enum Content {
    Raw(File),
    RootTar(File),
    Container(Box<Image>),
}

pub(super) struct Unwrapper<'a> {
    /// Its files there have no name.
    pub scratch: &'a Path,
    /// Names an image or a disk, and is taken once it has served.
    pub tag: Option<String>,
    pub warnings: &'a mut Vec<String>,
}

impl Unwrapper<'_> {
    pub fn unwrap(&mut self, mut file: File) -> io::Result<Content> {
        for _ in 0..=MAX_WRAPPINGS {
            file = match Format::of_file(&file)? {
                Format::Raw => return Ok(Content::Raw(file)),
                // What a guest has written to its disk is not looked into.
                Format::Virtual(disk) => return disk.to_raw(file, self.scratch).map(Content::Raw),
                Format::Foreign(foreign) => return Err(foreign.refusal(None)),
                Format::Compressed => self.spool(file)?,
                Format::Zip => disk_in_zip(file, self.tag.take().as_deref(), self.scratch)?,
                Format::Tar => {
                    let tag = self.tag.take();
                    if let Some(image) = Image::in_archive(file.try_clone()?, tag.as_deref())? {
                        return Ok(Content::Container(image.into()));
                    }
                    let Some(disk) = disk_in_tar(&file, tag.as_deref(), self.scratch)? else {
                        self.tag = tag;
                        return Ok(Content::RootTar(file));
                    };
                    disk
                }
            };
        }
        Err(io::Error::other("it is packed more than 6 times over"))
    }

    /// Copies `data` to a file, and decompresses it on the way.
    pub fn spool(&mut self, data: impl Read) -> io::Result<File> {
        let mut decoder = decompress(data).map_err(damaged)?.allowing_trailer();
        let file = SparseFile::of(&mut decoder, self.scratch)?;
        if decoder.has_trailer() {
            self.warnings.push("the bytes after the source's compressed data were ignored".into());
        }
        Ok(file)
    }
}
