//! What operators write: drive descriptors, the daemon's configuration and its rules, sizes and periods. And the
//! one stored file that is believed without a signature: the floors.

use std::fs;
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex};

use rekindle_daemon::Config;
use rekindle_disk::config::{ByteSize, ImageSpec, Period};
use rekindle_format::{Digest, SecretKey};
use rekindle_trust::{
    Anchor, AnchorError, Denial, Domain, Floors, FloorsError, NamePattern, Reset, Subject,
};

use crate::Parser;

pub(super) const PARSERS: &[Parser] = &[
    Parser { run: configuration, seeds: || encodings(CONFIGURATION) },
    Parser { run: floors, seeds: floors_seeds },
    Parser { run: rules, seeds: || ["web:3", "web-*", &"aB".repeat(32)].map(Vec::from).into() },
    Parser { run: descriptor, seeds: || encodings(DESCRIPTOR) },
    Parser {
        run: units,
        seeds: || ["1.5 GiB", "10kb", "4096", "1h 30m", "5ms"].map(Vec::from).into(),
    },
];

const DESCRIPTOR: &str = r#"name = "web:canary"
domain = "tenant"
origins = ["repo", "https://origin.invalid/"]
disk = "web.img"
overlay = "/vm/overlay"
ephemeral = false
size = "10GiB"
heal = "delayed"
heal_delay = 30
heal_rate = 1048576
scrub = "7d"
deadline = "10m"
"#;

const CONFIGURATION: &str = r#"state_dir = "state"
socket = "/run/rekindle.sock"
trust = ["a.pub", { key = 'b.pub', images = ["web-*"], expires = 2030-01-31T12:00:00+01:00 }]
deny = ["web:3"]
origins = ["repo", "https://origin.invalid/"]
ca_certs = []
tpm = { device = "/nowhere", index = 0x01800001, secret_file = "secret" }
[domains.a]
trust = [{ key = "c.pub", expires = "2030-01-31" }]
credentials = { docker_config = "docker.json" }
"#;

/// As editors save it.
fn encodings(text: &str) -> Vec<Vec<u8>> {
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = |order: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(order).collect();
    vec![text.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), marked.clone().into()]
}

/// Hands `data` to `read` as a file. A refusal must be one line.
fn from_file<T, E: ToString>(data: &[u8], read: impl FnOnce(&Path) -> Result<T, E>) -> Option<T> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, data).unwrap();
    let refusal = |error: E| assert!(!error.to_string().contains('\n'), "{}", error.to_string());
    read(file.path()).map_err(refusal).ok()
}

fn descriptor(data: &[u8]) -> bool {
    let Some(spec) = from_file(data, ImageSpec::from_descriptor) else { return false };
    let json = serde_json::to_string(&spec).unwrap();
    assert_eq!(serde_json::from_str::<ImageSpec>(&json).unwrap(), spec, "the API takes the same");
    assert!([&spec.disk, &spec.overlay].into_iter().flatten().all(|path| path.is_absolute()));
    spec.validate(false).is_ok()
}

fn configuration(data: &[u8]) -> bool {
    let Some(config) = from_file(data, Config::read) else { return false };
    let keys = config.domains.values().map(|domain| &domain.trust).chain(&config.trust).flatten();
    let paths = keys.map(|entry| &entry.key).chain(&config.ca_certs).chain(&config.state_dir);
    assert!(paths.chain([&config.socket()]).all(|path| path.is_absolute()));
    true
}

static DOMAINS: LazyLock<[Domain; 1]> =
    LazyLock::new(|| [Domain::of_key(SecretKey::from_seed([7; 32]).public())]);

/// A TPM's index.
#[derive(Clone, Default)]
struct Index(Arc<Mutex<Option<Digest>>>);

impl Anchor for Index {
    fn read(&self) -> Result<Option<Digest>, AnchorError> {
        Ok(*self.0.lock().unwrap())
    }

    fn write(&self, digest: Digest) -> Result<(), AnchorError> {
        *self.0.lock().unwrap() = Some(digest);
        Ok(())
    }

    fn prepare(&self, _: &[u8]) -> Result<(), AnchorError> {
        Ok(())
    }
}

/// A state folder, which is in memory since every change of the floors is synced.
struct Host {
    folder: tempfile::TempDir,
    index: Option<Index>,
}

