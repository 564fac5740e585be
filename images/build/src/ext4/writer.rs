//! Numbers a tree's inodes, and writes each with its blocks.
//!
//! The files of a folder get neighbouring inodes and blocks, in the order of their names. Before
//! some, chosen by their paths, the numbers skip to a round one. A file that is added or grows then
//! moves only those up to the next such gap, and the rest of the disk stays as in the last release.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use sha2::{Digest, Sha256};

use super::directory::{self, Entry};
use super::extents::{self, Extent, ROOT_SIZE};
use super::inode::{self, InodeData};
use super::layout::{FIRST_INODE, JOURNAL_INODE, Layout, ROOT_INODE, offset};
use super::{Attributes, BLOCK_BYTES, BLOCK_SIZE, Error, Kind, NodeId, PutLe, Tree};

/// Added to a quarter of the contents: room for the journal, the inodes and the guest.
const SPARE_BYTES: u64 = 256 << 20;
const MAX_LINKS: u32 = 65_000;
const LOST_AND_FOUND: &[u8] = b"lost+found";
/// On average, between two gaps; and what each is rounded up to.
const INODES_PER_GAP: u64 = 256;
const INODE_ALIGNMENT: u32 = 64;
const BLOCKS_PER_GAP: u64 = 1024;
const BLOCK_ALIGNMENT: u32 = rekindle_format::FANOUT as u32;
/// Gaps take no more than one part in so many of the blocks, beyond the first few.
const BLOCKS_PER_SKIPPED: u32 = 8;
const INODES_PER_SKIPPED: u32 = 4;
const GAPS_FOR_FREE: u32 = 32;

/// The nodes that can be reached from the root.
struct Reachable {
    /// Each node, and the inode of the folder that it was found in.
    order: Vec<(NodeId, u32)>,
    /// By node.
    inodes: Vec<u32>,
    links: Vec<u32>,
    /// The digests of their paths.
    paths: Vec<u64>,
    /// The inodes in use, the reserved ones included.
    used: Vec<Range<u32>>,
}

impl Reachable {
    fn of(tree: &Tree, has_gaps: bool) -> Self {
        let mut inodes = vec![0; tree.nodes.len()];
        let mut links = vec![0; tree.nodes.len()];
        (inodes[Tree::ROOT.0], links[Tree::ROOT.0]) = (ROOT_INODE, 1);
        let mut order = vec![(Tree::ROOT, ROOT_INODE)];
        let mut paths = vec![0; tree.nodes.len()];
        let mut used = Vec::new();
        let mut run = 0..FIRST_INODE - 1;
        let mut skipped = 0;
        let mut folders = vec![Tree::ROOT];
        while let Some(folder) = folders.pop() {
            // Its own dot.
            links[folder.0] += 1;
            for (name, child) in tree.children(folder) {
                if inodes[child.0] == 0 {
                    let path = [&u64::to_le_bytes(paths[folder.0])[..], name];
                    paths[child.0] = rekindle_format::Digest::of_parts(&path).words()[0];
                    let has_room =
                        skipped < run.end / INODES_PER_SKIPPED + GAPS_FOR_FREE * INODE_ALIGNMENT;
                    if has_gaps && has_room && paths[child.0].is_multiple_of(INODES_PER_GAP) {
                        let next = run.end.next_multiple_of(INODE_ALIGNMENT);
                        skipped += next - run.end;
                        used.push(std::mem::replace(&mut run, next..next));
                    }
                    run.end += 1;
                    inodes[child.0] = run.end;
                    order.push((child, inodes[folder.0]));
                }
                links[child.0] += 1;
                if tree.is_folder(child) {
                    links[folder.0] += 1;
                    folders.push(child);
                }
            }
        }
        used.push(run);
        Self { order, inodes, links, paths, used }
    }

    fn last_inode(&self) -> u32 {
        self.used.last().map_or(0, |run| run.end)
    }
}

