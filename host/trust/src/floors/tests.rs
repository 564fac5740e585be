use std::fs;
use std::sync::Arc;

use rekindle_format::SecretKey;

use super::*;
use crate::{AnchorError, TrustedKey};

fn domain(key: u8) -> Domain {
    Domain::of_key(SecretKey::from_seed([key; 32]).public())
}

fn os() -> ImageName {
    "os".parse().unwrap()
}

fn record() -> Reset {
    Reset { time: 1, uid: 0, what: "acted".to_owned() }
}

/// As a new process without a TPM would see them.
fn open(folder: &Path) -> Floors {
    Floors::new(folder, &folder.join("marker"), None)
}

fn raise(folder: &Path, keys: &[u8], value: u64) -> Result<u64> {
    let domains: Vec<_> = keys.iter().copied().map(domain).collect();
    let before = open(folder).raise(Subject::Image(&domains, &os()), value)?;
    fs::write(folder.join("marker"), "").unwrap();
    Ok(before)
}

#[test]
fn floors_only_rise_and_domains_do_not_share_them() {
    let folder = tempfile::tempdir().unwrap();
    let steps = [(1, 5), (1, 3), (2, 9), (1, 0)];
    assert_eq!(steps.map(|(key, to)| raise(folder.path(), &[key], to).unwrap()), [0, 5, 0, 5]);
}

#[test]
fn keys_of_one_name_space_hand_their_floor_on() {
    let folder = tempfile::tempdir().unwrap();
    let steps = [(&[1][..], 5), (&[1, 2], 0), (&[2], 0)];
    assert_eq!(steps.map(|(keys, to)| raise(folder.path(), keys, to).unwrap()), [0, 5, 5]);

    let key = TrustedKey { images: Some(Vec::new()), ..domain(3).keys()[0].clone() };
    let domains = [domain(1), Domain::of_key(key)];
    open(folder.path()).raise(Subject::Image(&domains, &os()), 6).unwrap();
    assert_eq!(raise(folder.path(), &[3], 0), Ok(0), "that key could not sign the image");
}

#[test]
fn one_copy_mends_the_other_and_two_lost_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let [a, b] = COPIES.map(|name| folder.path().join(name));
    raise(folder.path(), &[1], 4).unwrap();
    let old = fs::read_to_string(&a).unwrap();
    raise(folder.path(), &[1], 5).unwrap();
    let forged = old.replace(":4}", ":9}");
    let long = "x".repeat(100_000);
    for (path, damage) in [(&a, ""), (&b, &forged), (&a, &old), (&b, &old[..40]), (&a, &long)] {
        fs::write(path, damage).unwrap();
        assert_eq!(raise(folder.path(), &[1], 0).unwrap(), 5);
        assert_eq!(fs::read(&a).unwrap(), fs::read(&b).unwrap());
    }
    fs::write(&a, forged).unwrap();
    fs::remove_file(&b).unwrap();
    assert!(matches!(raise(folder.path(), &[1], 0), Err(FloorsError::Lost(_))));

    let adopt = |force| open(folder.path()).adopt(force, b"", record());
    assert!(matches!(adopt(false), Err(FloorsError::NeedsForce(_))));
    assert_eq!((adopt(true), raise(folder.path(), &[1], 0)), (Ok(true), Ok(0)));
}

#[test]
fn a_newer_format_is_refused_and_kept() {
    let folder = tempfile::tempdir().unwrap();
    let content = "rekindle-floors 3\n[]\n";
    let newer = format!("{content}{}\n", Digest::of(content.as_bytes()));
    fs::write(folder.path().join("floors.b"), &newer).unwrap();
    assert!(matches!(raise(folder.path(), &[1], 1), Err(FloorsError::Version(_))));
    assert_eq!(fs::read_to_string(folder.path().join("floors.b")).unwrap(), newer);
}

