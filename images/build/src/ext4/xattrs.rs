//! Extended attributes, in the form that ext4 stores. Those of one file fit in one block.

use std::collections::BTreeMap;

use super::{BLOCK_SIZE, Error, PutLe};

const MAGIC: u32 = 0xea02_0000;
const BLOCK_HEADER: usize = 32;
const ENTRY_HEADER: usize = 16;
/// Four zero bytes end the entries.
const END: usize = 4;
/// ext4 stores a number in place of each. Linux has no use for an attribute with any other.
const PREFIXES: [(u8, &[u8]); 3] = [(1, b"user."), (4, b"trusted."), (6, b"security.")];
const ACLS: [(u8, &[u8]); 2] = [(2, b"system.posix_acl_access"), (3, b"system.posix_acl_default")];

/// By prefix, length of name and name, which is the order that the kernel searches a block in.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Xattrs(BTreeMap<(u8, u8, Vec<u8>), Vec<u8>>);

impl Xattrs {
    /// Takes a name and a value as `setxattr` does. Drops the attributes of other systems.
    pub fn set(&mut self, name: &[u8], value: &[u8]) -> Result<(), Error> {
        if name.len() > 255 || name.contains(&0) {
            return Err(Error::Unfit("an extended attribute's name is too long or holds a NUL"));
        }
        let split = |&(index, prefix): &(u8, &[u8])| Some((index, name.strip_prefix(prefix)?));
        if let Some(&(index, _)) = ACLS.iter().find(|(_, acl)| *acl == name) {
            let acl = stored_acl(value).ok_or(Error::Unfit("its ACL is malformed"))?;
            self.0.insert((index, 0, Vec::new()), acl);
        } else if let Some((index, rest @ [_, ..])) = PREFIXES.iter().find_map(split) {
            self.0.insert((index, rest.len() as u8, rest.to_vec()), value.to_vec());
        }
        if BLOCK_HEADER + self.stored_size() > BLOCK_SIZE {
            return Err(Error::Unfit("its extended attributes take more than 4 KiB"));
        }
        Ok(())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Roughly; a map's smallest node is large.
    pub(super) fn memory(&self) -> usize {
        if self.is_empty() { 0 } else { 640 + 128 * self.0.len() + self.stored_size() }
    }

    /// Returns false if they do not fit in the end of an inode.
    pub(super) fn put_in_inode(&self, space: &mut [u8]) -> bool {
        let (magic, rest) = space.split_at_mut(4);
        let fits = self.stored_size() <= rest.len();
        if fits && !self.is_empty() {
            magic.put32(0, MAGIC);
            self.put(rest, 0);
        }
        fits
    }

    pub(super) fn block(&self) -> [u8; BLOCK_SIZE] {
        let mut block = [0; BLOCK_SIZE];
        let hash = self.put(&mut block, BLOCK_HEADER);
        let references = 1;
        let blocks = 1;
        for (index, field) in [MAGIC, references, blocks, hash].into_iter().enumerate() {
            block.put32(4 * index, field);
        }
        block
    }

    fn stored_size(&self) -> usize {
        let sizes = self.0.iter().map(|((.., name), value)| padded(name) + padded(value));
        sizes.sum::<usize>() + ENTRY_HEADER * self.0.len() + END
    }

    /// Entries grow up from `at`, and values down from the end. Returns the hash of all.
    fn put(&self, space: &mut [u8], mut at: usize) -> u32 {
        let mut value_at = space.len();
        let mut all = 0_u32;
        for ((index, length, name), value) in &self.0 {
            value_at -= padded(value);
            space.put(value_at, value);
            let hash = name.iter().fold(0_u32, |hash, &byte| hash.rotate_left(5) ^ u32::from(byte));
            let words = space[value_at..][..padded(value)].as_chunks().0.iter();
            let hash =
                words.fold(hash, |hash, word| hash.rotate_left(16) ^ u32::from_le_bytes(*word));
            all = all.rotate_left(16) ^ hash;

            space.put(at, &[*length, *index]);
            space.put16(at + 2, if value.is_empty() { 0 } else { value_at as u16 });
            space.put32(at + 8, value.len() as u32);
            space.put32(at + 12, hash);
            space.put(at + ENTRY_HEADER, name);
            at += ENTRY_HEADER + padded(name);
        }
        all
    }
}

fn padded(bytes: &[u8]) -> usize {
    bytes.len().next_multiple_of(4)
}

/// System calls use version 2. ext4 stores version 1, which has an id only where it means one.
fn stored_acl(acl: &[u8]) -> Option<Vec<u8>> {
    let (entries, []) = acl.strip_prefix(&2_u32.to_le_bytes())?.as_chunks::<8>() else {
        return None;
    };
    let mut stored = 1_u32.to_le_bytes().to_vec();
    for entry in entries {
        match u16::from_le_bytes([entry[0], entry[1]]) {
            // A named user or group.
            0x02 | 0x08 => stored.extend(entry),
            // The owner, the owning group, the mask, and others.
            0x01 | 0x04 | 0x10 | 0x20 => stored.extend(&entry[..4]),
            _ => return None,
        }
    }
    Some(stored)
}