impl Tree {
    /// A size that holds the files, with room for the guest. Free space costs a release nothing.
    pub fn ample_size(&self) -> u64 {
        let reachable = Reachable::of(self, true);
        let bytes = |&(node, _): &(NodeId, u32)| {
            let content = match self.kind(node) {
                Kind::File(content) => content.blocks() + content.runs.len() as u64 / 5,
                Kind::Folder | Kind::Symlink(_) => 1,
                _ => 0,
            };
            let blocks = content + u64::from(!self.attributes(node).xattrs.is_empty());
            let names: usize = self.children(node).map(|(name, _)| 12 + name.len()).sum();
            blocks * BLOCK_BYTES + (names + inode::SIZE) as u64
        };
        let bytes: u64 = reachable.order.iter().map(bytes).sum();
        let size =
            (bytes + bytes / 4 + SPARE_BYTES).max(Layout::size_for_inodes(reachable.last_inode()));
        size.next_multiple_of(1 << 20)
    }

    /// Makes the empty file `disk` a file system of `size` bytes. It holds the tree, and the
    /// `lost+found` that `e2fsck` insists on.
    pub fn write(mut self, disk: &File, size: u64) -> Result<(), Error> {
        let has_gaps = size >= self.ample_size();
        if self.child(Self::ROOT, LOST_AND_FOUND).is_none() {
            let attributes = Attributes { mode: 0o700, ..Attributes::default() };
            self.create(Self::ROOT, LOST_AND_FOUND, Kind::Folder, attributes)?;
        }
        let reachable = Reachable::of(&self, has_gaps);
        let layout = Layout::new(size, reachable.used.clone())?;
        disk.set_len(size)?;
        let mut writer =
            Writer { tree: &self, reachable: &reachable, disk, layout, seen: Sha256::new() };
        let (journal, journal_start) = writer.journal()?;
        let mut skipped = 0;
        for &(node, parent) in &reachable.order {
            let blocks =
                if let Kind::File(content) = self.kind(node) { content.blocks() } else { 1 };
            let has_room = skipped
                < writer.layout.next_block() / BLOCKS_PER_SKIPPED + GAPS_FOR_FREE * BLOCK_ALIGNMENT;
            let is_chosen =
                node == Self::ROOT || (reachable.paths[node.0] >> 32) % BLOCKS_PER_GAP < blocks;
            if has_gaps && has_room && is_chosen {
                skipped += writer.layout.skip_to_multiple_of(BLOCK_ALIGNMENT);
            }
            writer.node(node, parent)?;
        }

        let mut uuid = [0; 16];
        uuid.copy_from_slice(&writer.seen.finalize()[..16]);
        let header = journal_header((journal.size / BLOCK_BYTES) as u32, uuid);
        disk.write_all_at(&header, offset(journal_start))?;
        writer.layout.finish(disk, uuid, &journal)
    }
}

struct Writer<'a> {
    tree: &'a Tree,
    reachable: &'a Reachable,
    disk: &'a File,
    layout: Layout,
    /// All inodes and folders. The UUID comes from this, so that two file systems rarely share one.
    seen: Sha256,
}

