//! Which blocks of an ext4 file system are in use, by its bitmaps, and whether those can be trusted.

use std::ops::Range;

use super::Disk;
use super::layout::{Descriptor, Ext4Error, Hazard, Layout};

pub(super) struct Usage {
    layout: Layout,
    /// A bit for each cluster: 128 MiB at the very most. Those after the last cluster are set.
    used: Vec<u8>,
    pub hazard: Option<Hazard>,
}

impl Usage {
    /// `None` if no ext4 file system starts where `volume` does.
    pub fn read(disk: &Disk, volume: &Range<u64>) -> Result<Option<Self>, Ext4Error> {
        let Some(layout) = Layout::read(disk, volume)? else { return Ok(None) };
        let clusters = layout.clusters(layout.first_block..layout.blocks).end;
        let mut used = vec![0; clusters.div_ceil(8) as usize];
        let bytes_of = |group: u64| {
            let bits = layout.clusters(layout.blocks_of(group));
            (bits.start / 8) as usize..bits.end.div_ceil(8) as usize
        };

        let mut bitmap = vec![0; (layout.group / layout.cluster / 8) as usize];
        let mut free_counts = Vec::new();
        let mut sums_match = true;
        for group in 0..layout.groups() {
            let descriptor = layout.descriptor(disk, group)?;
            sums_match &= layout.checksums.match_descriptor(group, &descriptor.bytes);
            if descriptor.has_bitmap {
                disk.read_bytes(layout.offset_of(descriptor.block_bitmap.start), &mut bitmap)?;
                sums_match &= layout.checksums.match_bitmap(&descriptor.bytes, &bitmap);
                used[bytes_of(group)]
                    .iter_mut()
                    .zip(&bitmap)
                    .for_each(|(used, bits)| *used |= bits);
            }
            // These may lie in another group, which may have no bitmap.
            let Descriptor { block_bitmap, inode_bitmap, inode_table, .. } = descriptor;
            let metadata = [layout.head(group), block_bitmap, inode_bitmap, inode_table];
            for cluster in metadata.into_iter().flat_map(|blocks| layout.clusters(blocks)) {
                used[(cluster / 8) as usize] |= 1 << (cluster % 8);
            }
            free_counts.push(descriptor.free_clusters);
        }

        if let (Some(last), spare @ 1..) = (used.last_mut(), clusters % 8) {
            *last |= u8::MAX << spare;
        }
        let counts_match = (0..).zip(free_counts).all(|(group, expected)| {
            let free = used[bytes_of(group)].iter().map(|bits| u64::from(bits.count_zeros()));
            free.sum::<u64>() == expected
        });
        let damage = match (sums_match, counts_match) {
            (false, _) => Some("a bitmap or a group's descriptor has a wrong checksum"),
            (_, false) => Some("a bitmap disagrees with its count of free blocks"),
            _ => None,
        };
        let hazard = layout.hazard.or(damage.map(Hazard::NotClean));
        Ok(Some(Self { layout, used, hazard }))
    }

    /// The offset on the disk after the file system's last byte.
    pub fn end(&self) -> u64 {
        self.layout.offset_of(self.layout.blocks)
    }

    /// The parts of the disk that are free, in order.
    pub fn free_bytes(&self) -> impl Iterator<Item = Range<u64>> {
        let Layout { first_block, blocks, cluster, .. } = self.layout;
        let offset = move |bit: u64| self.layout.offset_of(blocks.min(first_block + bit * cluster));
        let mut end = 0;
        std::iter::from_fn(move || {
            let start = self.next_cluster(end, false)?;
            end = self.next_cluster(start, true).unwrap_or(self.used.len() as u64 * 8);
            Some(offset(start)..offset(end))
        })
    }

    fn next_cluster(&self, from: u64, is_used: bool) -> Option<u64> {
        let mut mask = u8::MAX << (from % 8);
        (from / 8..).zip(self.used.get((from / 8) as usize..)?).find_map(|(index, &byte)| {
            let bits = std::mem::replace(&mut mask, u8::MAX) & if is_used { byte } else { !byte };
            (bits != 0).then(|| index * 8 + u64::from(bits.trailing_zeros()))
        })
    }
}