#[test]
fn a_reset_outlasts_an_older_copy_and_a_process_that_remembers() {
    let folder = tempfile::tempdir().unwrap();
    let running = open(folder.path());
    let domains = [domain(1)];
    let latest = Default::default();
    let name = os();
    let other = "os2".parse().unwrap();
    let subjects = [
        Subject::Image(&domains, &name),
        Subject::Channel(&domains, &name, &latest),
        Subject::Image(&domains, &other),
    ];
    subjects.iter().for_each(|subject| assert_eq!(running.raise(*subject, 99), Ok(0)));
    let old = fs::read(folder.path().join("floors.b")).unwrap();
    assert_eq!(open(folder.path()).reset(&domains, &name, 3, |_| record()), Ok(99));
    fs::write(folder.path().join("floors.b"), old).unwrap();
    assert_eq!(subjects.map(|subject| running.get(subject).unwrap()), [3, 0, 99]);
}

fn names() -> Vec<ImageName> {
    (0..300).map(|number| format!("n{number}").parse().unwrap()).collect()
}

#[test]
fn many_names_keep_their_floors_in_shards_that_mend_and_are_missed() {
    let folder = tempfile::tempdir().unwrap();
    let domains = [domain(1)];
    let names = names();
    let image = |name| Subject::Image(&domains, name);
    let processes = [open(folder.path()), open(folder.path())];
    for (floor, name) in (1..).zip(&names) {
        assert_eq!(processes[floor as usize % 2].raise(image(name), floor), Ok(0));
    }
    let floors = open(folder.path());
    assert!(floors.current().unwrap().versions.len() <= 128);
    assert_eq!(floors.inspect().0.versions.len(), names.len());
    for (floor, name) in (1..).zip(&names) {
        assert_eq!(floors.raise(image(name), 1), Ok(floor));
    }

    let main = floors.current().unwrap();
    let mut spilled = names.iter().filter(|name| main.get(image(name)) == 0);
    let name = spilled.next_back().unwrap();
    let shard = image(name).shard();
    let [a, b] = ["a", "b"].map(|it| folder.path().join(format!("floors.shards/{shard:03x}.{it}")));
    let old = fs::read(&b).unwrap();
    assert!(floors.reset(&domains, name, 1, |_| record()).unwrap() > 1);
    for damage in [&old[..], b"junk"] {
        fs::write(&b, damage).unwrap();
        assert_eq!(processes[0].get(image(name)), Ok(1));
        assert_eq!(fs::read(&a).unwrap(), fs::read(&b).unwrap());
    }

    [a, b].iter().for_each(|path| fs::remove_file(path).unwrap());
    assert!(matches!(floors.get(image(name)), Err(FloorsError::ShardLost(_))));
    assert!(matches!(floors.adopt(false, b"", record()), Err(FloorsError::NeedsForce(_))));
    assert_eq!(floors.adopt(true, b"", record()), Ok(true));
    assert!(floors.get(image(name)).unwrap() <= 1);
    assert!(floors.get(image(spilled.next_back().unwrap())).unwrap() > 1);
}

#[test]
fn a_large_table_moves_into_shards_in_steps_and_loses_no_floor() {
    let folder = tempfile::tempdir().unwrap();
    let mut all = Table::default();
    for (floor, name) in (1..).zip(names()) {
        all.raise(Subject::Image(&[domain(1)], &name), floor);
    }
    let mut main = all.clone();
    let mut steps = 0;
    while main.versions.len() > 128 {
        let before = main.versions.len();
        shards::spill(folder.path(), &mut main, || true);
        assert!(main.versions.len() < before);
        let mut gathered = main.clone();
        assert_eq!(shards::gather(folder.path(), &mut gathered), None);
        assert_eq!(gathered.versions, all.versions);
        steps += 1;
    }
    assert!(steps > 1);

    // Shards that cannot be written leave their floors where they are.
    let mut main = all.clone();
    shards::spill(&folder.path().join("absent"), &mut main, || false);
    assert_eq!(main, all);
    shards::spill(folder.path(), &mut main, || false);
    assert!(main.versions.len() <= 128);
}