impl Writer<'_> {
    /// Returns its first block too.
    fn journal(&mut self) -> Result<(InodeData, u32), Error> {
        let blocks = self.layout.journal_blocks();
        let extents = self.allocate(std::iter::once(0..blocks))?;
        let body = self.body(offset(blocks), &extents)?;
        let attributes = Attributes { mode: 0o600, ..Attributes::default() };
        let inode =
            inode::encode(inode::TYPE_FILE, &attributes, 1, &body, |data| self.block(data))?;
        self.disk.write_all_at(&inode, self.layout.place_inode(JOURNAL_INODE, false))?;
        Ok((body, extents[0].on_disk))
    }

    fn node(&mut self, node: NodeId, parent: u32) -> Result<(), Error> {
        let tree = self.tree;
        let number = self.reachable.inodes[node.0];
        let body = match tree.kind(node) {
            Kind::Folder => self.folder(node, parent)?,
            Kind::File(content) => {
                let extents = self.allocate(content.runs.iter().cloned())?;
                let mut from = content.start;
                for extent in &extents {
                    tree.spool.copy(
                        from,
                        offset(extent.length),
                        self.disk,
                        offset(extent.on_disk),
                    )?;
                    from += offset(extent.length);
                }
                self.body(content.size, &extents)?
            }
            Kind::Symlink(target) if target.len() < ROOT_SIZE => {
                InodeData::inline(target.len(), target)
            }
            Kind::Symlink(target) => self.bytes(target)?,
            Kind::CharDevice { major, minor } | Kind::BlockDevice { major, minor } => {
                InodeData::device(*major, *minor)
            }
            Kind::Fifo | Kind::Socket => InodeData::inline(0, &[]),
        };
        let links = match self.reachable.links[node.0] {
            links @ ..=MAX_LINKS => links as u16,
            // For a folder, one means too many to count.
            _ if tree.is_folder(node) => 1,
            _ => return Err(Error::Unfit("a file has more than 65,000 hard links")),
        };
        let file_type = inode::types(tree.kind(node)).0;
        let attributes = tree.attributes(node);
        let inode = inode::encode(file_type, attributes, links, &body, |data| self.block(data))?;
        self.seen.update(inode);
        Ok(self.disk.write_all_at(&inode, self.layout.place_inode(number, tree.is_folder(node)))?)
    }

    fn folder(&mut self, node: NodeId, parent: u32) -> Result<InodeData, Error> {
        let tree = self.tree;
        let inodes = &self.reachable.inodes;
        let entries = tree.children(node).map(|(name, child)| Entry {
            name,
            inode: inodes[child.0],
            file_type: inode::types(tree.kind(child)).1,
        });
        let blocks = directory::blocks(inodes[node.0], parent, entries.collect())?;
        let mut body = self.bytes(blocks.as_flattened())?;
        if blocks.len() > 1 {
            body.flags |= inode::FLAG_INDEXED;
        }
        Ok(body)
    }

    fn bytes(&mut self, bytes: &[u8]) -> Result<InodeData, Error> {
        self.seen.update(bytes);
        let extents = self.allocate(std::iter::once(0..bytes.len().div_ceil(BLOCK_SIZE) as u32))?;
        for extent in &extents {
            let rest = &bytes[offset(extent.in_file) as usize..];
            let part = &rest[..rest.len().min(offset(extent.length) as usize)];
            self.disk.write_all_at(part, offset(extent.on_disk))?;
        }
        self.body(bytes.len() as u64, &extents)
    }

    fn allocate(&mut self, runs: impl Iterator<Item = Range<u32>>) -> Result<Vec<Extent>, Error> {
        let mut extents = Vec::new();
        for mut run in runs {
            while !run.is_empty() {
                let taken = self.layout.take(run.end - run.start)?;
                let length = taken.end - taken.start;
                extents.push(Extent { in_file: run.start, on_disk: taken.start, length });
                run.start += length;
            }
        }
        Ok(extents)
    }

    fn body(&mut self, size: u64, extents: &[Extent]) -> Result<InodeData, Error> {
        let mut blocks = extents.iter().map(|extent| u64::from(extent.length)).sum();
        let map = extents::tree(extents, |node| {
            blocks += 1;
            self.block(node)
        })?;
        Ok(InodeData { size, blocks, flags: inode::FLAG_EXTENTS, map })
    }

    fn block(&mut self, data: &[u8]) -> Result<u32, Error> {
        let block = self.layout.take_whole(1)?;
        self.disk.write_all_at(data, offset(block))?;
        Ok(block)
    }
}

/// That of an empty journal. Unlike all else in ext4, it is big-endian.
fn journal_header(blocks: u32, uuid: [u8; 16]) -> [u8; 1024] {
    let magic = 0xc03b_3998;
    let version_2 = 4;
    let first_block = 1;
    let first_sequence = 1;
    let users = 1_u32;
    let fields = [magic, version_2, 0, BLOCK_SIZE as u32, blocks, first_block, first_sequence];
    let mut header = [0; 1024];
    header.put(0, fields.map(u32::to_be_bytes).as_flattened());
    header.put(0x30, &uuid);
    header.put(0x40, &users.to_be_bytes());
    header
}
