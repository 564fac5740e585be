//! Removes the releases that nothing needs, and the packs that no remaining release names, be it
//! of this image or of one that shares them.
//!
//! It holds the image's lock from its first look to its last deletion, so a pack that it finds
//! unnamed belongs to no publish of that image under way; a publisher of another takes the same
//! lock, and checks the packs that it shares, before it adds its release. It deletes nothing unless it has read everything. It
//! deletes a release before its base and before its packs, so it can be killed at any point.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rekindle_format::{Digest, ImageName, layout};
use serde::Serialize;

use crate::error::Result;
use crate::{Activity, ImageWriter, Inventory, ListedRelease, Repository};

#[derive(Clone, Copy, Debug)]
pub struct PruneOptions {
    /// How long a release stays after the last channel or pin let go of it.
    pub keep_retired: Duration,
    pub dry_run: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct PruneReport {
    pub name: ImageName,
    pub kept: Vec<KeptRelease>,
    /// Versions.
    pub removed: Vec<u64>,
    pub removed_packs: u64,
    pub freed_bytes: u64,
    /// The packs stay until the registry collects its garbage.
    pub awaits_collection: bool,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct KeptRelease {
    pub version: u64,
    pub why: KeepReason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum KeepReason {
    Channel,
    Pin,
    /// The next version and its `min_version` follow from it.
    Newest,
    /// A release that stays is built on it.
    Base,
    RecentlyRetired,
}

/// Prunes the images `named`, or all.
pub fn prune(
    repository: &Repository,
    named: &[ImageName],
    options: PruneOptions,
    mut progress: impl FnMut(Activity),
) -> Result<Vec<PruneReport>> {
    let mut reports = Vec::new();
    for name in dependents_first(repository, repository.begun_images(named)?)? {
        let lock = || repository.lock(&name, || progress(Activity::Waiting(&name)));
        let writer = (!options.dry_run).then(lock).transpose()?;
        let inventory = repository.inventory(&name)?;
        // What a dry run would have removed is still there.
        let pretended = if options.dry_run { &reports[..] } else { &[] };
        let needs = needs_of_others(repository, &name, pretended)?;
        let (kept, removed) =
            select_releases(&inventory, needs.bases, options.keep_retired, crate::os::now());
        let packs = unnamed_packs(repository, &inventory, &removed, &needs.packs)?;
        if let Some(writer) = writer {
            carry_out(repository, &writer, &inventory, &removed, &packs)?;
            for other in &needs.former_dependents {
                writer.delete(&layout::dependent(&name, other))?;
            }
            if inventory.releases.is_empty() && needs.packs.is_empty() {
                writer.remove_lock();
            }
        }
        reports.push(PruneReport {
            name,
            kept,
            removed,
            removed_packs: packs.len() as u64,
            freed_bytes: packs.values().fold(0, |sum, size| sum.saturating_add(*size)),
            awaits_collection: repository.store.collects_packs() && !packs.is_empty(),
        });
    }
    reports.sort_by(|left, right| left.name.cmp(&right.name));
    Ok(reports)
}

/// So that one run frees a base along with the last release that was built on it.
fn dependents_first(repository: &Repository, images: Vec<ImageName>) -> Result<Vec<ImageName>> {
    let mut left = BTreeMap::new();
    for name in images {
        let dependents: Vec<ImageName> = repository.names(&layout::dependents(&name))?;
        left.insert(name, dependents);
    }
    let mut order = Vec::new();
    loop {
        let free = left.iter().find(|(_, others)| !others.iter().any(|it| left.contains_key(it)));
        // In a circle any order is safe, and only frees less.
        let Some((name, _)) = free.or(left.first_key_value()) else { return Ok(order) };
        let name = name.clone();
        left.remove(&name);
        order.push(name);
    }
}

/// What the releases of other images need of one image.
#[derive(Default)]
struct Needs {
    /// The versions that they are built on.
    bases: BTreeSet<u64>,
    packs: BTreeSet<Digest>,
    /// Those that are on record as needing something, and no longer do.
    former_dependents: Vec<ImageName>,
}

fn needs_of_others(
    repository: &Repository,
    name: &ImageName,
    pretended: &[PruneReport],
) -> Result<Needs> {
    let mut needs = Needs::default();
    for other in repository.names(&layout::dependents(name))? {
        let removed = pretended.iter().find(|it| it.name == other).map(|it| &it.removed);
        let versions = repository.versions(&other)?;
        // Without either, its releases may only be missing for now.
        let mut is_former = !versions.is_empty() || repository.tombstone(&other)?.is_some();
        for version in versions.iter().filter(|it| removed.is_none_or(|gone| !gone.contains(it))) {
            let Some((_, manifest)) = repository.release(&other, *version)? else { continue };
            let base = manifest.base.filter(|base| base.name == *name);
            let packs = manifest.packs.0.iter().filter(|it| repository.holder(&other, it) == name);
            let packs = Vec::from_iter(packs.map(|pack| pack.sha256));
            is_former &= base.is_none() && packs.is_empty();
            needs.bases.extend(base.map(|base| base.version));
            needs.packs.extend(packs);
        }
        needs.former_dependents.extend(is_former.then_some(other));
    }
    Ok(needs)
}

/// What stays and what goes, each oldest first.
fn select_releases(
    inventory: &Inventory,
    mut bases: BTreeSet<u64>,
    keep_retired: Duration,
    now: u64,
) -> (Vec<KeptRelease>, Vec<u64>) {
    let mut kept = Vec::new();
    let mut removed = Vec::new();
    // Within an image, a base is older than what is built on it.
    for (newer, release) in inventory.releases.iter().rev().enumerate() {
        let ListedRelease { version, retired, .. } = *release;
        let idle = Duration::from_secs(now.saturating_sub(retired.unwrap_or(now)));
        let reasons = [
            (!release.channels.is_empty(), KeepReason::Channel),
            (release.pinned, KeepReason::Pin),
            (newer == 0, KeepReason::Newest),
            (bases.contains(&version), KeepReason::Base),
            (idle < keep_retired, KeepReason::RecentlyRetired),
        ];
        let Some((_, why)) = reasons.into_iter().find(|(holds, _)| *holds) else {
            removed.push(version);
            continue;
        };
        kept.push(KeptRelease { version, why });
        let base = release.base.as_ref().filter(|base| base.name == inventory.name);
        bases.extend(base.map(|base| base.version));
    }
    kept.reverse();
    removed.reverse();
    (kept, removed)
}

/// With their sizes. Some may be left from a publish or a prune that was killed.
fn unnamed_packs(
    repository: &Repository,
    Inventory { name, releases, .. }: &Inventory,
    removed: &[u64],
    lent: &BTreeSet<Digest>,
) -> Result<BTreeMap<Digest, u64>> {
    let packs_of = |is_removed: bool| {
        let releases =
            releases.iter().filter(move |it| removed.contains(&it.version) == is_removed);
        let packs = releases.flat_map(|release| &release.packs.0);
        packs.filter(|pack| repository.holder(name, pack) == name).map(|pack| pack.sha256)
    };
    let needed: BTreeSet<_> = packs_of(false).chain(lent.iter().copied()).collect();
    let all: BTreeSet<_> = packs_of(true).chain(repository.names(&layout::packs(name))?).collect();
    let mut packs = BTreeMap::new();
    for pack in all.difference(&needed) {
        packs.extend(repository.store.size(&layout::pack(name, pack))?.map(|size| (*pack, size)));
    }
    Ok(packs)
}

fn carry_out(
    repository: &Repository,
    writer: &ImageWriter,
    Inventory { name, releases, .. }: &Inventory,
    removed: &[u64],
    packs: &BTreeMap<Digest, u64>,
) -> Result<()> {
    let mut staying = BTreeSet::new();
    for release in releases.iter().rev() {
        if removed.contains(&release.version) {
            writer.delete(&layout::release(name, release.version))?;
            continue;
        }
        staying.insert(release.version);
        // Nothing says when it was last in use, so its time starts now.
        if release.channels.is_empty() && !release.pinned && release.retired.is_none() {
            writer.retire(release.version, crate::os::now())?;
        }
    }
    for version in repository.numbers(&layout::retirements(name))? {
        if !staying.contains(&version) {
            writer.delete(&layout::retirement(name, version))?;
        }
    }
    if !repository.store.collects_packs() {
        packs.keys().try_for_each(|pack| writer.delete(&layout::pack(name, pack)))?;
    }
    Ok(())
}
