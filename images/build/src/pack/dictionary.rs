//! Chooses a disk's dictionary: its parent's, or a new one. The same source always trains the same.

use std::collections::HashSet;
use std::io;

use rekindle_format::{BLOCK_SIZE, Block, Compressor, Dictionary, Digest, Parent};

use crate::BuildError;
use crate::source::Disk;

/// zstd's. Level 6 takes over twice the time, and saves 4%.
pub(super) const LEVEL: i32 = 3;
/// A host fetches the dictionary before its first block, at about half its size. So a small stream,
/// of which a start reads little, gets a small one.
const SIZE_PER_BLOCK: u64 = 8;
const LEAST_SIZE: u64 = 64 << 10;
const MOST_SIZE: u64 = 240 << 10;
/// With half as many, frames are 0.3% larger.
const SAMPLES: usize = 8192;
/// Blocks to look at in search of samples, which must be distinct and not zero.
const PROBES: u64 = 32 << 10;
/// Of the samples, one in so many is kept out of the training, to judge the result.
const HELD_OUT: usize = 16;
/// A parent binds a stream to its dictionary, which is not worth it for less than one block in so many.
const BLOCKS_PER_SHARED: usize = 32;

/// What a stream's frames are made with.
pub(crate) struct Plan {
    pub parent: Option<Parent>,
    trained: Option<Dictionary>,
}

impl Plan {
    /// Drops a `parent` that has too little in common with `disk`.
    pub fn new(disk: &Disk, parent: Option<Parent>) -> Result<Self, BuildError> {
        if disk.is_on_stored_stream() && parent.as_ref().is_some_and(|it| it.dictionary().is_some())
        {
            return Ok(Self { parent, trained: None });
        }
        let (mut samples, digests, estimated_blocks) = sample(disk)?;
        let is_shared = |digest| parent.as_ref().is_some_and(|it| it.block(digest).is_some());
        let shared = Vec::from_iter(digests.iter().map(is_shared));
        let count = shared.iter().filter(|is_shared| **is_shared).count();
        let parent = parent.filter(|parent| {
            let pays = parent.dictionary().is_none() || count * BLOCKS_PER_SHARED >= shared.len();
            disk.is_on_stored_stream() || count > 0 && pays
        });
        let trained = match &parent {
            None => train(&samples, estimated_blocks)?,
            Some(parent) if parent.dictionary().is_some() => None,
            // Frames that were made without a dictionary unpack with any.
            Some(_) => {
                let mut flags = shared.iter();
                samples.retain(|_| flags.next() == Some(&false));
                train(
                    &samples,
                    estimated_blocks * samples.len() as u64 / shared.len().max(1) as u64,
                )?
            }
        };
        Ok(Self { parent, trained })
    }

    /// For a stream that has the dictionary of `other`, unless its `parent` binds it to another.
    pub fn like(other: &Self, disk: &Disk, parent: Option<Parent>) -> Result<Self, BuildError> {
        match (other.dictionary(), parent.as_ref().and_then(Parent::dictionary)) {
            (Some(dictionary), None) => Ok(Self { parent, trained: Some(dictionary.clone()) }),
            _ => Self::new(disk, parent),
        }
    }

    pub fn dictionary(&self) -> Option<&Dictionary> {
        self.parent.as_ref().and_then(Parent::dictionary).or(self.trained.as_ref())
    }
}

/// `None` where a dictionary would cost more than it saves.
fn train(samples: &[Block], estimated_blocks: u64) -> Result<Option<Dictionary>, BuildError> {
    let (held_out, training) = samples.split_at(samples.len() / HELD_OUT);
    let size = (estimated_blocks * SIZE_PER_BLOCK).clamp(LEAST_SIZE, MOST_SIZE);
    let Some(dictionary) = Dictionary::train(training, size as usize) else {
        return Ok(None);
    };
    let pays = || -> io::Result<bool> {
        let saved =
            packed_size(held_out, None)?.saturating_sub(packed_size(held_out, Some(&dictionary))?);
        let cost = dictionary.size() as u64 / 2;
        Ok(saved * estimated_blocks > cost * held_out.len() as u64)
    };
    Ok(pays().map_err(BuildError::Pack)?.then_some(dictionary))
}

fn packed_size(blocks: &[Block], dictionary: Option<&Dictionary>) -> io::Result<u64> {
    let mut compressor = Compressor::new(LEVEL, dictionary)?;
    blocks.iter().map(|block| Ok(compressor.frame(block)?.len() as u64)).sum()
}

/// Distinct blocks from all over the disk, their digests, and an estimate of how many such blocks it has.
fn sample(disk: &Disk) -> Result<(Vec<Block>, Vec<Digest>, u64), BuildError> {
    let runs = disk.own_blocks();
    let mut total = 0;
    let ends: Vec<u64> = runs
        .iter()
        .map(|run| {
            total += run.end - run.start;
            total
        })
        .collect();

    let mut seen = HashSet::from([Digest::ZERO_BLOCK]);
    let mut samples = Vec::new();
    let mut digests = Vec::new();
    let mut probes = 0;
    while probes < PROBES.min(total) && samples.len() < SAMPLES {
        // Multiples of the golden ratio are evenly spread wherever they stop, and do not fall into
        // step with a file system's groups.
        let fraction = probes.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let rank = ((u128::from(fraction) * u128::from(total)) >> 64) as u64;
        let run = ends.partition_point(|&end| end <= rank);
        let mut block = [[0; BLOCK_SIZE]];
        disk.read(runs[run].end - (ends[run] - rank), &mut block)?;
        let digest = Digest::of_block(&block[0]);
        if seen.insert(digest) {
            digests.push(digest);
            samples.extend(block);
        }
        probes += 1;
    }
    let estimate = total * samples.len() as u64 / probes.max(1);
    Ok((samples, digests, estimate))
}
