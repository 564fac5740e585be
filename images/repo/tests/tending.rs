//! Pruning and mirroring, where releases share packs or are built on each other.

use std::fs;
use std::time::Duration;

use rekindle_format::{Base, Channel, ImageName, Manifest, Packs, SecretKey, Signed, layout};
use rekindle_repo::{
    KeepReason, MirrorOptions, MirrorReport, PruneOptions, Repository, RepositoryError, mirror,
    prune,
};
use tempfile::TempDir;

const DAY: Duration = Duration::from_secs(86_400);

struct TestRepo(TempDir, Repository);

fn name(text: &str) -> ImageName {
    text.parse().unwrap()
}

fn key() -> SecretKey {
    SecretKey::from_seed([1; 32])
}

impl TestRepo {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let repository = Repository::new(root.path(), &Default::default()).unwrap();
        Self(root, repository)
    }

    /// A release with a pack for each letter of `packs`.
    fn add(&self, image: &str, version: u64, packs: &str, base: Option<&Base>) -> Base {
        self.try_add(image, version, packs, base).unwrap()
    }

    fn try_add(
        &self,
        image: &str,
        version: u64,
        letters: &str,
        base: Option<&Base>,
    ) -> Result<Base, RepositoryError> {
        let writer = self.1.lock(&name(image), || {})?;
        let mut packs = Packs::default();
        for letter in letters.bytes() {
            let mut pack = writer.start_pack()?;
            pack.append(&[letter])?;
            let pack = pack.finish()?;
            packs.0.push(pack.pack());
            writer.add_pack(pack)?;
        }
        let fields = serde_json::json!({
            "name": image, "version": version, "min_version": 0, "base": base,
            "streams": {}, "packs": packs,
        });
        let manifest: Manifest = serde_json::from_value(fields).unwrap();
        let signed = Signed::sign(&manifest, &key()).unwrap();
        writer.add_release((&signed, &manifest))?;
        Ok(Base { name: manifest.name, version, release: signed.id() })
    }

    fn point(&self, Base { name, version, release }: &Base) {
        let writer = self.1.lock(name, || {}).unwrap();
        let channel = Default::default();
        let old = writer.channel(&channel).unwrap();
        let sequence = old.as_ref().map_or(1, |(_, old)| old.sequence + 1);
        let name = name.clone();
        let version = *version;
        let release = *release;
        let new = Channel { name, channel, sequence, version, release };
        writer.set_channel(old.as_ref(), (&Signed::sign(&new, &key()).unwrap(), &new)).unwrap();
    }

    /// The releases that go, as `NAME:VERSION`.
    fn prune(&self, images: &[ImageName], keep_retired: Duration, dry_run: bool) -> Vec<String> {
        let reports =
            prune(&self.1, images, PruneOptions { keep_retired, dry_run }, |_| {}).unwrap();
        let each =
            reports.iter().flat_map(|it| it.removed.iter().map(move |version| (it, version)));
        each.map(|(report, version)| format!("{}:{version}", report.name)).collect()
    }

    fn packs(&self, image: &str) -> String {
        let files = fs::read_dir(self.0.path().join(layout::packs(&name(image)))).unwrap();
        let letter = |file: fs::DirEntry| char::from(fs::read(file.path()).unwrap().pop().unwrap());
        let mut letters: Vec<_> = files.flatten().map(letter).collect();
        letters.sort_unstable();
        letters.into_iter().collect()
    }

    fn write(&self, path: &str, text: &str) {
        fs::write(self.0.path().join(path), text).unwrap();
    }
}

#[test]
fn a_pack_stays_while_any_release_names_it() {
    let repo = TestRepo::new();
    repo.add("os", 1, "ab", None);
    repo.add("os", 2, "bc", None);
    assert!(repo.try_add("os", 2, "z", None).is_err());
    assert_eq!(repo.prune(&[], Duration::ZERO, true), ["os:1"]);
    assert_eq!(repo.packs("os"), "abcz");
    assert_eq!(repo.prune(&[], Duration::ZERO, false), ["os:1"]);
    assert_eq!(repo.packs("os"), "bc");
}

#[test]
fn retirement_counts_from_the_last_use() {
    let repo = TestRepo::new();
    let releases = [1, 2, 3].map(|version| repo.add("os", version, "a", None));
    repo.point(&releases[0]);
    repo.point(&releases[2]);
    // Version 2 was never in a channel, so its time starts with the first prune.
    assert!(repo.prune(&[], DAY, false).is_empty());
    assert!(repo.1.inventory(&name("os")).unwrap().releases[1].retired.is_some());

    for version in [1, 2] {
        repo.write(&format!("os/retired/{version}"), "rekindle-retired 1\n1000\n");
    }
    assert_eq!(repo.prune(&[], DAY, true), ["os:1", "os:2"]);
    repo.point(&releases[0]);
    repo.point(&releases[2]);
    assert_eq!(repo.prune(&[], DAY, false), ["os:2"]);
    assert!(!repo.0.path().join("os/retired/2").exists());
}

#[test]
fn a_base_stays_as_long_as_what_is_built_on_it() {
    let repo = TestRepo::new();
    let first = repo.add("os", 1, "a", None);
    let second = repo.add("os", 2, "b", Some(&first));
    repo.add("os", 3, "c", None);
    repo.add("warm", 1, "d", Some(&second));
    let options = PruneOptions { keep_retired: Duration::ZERO, dry_run: false };
    let report = prune(&repo.1, &[name("os")], options, |_| {}).unwrap();
    let reasons: Vec<_> = report[0].kept.iter().map(|kept| kept.why).collect();
    assert_eq!(reasons, [KeepReason::Base, KeepReason::Base, KeepReason::Newest]);

    repo.add("warm", 2, "e", None);
    assert!(repo.prune(&[name("os")], Duration::ZERO, false).is_empty());
    for dry_run in [true, false] {
        assert_eq!(repo.prune(&[], Duration::ZERO, dry_run), ["os:1", "os:2", "warm:1"]);
    }
    let refusal = repo.try_add("warm", 3, "f", Some(&second)).unwrap_err().to_string();
    assert!(refusal.contains("has no os:2"), "{refusal}");
}

