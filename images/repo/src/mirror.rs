//! Copies images from one repository to another, signatures and all, so it needs no key.
//!
//! It only adds: it deletes nothing, and never moves a channel to a lower sequence number. Every
//! pack is checked against its name on the way. The target is a sound repository at every step, so
//! a mirror that is killed is finished by the next.

use rekindle_format::{Channel, Digest, FormatError, ImageName, Manifest, Pack, Signed, layout};
use serde::Serialize;

use crate::error::{RepositoryError, Result};
use crate::{Activity, ImageWriter, Repository};

const PIECE: u64 = 8 << 20;

#[derive(Clone, Debug, Default, Serialize)]
pub struct MirrorReport {
    /// As `NAME:VERSION`: those that were added, had packs restored, or gained a signature.
    pub releases: Vec<String>,
    /// As `NAME:CHANNEL`: those that were pointed, or gained a signature.
    pub channels: Vec<String>,
    /// As `NAME:VERSION`: those that were added.
    pub pins: Vec<String>,
    pub copied_bytes: u64,
    /// Lines for the user.
    pub warnings: Vec<String>,
}

struct Mirror<'a, F> {
    from: &'a Repository,
    to: &'a Repository,
    progress: F,
    report: MirrorReport,
}

type Release = (Signed<Manifest>, Manifest);

/// Copies the images `named`, or all, and the releases of others that they are built on.
pub fn mirror(
    from: &Repository,
    to: &Repository,
    named: &[ImageName],
    progress: impl FnMut(Activity),
) -> Result<MirrorReport> {
    let mut mirror = Mirror { from, to, progress, report: MirrorReport::default() };
    from.images(named)?.iter().try_for_each(|name| mirror.image(name))?;
    Ok(mirror.report)
}

impl<F: FnMut(Activity)> Mirror<'_, F> {
    fn image(&mut self, name: &ImageName) -> Result<()> {
        // Read before the releases are listed, so that a publish meanwhile does no harm.
        let channels = self.from.channels(name)?;
        let pins = self.from.numbers(&layout::pins(name))?;
        let versions = self.from.versions(name)?;
        for version in &versions {
            let Some(release) = self.from.release(name, *version)? else { continue };
            self.with_bases(release)?;
        }

        let writer = self.lock(name)?;
        for channel in &channels {
            self.channel(&writer, channel)?;
        }
        for version in versions {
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

    fn with_bases(&mut self, release: Release) -> Result<()> {
        // A base is named by its digest, so the chain ends.
        let mut chain = vec![release];
        while let Some(base) = chain.last().and_then(|(_, manifest)| manifest.base.clone())
            && !holds(self.to, &base.name, base.version, base.release)?
        {
            let found = self.from.release(&base.name, base.version)?;
            let found = found.filter(|(signed, _)| signed.id() == base.release);
            chain.push(found.ok_or_else(|| self.from.missing(format!("{base}, which is a base")))?);
        }
        chain.iter().rev().try_for_each(|release| self.release(release))
    }

    fn release(&mut self, (signed, manifest): &Release) -> Result<()> {
        let name = &manifest.name;
        let version = manifest.version;
        let packs = &manifest.packs;
        let to = self.to;
        let lacking = || -> Result<(bool, Vec<Pack>)> {
            let mut lacking = Vec::new();
            for pack in &packs.0 {
                let size = to.store.size(&layout::pack(name, &pack.sha256))?;
                lacking.extend((size != Some(pack.size)).then_some(pack));
            }
            Ok((!holds(to, name, version, signed.id())?, lacking))
        };
        let cosigned = || -> Result<_> {
            let held = to.release(name, version)?;
            Ok(held.and_then(|(old, _)| Some((old.with_signatures_of(signed)?, old))))
        };
        if lacking()? == (false, Vec::new()) && cosigned()?.is_none() {
            return Ok(());
        }
        let writer = self.lock(name)?;
        let (is_new, lacking) = lacking()?;
        let mut done = 0;
        let total = lacking.iter().map(|pack| pack.size).sum();
        for pack in lacking {
            let path = layout::pack(name, &pack.sha256);
            let mut copy = writer.start_pack()?;
            while copy.size() < pack.size {
                (self.progress)(Activity::Copying {
                    name,
                    version,
                    done: done + copy.size(),
                    total,
                });
                let range = copy.size()..pack.size.min(copy.size() + PIECE);
                match self.from.store.read_range(&path, range)? {
                    piece if piece.is_empty() => break,
                    piece => copy.append(&piece)?,
                }
            }
            let copy = copy.finish()?;
            if copy.pack() != pack {
                let cause = FormatError::malformed("pack", "it does not match its name");
                return Err(self.from.damaged(&path, cause));
            }
            writer.add_pack(copy)?;
            done += pack.size;
        }
        if is_new {
            writer.add_release((signed, manifest))?;
        } else if let Some((new, old)) = cosigned()? {
            writer.set_signatures(&old, (&new, manifest))?;
        }
        self.report.copied_bytes += total;
        self.report.releases.push(format!("{name}:{version}"));
        Ok(())
    }

    fn channel(
        &mut self,
        writer: &ImageWriter,
        (signed, new): &(Signed<Channel>, Channel),
    ) -> Result<()> {
        let Channel { name, channel, .. } = new;
        let old = writer.channel(channel)?;
        match &old {
            Some((held, same)) if same == new => {
                if let Some(cosigned) = held.with_signatures_of(signed) {
                    writer.set_channel(old.as_ref(), (&cosigned, new))?;
                    self.report.channels.push(format!("{name}:{channel}"));
                }
            }
            Some((_, old)) if old.sequence >= new.sequence => self.report.warnings.push(format!(
                "{name}:{channel} stays at version {}: the target's channel is no older",
                old.version
            )),
            _ if !holds(self.to, name, new.version, new.release)? => {
                let what = format!("{name}:{}, to which {channel} points", new.version);
                return Err(self.from.missing(what));
            }
            _ => {
                writer.set_channel(old.as_ref(), (signed, new))?;
                self.report.channels.push(format!("{name}:{channel}"));
            }
        }
        Ok(())
    }

    fn lock(&mut self, name: &ImageName) -> Result<ImageWriter> {
        self.to.lock(name, || (self.progress)(Activity::Waiting(name)))
    }
}

/// Whether `repository` has this release. Fails if it has another under the same version.
fn holds(repository: &Repository, name: &ImageName, version: u64, id: Digest) -> Result<bool> {
    match repository.release(name, version)? {
        Some((signed, _)) if signed.id() != id => {
            Err(RepositoryError::VersionTaken { name: name.clone(), version })
        }
        found => Ok(found.is_some()),
    }
}
