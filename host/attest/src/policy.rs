//! A tenant's policy: one TOML file, which the attester enforces and the verifier checks.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use rekindle_devices::tpm::attester::Violation;
use rekindle_disk::config::text_file;
use rekindle_format::{Digest, ImageName, ImageRef, PublicKey, Selector};
use rekindle_trust::PCR_COUNT;
use serde::Deserialize;

use crate::require;

#[derive(Clone, Debug)]
pub struct Policy {
    pub(crate) image: ImageName,
    pub(crate) signers: BTreeSet<PublicKey>,
    pub(crate) min_version: u64,
    pub(crate) kept_overlay: bool,
    /// Each must be in force, in this version or a later one.
    patches: Vec<ImageRef>,
    /// The fingerprints of the hosts' attestation keys.
    pub(crate) host_keys: BTreeSet<Digest>,
    pub(crate) host_pcrs: BTreeMap<u8, Digest>,
    /// Files that may run beside the release's.
    pub(crate) digests: BTreeSet<Digest>,
    /// Who may sign permits and patches: the release's signers, and more.
    pub(crate) run_signers: BTreeSet<PublicKey>,
    pub(crate) revoked_permits: BTreeSet<Digest>,
    allows_exec: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    image: ImageName,
    signers: Vec<PathBuf>,
    #[serde(default)]
    min_version: u64,
    #[serde(default)]
    kept_overlay: bool,
    #[serde(default)]
    patches: Vec<RequiredPatch>,
    #[serde(default)]
    host: Host,
    #[serde(default)]
    run: Run,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct Host {
    keys: Vec<Sha256>,
    pcrs: BTreeMap<Pcr, Sha256>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct Run {
    digests: Vec<Sha256>,
    signers: Vec<PathBuf>,
    revoked_permits: Vec<Sha256>,
    exec: bool,
}

/// A verifier cannot know where a channel points, so it is `NAME` or `NAME:VERSION`.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct RequiredPatch(ImageRef);

impl TryFrom<String> for RequiredPatch {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let patch = text.trim().parse::<ImageRef>().map_err(|why| why.to_string())?;
        match patch.selector {
            Selector::Channel(_) if text.contains(':') => {
                Err(format!("{text:?} names a channel; write NAME or NAME:VERSION"))
            }
            _ => Ok(Self(patch)),
        }
    }
}

/// As `sha256sum`, IMA or `tpm2_pcrread` writes it.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Sha256(Digest);

impl TryFrom<String> for Sha256 {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim().to_lowercase();
        let digits = text.strip_prefix("sha256:").or(text.strip_prefix("0x")).unwrap_or(&text);
        digits.parse().map(Self).map_err(|_| "a SHA-256 digest has 64 hexadecimal digits")
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
struct Pcr(u8);

impl TryFrom<String> for Pcr {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        // In one spelling, so that TOML itself refuses a PCR that is named twice.
        let number = (0..PCR_COUNT).find(|number| number.to_string() == text);
        number.map(Self).ok_or_else(|| format!("{text:?} is no PCR; they run from 0 to 23"))
    }
}

impl Policy {
    /// Paths in the file are relative to its folder.
    pub fn read(path: &Path) -> Result<Self, String> {
        let read_key = |key: &Path| {
            let text = text_file::read(&path.with_file_name("").join(key))?;
            PublicKey::from_pem(text.as_bytes()).map_err(|why| why.to_string())
        };
        let policy = text_file::read(path).and_then(|text| Self::parse(&text, read_key));
        policy.map_err(|why| format!("cannot use the policy {path:?}: {why}"))
    }

    pub fn parse(
        text: &str,
        read_key: impl Fn(&Path) -> Result<PublicKey, String>,
    ) -> Result<Self, String> {
        let File { image, signers, min_version, kept_overlay, patches, host, run } =
            text_file::parse_toml(text)?;
        if signers.is_empty() {
            return Err("`signers` is empty, so no release could conform".to_owned());
        }
        let keys = |paths: &[PathBuf]| -> Result<BTreeSet<_>, String> {
            let read = |path: &PathBuf| read_key(path).map_err(|why| format!("{path:?}: {why}"));
            paths.iter().map(read).collect()
        };
        let signers = keys(&signers)?;
        Ok(Self {
            image,
            run_signers: &signers | &keys(&run.signers)?,
            signers,
            min_version,
            kept_overlay,
            patches: patches.into_iter().map(|patch| patch.0).collect(),
            revoked_permits: run.revoked_permits.into_iter().map(|id| id.0).collect(),
            allows_exec: run.exec,
            host_keys: host.keys.into_iter().map(|key| key.0).collect(),
            host_pcrs: host.pcrs.into_iter().map(|(pcr, value)| (pcr.0, value.0)).collect(),
            digests: run.digests.into_iter().map(|digest| digest.0).collect(),
        })
    }