#[test]
fn a_tpm_vouches_for_the_versions_that_were_in_shards() {
    let folder = tempfile::tempdir().unwrap();
    let domains = [domain(1)];
    let names = names();
    let floors = open(folder.path());
    names.iter().for_each(|name| _ = floors.raise(Subject::Image(&domains, name), 7).unwrap());
    let chip = Arc::<Mutex<Chip>>::default();
    let floors = Floors::new(folder.path(), Path::new(""), Some(Box::new(chip)));
    floors.adopt(false, b"", record()).unwrap();
    floors.confirm().unwrap();
    assert_eq!(floors.current().unwrap().versions.len(), names.len());
}

#[derive(Default)]
struct Chip {
    digest: Option<Digest>,
    writes: usize,
    /// The next write reports a failure; and whether it takes effect all the same.
    fault: Option<bool>,
}

impl Anchor for Arc<Mutex<Chip>> {
    fn read(&self) -> std::result::Result<Option<Digest>, AnchorError> {
        Ok(self.lock().unwrap().digest)
    }

    fn write(&self, digest: Digest) -> std::result::Result<(), AnchorError> {
        let mut chip = self.lock().unwrap();
        chip.writes += 1;
        chip.digest = if chip.fault == Some(false) { chip.digest } else { Some(digest) };
        chip.fault.take().map_or(Ok(()), |_| Err(AnchorError::Unavailable("fault".to_owned())))
    }

    fn prepare(&self, _: &[u8]) -> std::result::Result<(), AnchorError> {
        Ok(())
    }
}

/// Processes fail at the TPM, lose a copy, or meet any copy that has ever existed.
#[test]
fn with_a_tpm_no_history_lowers_a_floor_or_locks_the_host_out() {
    let domains = [domain(1)];
    let name = os();
    let latest = Default::default();
    let image = Subject::Image(&domains, &name);
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let folder = tempfile::tempdir().unwrap();
        let chip = Arc::<Mutex<Chip>>::default();
        let paths = COPIES.map(|at| folder.path().join(at));
        let start = || Floors::new(folder.path(), Path::new(""), Some(Box::new(chip.clone())));
        assert_eq!(start().confirm(), Err(FloorsError::Blank));
        start().adopt(false, b"", record()).unwrap();
        let daemon = start();
        let mut floor = 0;
        let mut history = Vec::new();
        for value in 1..15 {
            let fault = [None, Some(false), Some(true)][random.usize(..3)];
            chip.lock().unwrap().fault = fault;
            let raised = if random.bool() {
                daemon.raise(image, value)
            } else {
                start().raise(image, value)
            };
            assert_eq!(raised.ok(), fault.is_none().then_some(floor), "seed {seed}");
            floor = if fault == Some(false) { floor } else { value };
            let files = paths.each_ref().map(|path| fs::read(path).unwrap());
            history.extend(files.clone());
            if random.bool() {
                continue;
            }

            paths
                .iter()
                .for_each(|path| fs::write(path, random.choice(&history).unwrap()).unwrap());
            for process in [&start(), &daemon] {
                let seen = process.confirm().and_then(|_| process.get(image));
                assert!(
                    seen == Ok(floor) || matches!(seen, Err(FloorsError::Unvouched(_))),
                    "seed {seed}"
                );
            }
            paths.iter().zip(files).for_each(|(path, file)| fs::write(path, file).unwrap());
            let writes = chip.lock().unwrap().writes;
            start().raise(Subject::Channel(&domains, &name, &latest), value).unwrap();
            fs::remove_file(random.choice(&paths).unwrap()).unwrap();
            assert_eq!(start().raise(image, floor), Ok(floor), "seed {seed}");
            assert_eq!(chip.lock().unwrap().writes, writes, "no version rose");
        }
    }
}
