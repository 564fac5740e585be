//! Reads the boot files, and takes the digest of each that is to be checked or measured.
//!
//! The digest is taken of the very bytes that are handed out, so a file that changes meanwhile cannot
//! pass. For that, reads of a hashed file go from front to back, apart from its head and its tail.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rekindle_format::{Digest, Hasher};
use rekindle_kernel::Elf;

use crate::config::BootFile;
use crate::error::{Context, Error, ensure};

/// Small enough to be in the processor's cache still when it is hashed.
const CHUNK: usize = 128 << 10;

pub struct BootFiles {
    pub kernel: BootReader,
    /// Those in a file of their own.
    pub relocations: Option<BootReader>,
    pub initrd: Option<BootReader>,
}

/// Of the files that were hashed.
#[derive(Default)]
pub struct BootDigests {
    pub kernel: Option<Digest>,
    pub relocations: Option<Digest>,
    pub initrd: Option<Digest>,
}

impl BootFiles {
    /// `None` if a file that is hashed cannot be read to its end.
    pub fn digests(self) -> Option<BootDigests> {
        let digest = |reader: Option<BootReader>| {
            reader.filter(BootReader::is_hashed).map_or(Some(None), |it| it.digest().map(Some))
        };
        let kernel = digest(Some(self.kernel))?;
        let relocations = digest(self.relocations)?;
        Some(BootDigests { kernel, relocations, initrd: digest(self.initrd)? })
    }
}

pub struct BootReader {
    /// For errors.
    pub name: String,
    file: Arc<File>,
    /// Its place in `file`.
    range: Range<u64>,
    head: Vec<u8>,
    /// The end of the file, as far as it has been read out of turn.
    tail: Vec<u8>,
    check: Option<PartialHash>,
}

#[derive(Default)]
struct PartialHash {
    hasher: Hasher,
    hashed: u64,
}

impl BootReader {
    /// One that the operator named, and answers for.
    pub fn plain(named: &BootFile, is_hashed: bool) -> Result<Self, Error> {
        let name = named.path.display().to_string();
        let size = named.file.metadata().context(format!("cannot read {name}"))?.len();
        let check = is_hashed.then(PartialHash::default);
        Ok(Self { check, ..Self::hashed(name, named.file.clone(), 0..size) })
    }

    pub fn hashed(name: String, file: Arc<File>, range: Range<u64>) -> Self {
        let check = Some(PartialHash::default());
        Self { name, file, range, head: Vec::new(), tail: Vec::new(), check }
    }

    pub fn is_hashed(&self) -> bool {
        self.check.is_some()
    }

    pub fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// The start of the file. Call it once, before any other read.
    pub fn read_head(&mut self) -> Result<Vec<u8>, Error> {
        let mut head = vec![0; self.size().min(Elf::HEAD_BYTES as u64) as usize];
        self.read(0, &mut head)?;
        self.head.clone_from(&head);
        Ok(head)
    }

    /// All from `offset` on. Call it once at most, right after [`Self::read_head`].
    pub fn read_tail(&mut self, offset: u64) -> Result<Vec<u8>, Error> {
        let start = offset.max(self.head.len() as u64).min(self.size());
        let mut tail = vec![0; (self.size() - start) as usize];
        self.file.read_exact_at(&mut tail, self.range.start + start).context("cannot read it")?;
        self.tail = tail;
        Ok([self.head.get(offset as usize..).unwrap_or_default(), &self.tail].concat())
    }

    pub fn read(&mut self, offset: u64, buffer: &mut [u8]) -> Result<(), Error> {
        ensure!(offset.saturating_add(buffer.len() as u64) <= self.body_end(), "it is cut short");
        let held = self.head.get(offset as usize..).unwrap_or_default();
        let (early, rest) = buffer.split_at_mut(held.len().min(buffer.len()));
        early.copy_from_slice(&held[..early.len()]);
        if rest.is_empty() {
            return Ok(());
        }
        let offset = offset + early.len() as u64;
        self.hash_up_to(offset)?;
        self.read_on(offset, rest)
    }

    /// `None` unless it is hashed and can be read. It reads what the loader has left out.
    pub fn digest(mut self) -> Option<Digest> {
        self.hash_up_to(self.body_end()).ok()?;
        let mut hasher = self.check?.hasher;
        hasher.update(&self.tail);
        Some(hasher.finish())
    }

    fn body_end(&self) -> u64 {
        self.size() - self.tail.len() as u64
    }

    fn hash_up_to(&mut self, offset: u64) -> Result<(), Error> {
        let Some(PartialHash { hashed, .. }) = self.check else { return Ok(()) };
        ensure!(hashed <= offset, "its segments overlap");
        let mut skipped = vec![0; CHUNK.min((offset - hashed) as usize)];
        (hashed..offset)
            .step_by(CHUNK)
            .try_for_each(|at| self.read_on(at, &mut skipped[..CHUNK.min((offset - at) as usize)]))
    }

    fn read_on(&mut self, offset: u64, buffer: &mut [u8]) -> Result<(), Error> {
        let size = if self.check.is_some() { CHUNK } else { buffer.len().max(1) };
        for (chunk, at) in buffer.chunks_mut(size).zip((self.range.start + offset..).step_by(size))
        {
            self.file.read_exact_at(chunk, at).context("cannot read it")?;
            if let Some(check) = &mut self.check {
                check.hasher.update(chunk);
                check.hashed += chunk.len() as u64;
            }
        }
        Ok(())
    }
}
