//! The record of kept overlays. An overlay is of no use without its release, so the host retains
//! that for as long as the overlay's file exists. In doubt, it does.

mod location;
mod sweeper;

use std::collections::BTreeSet;
use std::io;

use rekindle_format::{Digest, ImageName};
use serde::{Deserialize, Serialize};

pub(crate) use self::location::Location;
pub(crate) use self::sweeper::Sweeper;
use crate::state::{DomainState, StatePath};

/// For one content: of all the daemon's own clients, and of one granted socket.
const MAX_RECORDS: usize = 65_536;
const MAX_GRANTED_RECORDS: usize = 1024;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct KeptOverlay {
    pub(crate) place: Location,
    pub(crate) root_hash: Digest,
    pub(crate) name: ImageName,
    pub(crate) version: u64,
    /// Those that its drive named, without credentials.
    pub(crate) origins: Vec<String>,
}

pub(crate) fn record(
    domain: &DomainState,
    content: Digest,
    overlay: &KeptOverlay,
) -> io::Result<()> {
    let folder = domain.overlays().join(content.to_string());
    let socket = overlay.place.socket.as_ref();
    let client = format!("{:.8}", Digest::of(format!("{socket:?}").as_bytes()));
    let file = folder.join(format!("{client}{:.24}", Digest::of(overlay.place.key().as_bytes())));
    let most = if socket.is_some() { MAX_GRANTED_RECORDS } else { MAX_RECORDS };
    let count = || folder.children_where(|name| name.starts_with(&client)).len();
    if !file.path.exists() && count() >= most {
        return Err(io::Error::other(format!("its release has {most} others")));
    }
    write(&file, overlay)
}

/// The overlays on `content`, as of the last [sweep](Sweeper::sweep).
pub(crate) fn on(domain: &DomainState, content: Digest) -> impl Iterator<Item = KeptOverlay> {
    let records = domain.overlays().join(content.to_string()).children().into_iter();
    records.filter_map(|record| record.read_json())
}

/// The contents that have had an overlay.
pub(crate) fn contents(domain: &DomainState) -> BTreeSet<Digest> {
    domain.overlays().parse_children()
}

pub(crate) fn forget(domain: &DomainState, content: Digest, name: &ImageName, version: u64) {
    for record in domain.overlays().join(content.to_string()).children() {
        let overlay = record.read_json::<KeptOverlay>();
        if overlay.is_some_and(|overlay| (&overlay.name, overlay.version) == (name, version)) {
            record.remove();
        }
    }
}

fn write(record: &StatePath, overlay: &KeptOverlay) -> io::Result<()> {
    let bytes = serde_json::to_vec(overlay)?;
    // A sweep may take its folder away, while that is empty.
    record.replace(&bytes).or_else(|_| record.replace(&bytes))
}
