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

pub fn is_overlay(path: &Path) -> bool {
    let mut head = [0; MAGIC.len()];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut head)).is_ok()
        && head == *MAGIC
}

/// `options.source` is the overlay. It is refused while a drive can write to it.
pub fn publish_overlay(
    options: &PublishOptions,
    key: &Signer,
    progress: impl FnMut(Progress),
) -> Result<PublishReport, Refusal> {
    let path = &options.source;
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