#[test]
fn nothing_is_deleted_beside_a_file_that_is_not_understood() {
    for path in ["os/channels/latest", "os/releases/2"] {
        let repo = TestRepo::new();
        repo.point(&repo.add("os", 1, "a", None));
        repo.add("os", 2, "b", None);
        repo.write(path, "rekindle-release 2\n");
        let options = PruneOptions { keep_retired: Duration::ZERO, dry_run: false };
        let refusal = prune(&repo.1, &[], options, |_| {}).unwrap_err().to_string();
        assert!(refusal.contains(path), "{refusal}");
        assert_eq!(repo.packs("os"), "ab");
    }
}

#[test]
fn a_mirror_brings_bases_mends_packs_and_never_goes_back() {
    let from = TestRepo::new();
    let to = TestRepo::new();
    let base = from.add("os", 1, "a", None);
    from.add("os", 2, "b", None);
    let warm = from.add("warm", 1, "c", Some(&base));
    from.point(&warm);
    let copy = || mirror(&from.1, &to.1, &[name("warm")], Default::default(), |_| {}).unwrap();
    assert_eq!(copy().releases, ["os:1", "warm:1"]);
    fs::remove_dir_all(to.0.path().join("warm/packs")).unwrap();
    assert_eq!((copy().releases, to.packs("warm")), (vec!["warm:1".to_owned()], "c".to_owned()));

    to.point(&to.add("warm", 2, "d", None));
    let report = copy();
    assert!(report.channels.is_empty() && report.warnings[0].contains("stays at version 2"));
    from.add("warm", 2, "e", None);
    let clash = &copy_all(&from, &to, false).failures[0];
    assert!(clash.what == "warm:2" && clash.why.contains("with other contents"), "{clash:?}");
}

#[test]
fn a_damaged_pack_is_not_mirrored() {
    let from = TestRepo::new();
    let to = TestRepo::new();
    from.add("os", 1, "a", None);
    let pack = from.1.release(&name("os"), 1).unwrap().unwrap().1.packs.0[0].clone();
    for damage in ["rekindle-pack 1\nb", "rekindle-pack 1\n"] {
        from.write(&layout::pack(&name("os"), &pack.sha256), damage);
        let refusal = &copy_all(&from, &to, false).failures[0].why;
        assert!(refusal.contains("does not match its name"), "{refusal}");
        assert!(to.1.images(&[]).unwrap().is_empty());
    }
}

fn copy_all(from: &TestRepo, to: &TestRepo, verify: bool) -> MirrorReport {
    mirror(&from.1, &to.1, &[], MirrorOptions { verify }, |_| {}).unwrap()
}

fn failed(report: &MirrorReport) -> Vec<&str> {
    report.failures.iter().map(|failure| failure.what.as_str()).collect()
}

fn rot_pack(repo: &TestRepo, image: &str, version: u64) {
    let pack = repo.1.release(&name(image), version).unwrap().unwrap().1.packs.0[0].clone();
    repo.write(&layout::pack(&name(image), &pack.sha256), "rekindle-pack 1\n!");
}

#[test]
fn a_broken_release_holds_up_only_what_depends_on_it() {
    let from = TestRepo::new();
    let to = TestRepo::new();
    let broken = from.add("app", 1, "a", None);
    from.add("app", 2, "b", None);
    from.point(&from.add("app", 3, "c", None));
    from.point(&from.add("warm", 1, "d", Some(&broken)));
    from.point(&from.add("web", 1, "e", None));
    rot_pack(&from, "app", 1);
    from.write("app/releases/2", "rot");
    from.write("app/channels/beta", "rot");
    let report = copy_all(&from, &to, false);
    assert_eq!(failed(&report), ["app:beta", "app:1", "app:2", "warm:1", "warm:latest"]);
    assert_eq!(report.releases, ["app:3", "web:1"]);
    assert_eq!(report.channels, ["app:latest", "web:latest"]);
}

#[test]
fn verifying_mends_the_copy_and_names_what_the_source_no_longer_has() {
    let from = TestRepo::new();
    let to = TestRepo::new();
    from.add("os", 1, "a", None);
    from.add("os", 2, "b", None);
    from.point(&from.add("os", 3, "c", None));
    copy_all(&from, &to, false);
    rot_pack(&to, "os", 2);
    assert!(copy_all(&from, &to, false).releases.is_empty());
    to.write("os/releases/3", "rot");
    to.write("os/channels/latest", "rot");
    assert_eq!(failed(&copy_all(&from, &to, false)), ["os:3", "os:latest"]);

    let report = copy_all(&from, &to, true);
    assert_eq!(
        (failed(&report), &report.releases[..]),
        (vec![], &["os:2".into(), "os:3".into()][..])
    );
    assert_eq!((&report.channels[..], to.packs("os")), (&["os:latest".into()][..], "abc".into()));
    assert_eq!(copy_all(&from, &to, true).copied_bytes, 0);

    rot_pack(&from, "os", 1);
    rot_pack(&to, "os", 1);
    fs::remove_file(from.0.path().join("os/releases/1")).unwrap();
    assert_eq!(failed(&copy_all(&from, &to, true)), ["os:1"]);
}