impl Host {
    fn new(has_tpm: bool, floor: u64) -> Self {
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        let host = Self { folder, index: has_tpm.then(Index::default) };
        host.floors().adopt(false, b"", Reset { time: 1, uid: 0, what: "acted".into() }).unwrap();
        host.raise(floor).unwrap();
        fs::write(host.folder.path().join("witness"), "").unwrap();
        host
    }

    /// As a new process would see them.
    fn floors(&self) -> Floors {
        let (folder, index) = (self.folder.path(), self.index.clone());
        Floors::new(folder, &folder.join("witness"), index.map(|index| Box::new(index) as _))
    }

    /// Returns what the one floor was.
    fn raise(&self, floor: u64) -> Result<u64, FloorsError> {
        self.floors().raise(Subject::Image(&*DOMAINS, &"web".parse().unwrap()), floor)
    }
}

/// Whatever one copy holds, with a right checksum or without, only a reset lowers the floor of the
/// other. With a TPM nothing changes it, not even in both copies.
fn floors(data: &[u8]) -> bool {
    let Some((&flags, content)) = data.split_first() else { return false };
    let [is_second, is_sealed, has_tpm, is_both] = [1, 2, 4, 8].map(|bit| flags & bit != 0);
    let host = Host::new(has_tpm, 5);
    let mut copies = ["floors.a", "floors.b"].map(|name| host.folder.path().join(name));
    copies.rotate_left(is_second.into());
    let checksum = if is_sealed { format!("{}\n", Digest::of(content)) } else { String::new() };
    for copy in &copies[..1 + usize::from(has_tpm && is_both)] {
        fs::write(copy, [content, checksum.as_bytes()].concat()).unwrap();
    }
    let floor = match host.raise(0) {
        Err(FloorsError::Version(_)) => return false,
        Err(FloorsError::NoTpm(_)) if !has_tpm => return false,
        Err(FloorsError::Unvouched(_)) if is_both => return false,
        floor => floor.unwrap(),
    };
    assert!(if has_tpm { floor == 5 } else { floor >= 5 || host.floors().inspect().0.epoch > 0 });
    fs::remove_file(&copies[1]).unwrap();
    assert_eq!(host.raise(0).unwrap(), floor, "the spoiled copy has been mended");
    floor > 5 || has_tpm && is_both
}

fn floors_seeds() -> Vec<Vec<u8>> {
    let seed = |(flags, floor, lines): (u8, u64, usize)| {
        let host = Host::new(flags & 4 != 0, floor);
        let file = fs::read_to_string(host.folder.path().join("floors.a")).unwrap();
        [vec![flags], String::from_iter(file.split_inclusive('\n').take(lines)).into()].concat()
    };
    [(2, 9, 3), (1, 9, 4), (14, 5, 3)].map(seed).into()
}

/// An entry of `deny` or of a key's `images` matches what it names.
fn rules(data: &[u8]) -> bool {
    let text = String::from_utf8_lossy(data).into_owned();
    let pattern = NamePattern::try_from(text.clone()).inspect(|pattern| {
        let named = text.strip_suffix('*').unwrap_or(&text).parse();
        assert!(pattern.matches(&named.unwrap_or_else(|_| "any".parse().unwrap())));
    });
    let denial = Denial::try_from(text.clone()).inspect(|denial| match denial {
        Denial::Digest(digest) => assert_eq!(digest.to_string(), text.trim().to_lowercase()),
        Denial::Version(name, version) => {
            let (named, number) = text.trim().split_once(':').unwrap();
            assert_eq!((named, number.parse()), (name.as_str(), Ok(*version)));
        }
    });
    pattern.is_ok() || denial.is_ok()
}

fn units(data: &[u8]) -> bool {
    let text = String::from_utf8_lossy(data);
    let size = text.parse().inspect(|&ByteSize(bytes)| {
        let number = text.trim().trim_end_matches(|c: char| c.is_alphabetic() || c.is_whitespace());
        assert!(bytes as f64 >= number.parse::<f64>().unwrap().floor(), "a unit never shrinks it");
        assert_eq!(bytes.to_string().parse(), Ok(ByteSize(bytes)));
    });
    let period =
        text.parse().inspect(|period: &Period| assert_eq!(period.to_string().parse(), Ok(*period)));
    size.is_ok() || period.is_ok()
}
