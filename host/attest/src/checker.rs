//! Holds measurements against a policy. The attester and the verifier share it, so they agree.

use std::collections::HashSet;

use rekindle_devices::tpm::attester::Violation;
use rekindle_format::{
    Boot, DISK_STREAM, Digest, FILES_STREAM, FileList, ImageRef, Manifest, ReleaseKind, Selector,
    Signed, verity,
};

use crate::events::{BOOT_PCR, EventLog};
use crate::evidence::File;
use crate::permits::Permits;
use crate::{Policy, ima, require};

pub(crate) struct PolicyChecker {
    pub policy: Policy,
    pub permits: Permits,
    /// The guard lets no file run that is open for writing, so IMA's warnings of one are false.
    pub is_guarded: bool,
    /// The measurements of what may run without a permit.
    allowed: HashSet<Digest>,
    /// IMA's first measurement, once the boot has been found to conform.
    aggregate: Option<Digest>,
}

impl PolicyChecker {
    pub fn new(policy: Policy) -> Self {
        let allowed = policy.digests.iter().map(ima::measurement).collect();
        Self { permits: Permits::new(&policy), policy, is_guarded: false, allowed, aggregate: None }
    }

    /// `manifest` and `files` are believed only as far as the log and a signature bear them out.
    pub fn boot(
        &mut self,
        log: &EventLog,
        manifest: Option<&str>,
        files: &[u8],
    ) -> Result<ImageRef, Violation> {
        let manifest = self.release(log, manifest)?;
        let release = name_of(&manifest);
        let (Some(boot), Some(list)) = (&manifest.boot, manifest.streams.get(FILES_STREAM)) else {
            return Err(Violation::new(format!("{release} was not published with --attestable")));
        };
        let is_measured = |key, digest: Option<Digest>| {
            log.value(key) == digest.map(|digest| digest.to_string()).as_deref()
        };
        let kernel = boot.kernel.sha256;
        let initrd = boot.initrd.as_ref().map(|file| file.sha256);
        let is_own_kernel = is_measured("kernel", Some(kernel)) && is_measured("relocations", None);
        require!(is_own_kernel, "the kernel is not that of {release}");
        require!(is_measured("initrd", initrd), "the initrd is not that of {release}");
        let cmdline = log.value("cmdline").unwrap_or_default();
        let is_own_cmdline = is_signed_cmdline(cmdline, boot);
        require!(is_own_cmdline, "the kernel's command line is not that of {release}: {cmdline:?}");
        let disk = manifest.streams.get(DISK_STREAM).map(|disk| disk.root_hash);
        require!(is_measured("root", disk), "the root drive is not the disk of {release}");
        require!(
            self.policy.kept_overlay || log.value("overlay").is_none(),
            "the root drive has a kept overlay, and the policy lacks `kept_overlay = true`"
        );
        let is_own_list =
            (list.size, list.root_hash) == (files.len() as u64, verity::root_hash(files));
        require!(is_own_list, "the list of files is not that of {release}");
        self.allowed.extend(
            FileList::decode(files).map_err(Violation::new)?.0.iter().map(ima::measurement),
        );
        self.aggregate = Some(ima::boot_aggregate(&log.replay(BOOT_PCR)));
        Ok(release)
    }

    fn release(&self, log: &EventLog, text: Option<&str>) -> Result<Manifest, Violation> {
        let (Some(text), Some(id)) = (text, log.value("release")) else {
            return Err(Violation::new("the VM was not booted from a release"));
        };
        let Policy { signers, image, min_version, .. } = &self.policy;
        let signed = Signed::<Manifest>::parse(text.as_bytes()).map_err(Violation::new)?;
        require!(signed.id().to_string() == id, "the manifest is not the one that was measured");
        let verified = signed.verify(|key| signers.contains(key));
        let (manifest, _) = verified.map_err(Violation::new)?;
        let Manifest { name, version, .. } = &manifest;
        require!(name == image, "the VM runs the image {name}, and the policy wants {image}");
        require!(version >= min_version, "{name}:{version} is below the policy's {min_version}");
        Ok(manifest)
    }

    pub fn patch(&self, signed: &Signed<Manifest>) -> Result<ImageRef, Violation> {
        let verified = signed.verify(|key| self.policy.run_signers.contains(key));
        let (manifest, _) = verified
            .map_err(|why| Violation::new(format!("the policy does not allow a patch: {why}")))?;
        require!(manifest.kind() == ReleaseKind::Patch, "{} is no patch", name_of(&manifest));
        Ok(name_of(&manifest))
    }

