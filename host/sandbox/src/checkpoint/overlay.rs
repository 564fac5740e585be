//! Gives the publisher an overlay's blocks, each checked as it is read.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::{Arc, Mutex};

use rekindle_build::{Changes, Progress, PublishOptions, PublishReport, Signer};
use rekindle_disk::drive::Layer;
use rekindle_disk::lock;
use rekindle_disk::overlay::Overlay;
use rekindle_disk::protocol::Refusal;
use rekindle_format::BLOCK_BYTES;
use rekindle_format::overlay::MAGIC;

use super::request::refusal_of;

/// Also true if a few bytes of the magic are damaged. Such a file must not pass for a raw disk,
/// which is published in plaintext without being asked.
pub fn is_overlay(path: &Path) -> bool {
    wrong_magic_bytes(path).is_some_and(|wrong| wrong <= 4)
}

fn wrong_magic_bytes(path: &Path) -> Option<usize> {
    if !path.is_file() {
        return None;
    }
    let mut head = [0; MAGIC.len()];
    File::open(path).and_then(|mut file| file.read_exact(&mut head)).ok()?;
    Some(head.iter().zip(MAGIC).filter(|(found, right)| found != right).count())
}

/// `options.source` is the overlay. It is refused while a drive can write to it.
pub fn publish_overlay(
    options: &PublishOptions,
    key: &Signer,
    progress: impl FnMut(Progress),
) -> Result<PublishReport, Refusal> {
    let path = &options.source;
    if wrong_magic_bytes(path).is_some_and(|wrong| wrong > 0) {
        let why = format!("cannot use the overlay {path:?}: its header is damaged");
        return Err(Refusal::failed(why));
    }
    let overlay = Layer::open(path)?.into_overlay();
    let binding = overlay.binding().clone();
    let changes = changes(overlay)
        .map_err(|why| Refusal::failed(format!("cannot use the overlay {path:?}: {why}")))?;
    rekindle_build::publish_overlay(options, key, &binding, changes, progress).map_err(refusal_of)
}

pub(super) fn changes(mut overlay: Overlay) -> io::Result<Changes> {
    let size = overlay.size();
    let blocks = overlay.blocks()?;
    let data = overlay.data_blocks()?;
    let overlay = Mutex::new(overlay);
    Ok(Changes {
        size,
        blocks,
        data,
        read: Arc::new(move |first, to| {
            lock(&overlay).read(to.as_flattened_mut(), first * BLOCK_BYTES)
        }),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_overlay_with_a_flipped_bit_is_not_taken_for_a_raw_disk() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for bit in 0..MAGIC.len() * 8 {
            let mut head = *MAGIC;
            head[bit / 8] ^= 1 << (bit % 8);
            std::fs::write(file.path(), head).unwrap();
            assert!(is_overlay(file.path()), "bit {bit}");
        }
        for other in [&[0; 16], b"rekindle-patch\x01\0"] {
            std::fs::write(file.path(), other).unwrap();
            assert!(!is_overlay(file.path()));
        }
    }
}