    /// Whether the host's operator may run processes in the VM, and copy its files.
    pub fn allows_exec(&self) -> bool {
        self.allows_exec
    }

    pub fn host_pcrs(&self) -> BTreeSet<u8> {
        self.host_pcrs.keys().copied().collect()
    }

    pub(crate) fn check_host(&self, pcrs: &BTreeMap<u8, Digest>) -> Result<(), Violation> {
        for (pcr, expected) in &self.host_pcrs {
            let found = pcrs.get(pcr).map_or("not quoted".to_owned(), Digest::to_string);
            let is_right = pcrs.get(pcr) == Some(expected);
            require!(is_right, "the host's PCR {pcr} is {found}, and the policy wants {expected}");
        }
        Ok(())
    }

    pub(crate) fn check_patches(&self, in_force: &[ImageRef]) -> Result<(), Violation> {
        let version = |patch: &ImageRef| match patch.selector {
            Selector::Version(version) => Some(version),
            Selector::Channel(_) => None,
        };
        for wanted in &self.patches {
            let name = &wanted.name;
            let least = version(wanted).map(|it| format!(":{it} or later")).unwrap_or_default();
            require!(
                in_force.iter().any(|it| it.name == *name && version(it) >= version(wanted)),
                "the policy requires the patch {name}{least}, which is not in force"
            );
        }
        Ok(())
    }

    /// Names the rules that go on mattering after a check, whatever the file's layout. Required patches
    /// and revoked permits are not among them, so that a tenant can add those while its VMs run.
    pub(crate) fn rules(&self) -> Digest {
        let digests = self.digests.iter().map(|digest| format!("digest {digest}\n"));
        let signers = self.run_signers.iter().map(|key| format!("signer {key}\n"));
        let pcrs = self.host_pcrs.iter().map(|(pcr, value)| format!("pcr {pcr} {value}\n"));
        let exec = self.allows_exec.then(|| "exec\n".to_owned());
        Digest::of(String::from_iter(digests.chain(signers).chain(pcrs).chain(exec)).as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use rekindle_format::SecretKey;

    use super::*;

    fn parse(more: &str) -> Result<Policy, String> {
        let text = format!("image = 'web'\r\nsigners = ['a']\r\n{more}");
        Policy::parse(&text, |_| Ok(SecretKey::from_seed([1; 32]).public()))
    }

    #[test]
    fn digests_are_read_as_tools_print_them() {
        let rules = |digest: String| parse(&format!("host.pcrs.7 = '{digest}'")).unwrap().rules();
        let plain = rules("ab".repeat(32));
        assert_eq!(rules(format!("0x{} ", "AB".repeat(32))), plain);
        assert_eq!(rules(format!("sha256:{}", "ab".repeat(32))), plain);
        assert_ne!(rules("ac".repeat(32)), plain);
    }

    #[test]
    fn a_verifier_notices_a_host_that_allows_exec() {
        let rules = |more| parse(more).unwrap().rules();
        assert_eq!(rules("run.exec = false"), rules(""));
        assert_ne!(rules("run.exec = true"), rules(""));
    }

    #[test]
    fn a_later_version_of_a_required_patch_will_do() {
        let policy = parse("patches = ['fix:2', 'other']").unwrap();
        let check = |names: [&str; 2]| policy.check_patches(&names.map(|it| it.parse().unwrap()));
        assert_eq!(check(["fix:2", "other:1"]).and(check(["other:9", "fix:10"])), Ok(()));
        assert!(check(["fix:1", "other:1"]).unwrap_err().reason.contains("fix:2 or later"));
        assert!(check(["fix:2", "third:1"]).unwrap_err().reason.contains("patch other, which"));
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (mistake, cause) in [
            ("min_verison = 2", "unknown field `min_verison`"),
            ("run.digests = ['abc']", "64 hexadecimal digits"),
            ("host.pcrs.24 = ''", "from 0 to 23"),
            ("patches = ['fix:stable']", "names a channel"),
        ] {
            let error = parse(mistake).unwrap_err();
            assert!(error.starts_with("line 3: ") && error.contains(cause), "{error}");
        }
    }
}
