//! Copies images from one repository to another, signatures and all, so it needs no key.
//!
//! It only adds and mends: it deletes nothing, and never moves a channel to a lower sequence number.
//! Every pack is checked against its name on the way. The target is a sound repository at every
//! step, so a mirror that is killed is finished by the next. What cannot be copied is reported, and
//! holds up only what depends on it.

use std::collections::{BTreeSet, HashSet};

use rekindle_format::{
    Channel, ChannelName, Digest, FormatError, ImageName, Manifest, Pack, Signed, layout,
};
use serde::Serialize;

use crate::error::{RepositoryError, Result};
use crate::{Activity, FetchError, ImageWriter, Repository};

/// After this many in a row, the fault is the server's and not a release's.
const MAX_OUTAGES: usize = 3;

#[derive(Clone, Copy, Debug, Default)]
pub struct MirrorOptions {
    /// Read all that the target has, and replace what is damaged.
    pub verify: bool,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct MirrorReport {
    /// As `NAME:VERSION`: those that were added, were mended, or gained a signature.
    pub releases: Vec<String>,
    /// As `NAME:CHANNEL`: those that were pointed, were mended, or gained a signature.
    pub channels: Vec<String>,
    /// As `NAME:VERSION`: those that were added.
    pub pins: Vec<String>,
    pub copied_bytes: u64,
    /// Of the target's packs.
    pub verified_bytes: u64,
    /// Lines for the user.
    pub warnings: Vec<String>,
    /// Unless this is empty, the target is not a whole copy.
    pub failures: Vec<MirrorFailure>,
}

#[derive(Clone, Debug, Serialize)]
pub struct MirrorFailure {
    /// `NAME`, `NAME:VERSION` or `NAME:CHANNEL`.
    pub what: String,
    pub why: String,
}

struct Mirror<'a, F> {
    from: &'a Repository,
    to: &'a Repository,
    options: MirrorOptions,
    progress: F,
    report: MirrorReport,
    /// The paths of the target's packs that this run has read or written.
    sound_packs: HashSet<String>,
    outages: usize,
}

type Release = (Signed<Manifest>, Manifest);

/// What the target has under a release's version.
enum Held {
    Nothing,
    Damaged,
    Same(Signed<Manifest>),
}

/// Copies the images `named`, or all, and the releases of others that they are built on. It fails
/// only if it cannot go on, so look at the report's `failures` too.
pub fn mirror(
    from: &Repository,
    to: &Repository,
    named: &[ImageName],
    options: MirrorOptions,
    progress: impl FnMut(Activity),
) -> Result<MirrorReport> {
    let report = MirrorReport::default();
    let sound_packs = HashSet::new();
    let mut mirror = Mirror { from, to, options, progress, report, sound_packs, outages: 0 };
    for name in from.images(named)? {
        mirror.attempt(name.to_string(), |mirror| mirror.image(&name))?;
    }
    Ok(mirror.report)
}