    /// Whether it is of a file that needs a permit. `index` counts the guest's measurements from zero.
    pub fn is_unlisted(&self, index: usize, found: &Digest) -> bool {
        index > 0 && *found != ima::UNSTABLE && !self.allowed.contains(found)
    }

    pub fn measurement(
        &self,
        index: usize,
        found: &Digest,
        file: Option<&File>,
    ) -> Result<(), Violation> {
        let is_begun = index > 0 || self.aggregate == Some(*found);
        require!(is_begun, "the guest's first measurement is not IMA's of this boot");
        let is_stable = self.is_guarded || *found != ima::UNSTABLE;
        require!(is_stable, "the guest has run a file that was open for writing");
        match self.is_unlisted(index, found) && !self.permits.allow(found) {
            true => Err(has_run(found, file, "which the policy does not allow")),
            false => Ok(()),
        }
    }
}

pub(crate) fn has_run(measurement: &Digest, file: Option<&File>, cause: &str) -> Violation {
    let what = match file {
        Some((digest, name)) => format!("{name:?}, sha256 {digest}"),
        None => format!("a file with the measurement {measurement}"),
    };
    let (digest, file) = file.cloned().unzip();
    Violation { reason: format!("the guest has run {what}, {cause}"), digest, file }
}

fn name_of(manifest: &Manifest) -> ImageRef {
    ImageRef { name: manifest.name.clone(), selector: Selector::Version(manifest.version) }
}

/// The signed line, with nothing added but an address in front, and the monitor's words on the
/// machine after the kernel's own.
fn is_signed_cmdline(measured: &str, boot: &Boot) -> bool {
    let words = |line| Vec::from_iter(str::split(line, ' ').filter(|word| !word.is_empty()));
    let measured = words(measured);
    let signed = words(boot.cmdline.as_deref().unwrap_or_default());
    let is_setting = |word: &str, key| {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || ".:@".contains(c);
        word.strip_prefix(key).is_some_and(|value: &str| value.chars().all(is_plain))
    };
    let root = format!("root={}", boot.root.as_deref().unwrap_or("/dev/vda"));
    let describes_machine = |word: &&str| {
        ["pci=off", "ro", "rw", &root].contains(word) || is_setting(word, "virtio_mmio.device=")
    };
    let has_address = measured.first().is_some_and(|word| is_setting(word, "ip="));
    let (for_kernel, for_init) =
        signed.split_at(signed.iter().position(|word| *word == "--").unwrap_or(signed.len()));
    let added = measured[has_address.into()..].strip_prefix(for_kernel);
    let added = added.and_then(|rest| rest.strip_suffix(for_init));
    added.is_some_and(|added| added.iter().all(describes_machine))
}

#[cfg(test)]
mod tests {
    use rekindle_format::BootFile;

    use super::*;

    #[test]
    fn only_words_on_the_machine_may_be_added_to_a_command_line() {
        let boot = Boot {
            stream: "boot".into(),
            partition: None,
            kernel: BootFile { path: "/kernel".into(), size: 1, sha256: Digest::ZERO_BLOCK },
            initrd: None,
            cmdline: Some("rdinit=/w  quiet -- one".into()),
            root: None,
        };
        let machine = "pci=off root=/dev/vda rw virtio_mmio.device=4K@0xc0001000:5";
        for (line, is_signed) in [
            (format!("rdinit=/w quiet {machine} -- one"), true),
            (format!("ip=192.0.2.2:::255.0.0.0::eth0:off: rdinit=/w quiet {machine} -- one"), true),
            (format!("ip=\" rdinit=/w quiet {machine} -- one"), false),
            (format!("ip=1\tinit=/bin/sh rdinit=/w quiet {machine} -- one"), false),
            (format!("rdinit=/w quiet {machine} rdinit=/init -- one"), false),
            (format!("rdinit=/w quiet {machine} root=/dev/vdb -- one"), false),
            (format!("rdinit=/w quiet {machine} -- one two"), false),
            (format!("quiet {machine} -- one"), false),
        ] {
            assert_eq!(is_signed_cmdline(&line, &boot), is_signed, "{line}");
        }
    }
}
