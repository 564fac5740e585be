//! Tells whether a file holds a release, however damaged, from a sample of the release's tree.

use std::collections::BTreeSet;

use rekindle_format::{BLOCK_BYTES, Digest, FANOUT, Geometry, HashBlock, NodeId};

use crate::drive::Target;
use crate::drive::session::Session;
use crate::protocol::{Purpose, Refusal};
use crate::{HashedBlocks, Leaf, Storage, Tree, read_blocks};

const SAMPLED_SPANS: usize = 8;
/// A span is the release's if one in so many of its blocks is right, and a file if one in so many
/// of the sampled spans that hold anything is.
const BLOCKS_PER_MATCH: usize = 8;
const SPANS_PER_MATCH: usize = 4;
/// File systems have a few blocks in common by chance.
const FEWEST_MATCHES: usize = 8;

#[derive(Default)]
struct Tally {
    blocks: usize,
    right_blocks: usize,
    spans: usize,
    matching_spans: usize,
}

/// A file that goes on past the release's end does not count, unless `may_be_longer`.
pub fn holds_release(
    target: &Target,
    file: &dyn Storage,
    may_be_longer: bool,
) -> Result<bool, Refusal> {
    let mut session = Session::open(&target.purpose(Purpose::Identify))?;
    let geometry = session.geometry.clone();
    if !may_be_longer && file.next_data(geometry.blocks() * BLOCK_BYTES) != u64::MAX {
        return Ok(false);
    }
    let mut tree = Tree::new(geometry.clone(), session.opened.root_hash, 1);
    let mut tally = Tally::default();
    let mut nodes = vec![(geometry.root(), SAMPLED_SPANS)];
    while let Some((node, samples)) = nodes.pop() {
        let first_span = node.index * FANOUT.pow(u32::from(node.height) - 1);
        if node.height == 1
            && file.next_data(first_span * FANOUT * BLOCK_BYTES) / BLOCK_BYTES / FANOUT > first_span
        {
            continue;
        }
        match session.leaf(&mut tree, first_span, true)? {
            Leaf::Hashes(hashes) if node.height == 1 => {
                tally.compare(&geometry, first_span, &hashes, file)
            }
            _ if node.height == 1 => {}
            _ => nodes.extend(spread(&geometry, node, &tree.recent(node), samples)),
        }
    }
    Ok(tally.right_blocks >= FEWEST_MATCHES.min(tally.blocks.div_ceil(2)).max(1)
        && tally.matching_spans * SPANS_PER_MATCH >= tally.spans)
}

/// Shares `samples` evenly among the children that are not zeros.
fn spread(
    geometry: &Geometry,
    node: NodeId,
    hashes: &HashBlock,
    samples: usize,
) -> Vec<(NodeId, usize)> {
    let children = geometry.children(node).iter().map(|slot| node.child(slot));
    let children =
        Vec::from_iter(children.filter(|it| hashes.get(it.slot()) != geometry.zero_digest(*it)));
    let chosen = samples.min(children.len());
    (0..chosen).map(|at| (children[at * children.len() / chosen], samples / chosen)).collect()
}

impl Tally {
    /// Counts each content once, so that a run of equal blocks proves little.
    fn compare(&mut self, geometry: &Geometry, span: u64, hashes: &HashBlock, file: &dyn Storage) {
        let slots = geometry.children(NodeId::leaf(span));
        let mut found = HashedBlocks::with_capacity(slots.len());
        // What cannot be read matches nothing.
        let _ = found.fill(slots.len(), |blocks| {
            read_blocks(geometry, span * FANOUT, blocks, |to, at| file.read(to, at))
        });
        let is_data = |digest: &Digest| *digest != Digest::ZERO_BLOCK;
        let expected = BTreeSet::from_iter(slots.iter().map(|it| hashes.get(it)).filter(is_data));
        let right = found.iter().enumerate().filter(|(slot, (_, it))| hashes.get(*slot) == **it);
        let right = BTreeSet::from_iter(right.map(|(_, (_, digest))| *digest).filter(is_data));
        self.blocks += expected.len();
        self.right_blocks += right.len();
        self.spans += 1;
        self.matching_spans += usize::from(right.len() * BLOCKS_PER_MATCH >= expected.len());
    }
}