impl<F: FnMut(Activity)> Mirror<'_, F> {
    /// Notes a failure of `step`, and passes on only one that would meet every other step too.
    fn attempt<T>(
        &mut self,
        what: String,
        step: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        let error = match step(self) {
            Ok(done) => {
                self.outages = 0;
                return Ok(Some(done));
            }
            Err(error) => error,
        };
        match error {
            RepositoryError::Locked { .. } => return Err(error),
            RepositoryError::Remote { cause: FetchError::Unreachable { .. }, .. } => {
                self.outages += 1;
                if self.outages >= MAX_OUTAGES {
                    return Err(error);
                }
            }
            _ => {}
        }
        self.report.failures.push(MirrorFailure { what, why: error.to_string() });
        Ok(None)
    }

    fn image(&mut self, name: &ImageName) -> Result<()> {
        // Read before the releases are listed, so that a publish meanwhile does no harm.
        let mut channels = Vec::new();
        for channel in self.from.names::<ChannelName>(&layout::channels(name))? {
            let read = |mirror: &mut Self| mirror.from.channel(name, &channel);
            channels.extend(self.attempt(format!("{name}:{channel}"), read)?.flatten());
        }
        let pins = self.from.numbers(&layout::pins(name))?;
        let mut versions = BTreeSet::from_iter(self.from.versions(name)?);
        if self.options.verify {
            versions.extend(self.to.versions(name)?);
        }
        let mut whole = BTreeSet::new();
        for version in versions {
            let copy = |mirror: &mut Self| mirror.version(name, version);
            if self.attempt(format!("{name}:{version}"), copy)? == Some(true) {
                whole.insert(version);
            }
        }

        let writer = self.lock(name)?;
        if let Some(tombstone) = self.from.tombstone(name)? {
            writer.add_to_tombstone(tombstone)?;
        }
        for channel in &channels {
            let point = |mirror: &mut Self| mirror.channel(&writer, channel, &whole);
            self.attempt(format!("{name}:{}", channel.1.channel), point)?;
        }
        for version in whole {
            if pins.contains(&version) && writer.set_pinned(version, true)? {
                self.report.pins.push(format!("{name}:{version}"));
            }
            if let Some(time) = self.from.retired(name, version)?
                && self.to.retired(name, version)? < Some(time)
            {
                writer.retire(version, time)?;
            }
        }
        Ok(())
    }

    /// False if it has been pruned meanwhile.
    fn version(&mut self, name: &ImageName, version: u64) -> Result<bool> {
        let release = match self.from.release(name, version)? {
            None if self.options.verify => self.to.release(name, version)?,
            found => found,
        };
        let Some(release) = release else { return Ok(false) };
        // A base is named by its digest, so the chain ends.
        let mut chain = vec![release];
        while let Some(base) = chain.last().and_then(|(_, manifest)| manifest.base.clone()) {
            let held = match self.held(&base.name, base.version, base.release)? {
                Held::Same(_) if !self.options.verify => break,
                Held::Same(_) => self.to.release(&base.name, base.version)?,
                Held::Nothing | Held::Damaged => None,
            };
            let found = self.from.release(&base.name, base.version)?;
            let found = found.filter(|(signed, _)| signed.id() == base.release).or(held);
            chain.push(found.ok_or_else(|| self.from.missing(format!("{base}, which is a base")))?);
        }
        chain.iter().rev().try_for_each(|release| self.release(release)).map(|()| true)
    }

    fn release(&mut self, (signed, manifest): &Release) -> Result<()> {
        let Manifest { name, version, .. } = manifest;
        let is_current =
            |held| matches!(held, Held::Same(old) if old.with_signatures_of(signed).is_none());
        let held = self.held(name, *version, signed.id())?;
        let damaged = self.damaged_packs(manifest)?;
        if is_current(held) && damaged.is_empty() && self.lacking_packs(manifest)?.is_empty() {
            return Ok(());
        }
        let writer = self.lock(name)?;
        let held = self.held(name, *version, signed.id())?;
        let wanted = [self.lacking_packs(manifest)?, damaged.clone()].concat();
        let mut done = 0;
        let total = wanted.iter().map(|pack| pack.size).sum();
        for pack in wanted {
            let path = self.to.pack_path(name, &pack);
            let copy = writer.copy_pack(self.from, name, &pack, |copied| {
                let done = done + copied;
                (self.progress)(Activity::Copying { name, version: *version, done, total });
            })?;
            self.to.store.replace_pack(&path, copy)?;
            if damaged.contains(&pack) && !self.to.matches_name(name, &pack, |_| ())? {
                let why = "the server keeps its damaged copy, which must be deleted there";
                return Err(self.to.damaged(&path, FormatError::malformed("pack", why)));
            }
            self.sound_packs.insert(path);
            self.report.copied_bytes += pack.size;
            done += pack.size;
        }
        match held {
            Held::Nothing => writer.add_release((signed, manifest))?,
            Held::Damaged => {
                let path = layout::release(name, *version);
                writer.mend(&path, signed.as_bytes(), &manifest.packs.0)?;
            }
            Held::Same(old) => {
                if let Some(new) = old.with_signatures_of(signed) {
                    writer.set_signatures(&old, (&new, manifest))?;
                }
            }
        }
        self.report.releases.push(format!("{name}:{version}"));
        Ok(())
    }

    /// Those that the target does not have at their full size.
    fn lacking_packs(&self, manifest: &Manifest) -> Result<Vec<Pack>> {
        let mut lacking = Vec::new();
        for pack in &manifest.packs.0 {
            lacking.extend((!self.to.has_pack(&manifest.name, pack)?).then(|| pack.clone()));
        }
        Ok(lacking)
    }

    /// Those that the target has at their full size, with other bytes. None, unless it is verified.
    fn damaged_packs(&mut self, manifest: &Manifest) -> Result<Vec<Pack>> {
        let mut damaged = Vec::new();
        if !self.options.verify {
            return Ok(damaged);
        }
        let Manifest { name, version, packs, .. } = manifest;
        let lacking = self.lacking_packs(manifest)?;
        let total = packs.total_size();
        let mut done = 0;
        for pack in packs.0.iter().filter(|pack| !lacking.contains(pack)) {
            let path = self.to.pack_path(name, pack);
            let count = |bytes| {
                done += bytes;
                (self.progress)(Activity::Verifying { name, version: *version, done, total });
            };
            if self.sound_packs.contains(&path) || self.to.matches_name(name, pack, count)? {
                self.sound_packs.insert(path);
            } else {
                damaged.push(pack.clone());
            }
        }
        self.report.verified_bytes += done;
        Ok(damaged)
    }

    /// `whole` are the versions of which the target has everything.
    fn channel(
        &mut self,
        writer: &ImageWriter,
        (signed, new): &(Signed<Channel>, Channel),
        whole: &BTreeSet<u64>,
    ) -> Result<()> {
        let Channel { name, channel, version, .. } = new;
        let old = self.unless_mendable(writer.channel(channel))?;
        match &old {
            Some(old @ Some((held, same))) if same == new => {
                let Some(cosigned) = held.with_signatures_of(signed) else { return Ok(()) };
                writer.set_channel(old.as_ref(), (&cosigned, new))?;
            }
            Some(Some((_, old))) if old.sequence >= new.sequence => {
                self.report.warnings.push(format!(
                    "{name}:{channel} stays at version {}: the target's channel is no older",
                    old.version
                ));
                return Ok(());
            }
            _ if !whole.contains(version)
                || !matches!(self.held(name, *version, new.release)?, Held::Same(_)) =>
            {
                let what = format!("sound {name}:{version}, to which {channel} points");
                return Err(self.from.missing(what));
            }
            Some(old) => writer.set_channel(old.as_ref(), (signed, new))?,
            None => writer.mend(&layout::channel(name, channel), signed.as_bytes(), &[])?,
        }
        self.report.channels.push(format!("{name}:{channel}"));
        Ok(())
    }

    /// Fails if the target has another release under the same version.
    fn held(&self, name: &ImageName, version: u64, id: Digest) -> Result<Held> {
        match self.unless_mendable(self.to.release(name, version))? {
            None => Ok(Held::Damaged),
            Some(None) => Ok(Held::Nothing),
            Some(Some((signed, _))) if signed.id() == id => Ok(Held::Same(signed)),
            Some(Some(_)) => Err(RepositoryError::VersionTaken { name: name.clone(), version }),
        }
    }

    /// `None` for a damaged file of the target that may be replaced. One of a newer format may not.
    fn unless_mendable<T>(&self, read: Result<T>) -> Result<Option<T>> {
        match read {
            Err(RepositoryError::Damaged { cause, .. })
                if self.options.verify && !matches!(cause, FormatError::Unsupported { .. }) =>
            {
                Ok(None)
            }
            read => read.map(Some),
        }
    }

    fn lock(&mut self, name: &ImageName) -> Result<ImageWriter> {
        self.to.lock(name, || (self.progress)(Activity::Waiting(name)))
    }
}
