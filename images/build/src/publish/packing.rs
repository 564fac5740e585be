//! Packs a release's streams, and lists its packs: first those that it shares, then its own.

use rekindle_crypto::FrameSealer;
use rekindle_format::Manifest;
use rekindle_repo::{ImageWriter, Repository};

use super::base::BaseRelease;
use super::contents::Contents;
use super::profile::Profiles;
use crate::pack::{PackSink, Packed, Plan, pack};
use crate::signing::KeyFinder;
use crate::{BuildError, Progress};

pub(super) struct Packing<'a> {
    pub repository: &'a Repository,
    pub writer: &'a ImageWriter,
    pub base: Option<&'a BaseRelease>,
    pub profiles: &'a Profiles,
    pub finder: &'a KeyFinder,
}

impl Packing<'_> {
    /// Puts `contents` into `manifest`. They are encrypted if that has secrets.
    pub fn fill(
        &self,
        manifest: &mut Manifest,
        contents: Contents,
        warnings: &mut Vec<String>,
        progress: &mut impl FnMut(Progress),
    ) -> Result<Packed, BuildError> {
        let Contents { streams, base, process, boot, .. } = contents;
        (manifest.base, manifest.process, manifest.boot) = (base, process, boot);
        let data_bytes = streams.iter().map(|(_, disk)| disk.data_bytes()).sum();
        progress(Progress::Packing { done: 0, total: streams[0].1.data_bytes() });
        let names = streams.iter().map(|(name, _)| name);
        let parents =
            self.base.map(|base| base.parents(self.repository, names, data_bytes, warnings));
        let mut parents = parents.transpose()?.unwrap_or_default();
        let plans = streams.iter().map(|(name, disk)| Plan::new(disk, parents.remove(name)));
        let plans = plans.collect::<Result<Vec<_>, _>>()?;
        let base = self.base.filter(|_| plans.iter().any(|plan| plan.parent.is_some()));

        let sealer = manifest.secrets.as_ref().map(|_| FrameSealer::new());
        let sealer = sealer.transpose().map_err(BuildError::Pack)?;
        let key = sealer.as_ref().map(FrameSealer::key);
        let inherited = base.map(|base| base.manifest.packs.clone()).unwrap_or_default();
        let mut sink = PackSink::new(self.writer, data_bytes, inherited, sealer);
        for ((name, disk), plan) in streams.iter().zip(plans) {
            let stream =
                pack(disk, &plan, self.profiles.of(name), self.finder, &mut sink, progress)?;
            manifest.streams.insert(name.clone(), stream);
        }
        let packed = sink.finish()?;

        base.iter().for_each(|base| base.hand_down(&packed, manifest));
        for (staged, address) in &packed.staged {
            manifest.packs.push(staged.pack(), *address);
            if let Some((secrets, key)) = manifest.secrets.as_mut().zip(key) {
                secrets.keys.insert(staged.pack().sha256, key);
            }
        }
        Ok(packed)
    }
}
