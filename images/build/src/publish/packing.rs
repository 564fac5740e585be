//! Packs a release's streams, and lists its packs: first those that it shares, then its own.

use rekindle_crypto::FrameSealer;
use rekindle_format::{Manifest, SharedBlocks};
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
        let Contents { streams, parent_names, profiles, shares_dictionary, .. } = contents;
        manifest.base = contents.base;
        manifest.process = contents.process;
        manifest.boot = contents.boot;
        manifest.ancestors = contents.ancestors;
        let data_bytes = streams.iter().map(|(_, disk)| disk.data_bytes()).sum();
        progress(Progress::Packing { done: 0, total: streams[0].1.data_bytes() });
        let parent_name = |name| parent_names.get(name).unwrap_or(name);
        let names = streams.iter().map(|(name, _)| parent_name(name));
        let parents =
            self.base.map(|base| base.parents(self.repository, names, data_bytes, warnings));
        let mut parents = parents.transpose()?.unwrap_or_default();
        let mut plans = Vec::new();
        for (name, disk) in &streams {
            let parent = parents.remove(parent_name(name));
            plans.push(match &plans[..] {
                [first] if shares_dictionary => Plan::like(first, disk, parent)?,
                _ => Plan::new(disk, parent)?,
            });
        }
        let mut siblings = match &plans[..] {
            [first, second, ..]
                if shares_dictionary && first.dictionary() == second.dictionary() =>
            {
                Some(SharedBlocks::from_iter(second.parent.iter().flat_map(|it| it.blocks())))
            }
            _ => None,
        };
        let base = self.base.filter(|_| plans.iter().any(|plan| plan.parent.is_some()));

        let sealer = manifest.secrets.as_ref().map(|_| FrameSealer::new());
        let sealer = sealer.transpose().map_err(BuildError::Pack)?;
        let key = sealer.as_ref().map(FrameSealer::key);
        let inherited = base.map(|base| base.manifest.packs.clone()).unwrap_or_default();
        let mut sink = PackSink::new(self.writer, data_bytes, inherited, sealer);
        for (number, ((name, disk), plan)) in streams.iter().zip(plans).enumerate() {
            let profile = self.profiles.of(name).or(profiles.get(name));
            let siblings = siblings.as_mut().filter(|_| number < 2);
            let stream = pack(disk, &plan, profile, siblings, self.finder, &mut sink, progress)?;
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
