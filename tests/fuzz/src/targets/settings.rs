//! What operators write: drive descriptors, the daemon's configuration, sizes and periods. And the
//! one stored file that is believed without a signature: the floors.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use rekindle_daemon::Config;
use rekindle_format::{Digest, SecretKey};
use rekindle_proto::{ByteSize, ImageSpec, Period};
use rekindle_trust::{Domain, Floors, FloorsError, Subject};

use crate::Parser;

pub(super) const PARSERS: &[Parser] = &[
    Parser { run: configuration, seeds: || encodings(CONFIGURATION) },
    Parser { run: floors, seeds: floors_seeds },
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
trust = ["a.pub", 'b.pub']
origins = ["repo", "https://origin.invalid/"]
ca_certs = []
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

static DOMAIN: LazyLock<Domain> =
    LazyLock::new(|| Domain::of_key(SecretKey::from_seed([7; 32]).public()));

/// Raises the one floor in `folder`, as a new process would, and returns what it was.
fn raise(folder: &Path, floor: u64) -> Result<u64, FloorsError> {
    let witness = folder.join("witness");
    let name = "web".parse().unwrap();
    let before = Floors::new(folder, &witness, None)
        .raise(Subject::Image(std::slice::from_ref(&DOMAIN), &name), floor);
    fs::write(witness, "").unwrap();
    before
}

/// In memory, since every change of the floors is synced.
fn floors_folder() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").unwrap()
}

/// Whatever one copy holds, with a right checksum or without, the floor of the other stands.
fn floors(data: &[u8]) -> bool {
    let Some((&flags, content)) = data.split_first() else { return false };
    let folder = floors_folder();
    raise(folder.path(), 5).unwrap();
    let [spoiled, other] = [flags & 1, !flags & 1]
        .map(|copy| folder.path().join(["floors.a", "floors.b"][usize::from(copy)]));
    let checksum =
        if flags & 2 == 0 { format!("{}\n", Digest::of(content)) } else { String::new() };
    fs::write(spoiled, [content, checksum.as_bytes()].concat()).unwrap();
    let floor = match raise(folder.path(), 0) {
        Err(FloorsError::Version(_)) => return false,
        floor => floor.unwrap(),
    };
    assert!(floor >= 5);
    fs::remove_file(other).unwrap();
    assert_eq!(raise(folder.path(), 0).unwrap(), floor, "the spoiled copy has been mended");
    floor > 5
}

fn floors_seeds() -> Vec<Vec<u8>> {
    let folder = floors_folder();
    raise(folder.path(), 9).unwrap();
    let file = fs::read_to_string(folder.path().join("floors.a")).unwrap();
    let lines = |count| String::from_iter(file.split_inclusive('\n').take(count));
    vec![format!("\0{}", lines(2)).into(), format!("\x03{}", lines(3)).into()]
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
