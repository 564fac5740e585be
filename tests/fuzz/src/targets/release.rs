//! Release and channel files, keys and names.

use std::fmt::Debug;
use std::sync::LazyLock;

use ed25519_dalek::{Signer, SigningKey};
use rekindle_format::{
    Channel, DISK_STREAM, Digest, Document, ImageRef, Location, Manifest, Pack, Packs, Pointer,
    PublicKey, SecretKey, Selector, Signed, Stream, layout,
};

use crate::Parser;

pub(super) const PARSERS: &[Parser] = &[
    Parser { run: |data| file(data, &manifest()), seeds: || vec![signed(&manifest())] },
    Parser { run: |data| file(data, &channel()), seeds: || vec![signed(&channel())] },
    Parser { run: manifest_json, seeds: || json_seeds(&manifest()) },
    Parser { run: |data| json::<Channel>(data).is_some(), seeds: || json_seeds(&channel()) },
    Parser { run: key, seeds: || vec![KEY.to_pem().into(), KEY.public().to_pem().into()] },
    Parser { run: name, seeds: || ["a", "web-1.0:canary", "b_2:17"].map(Vec::from).into() },
];

const SEED: [u8; 32] = [7; 32];
static KEY: LazyLock<SecretKey> = LazyLock::new(|| SecretKey::from_seed(SEED));

fn manifest() -> Manifest {
    let sha256 = Digest::of(b"");
    let pointer = |offset| Some(Pointer { location: Location { offset, length: 100 }, sha256 });
    let disk = serde_json::json!({"size": 1 << 30, "root_hash": sha256, "index": pointer(16), "dictionary": pointer(1100), "profile": pointer(1300)});
    let disk: Stream = serde_json::from_value(disk).unwrap();
    let shared = Pack { offset: Some(1050), image: "os".parse().ok(), ..Pack::new(sha256, 1000) };
    Manifest {
        min_version: 2,
        expires: Some(1 << 32),
        boot: Some(rekindle_format::Boot {
            stream: "disk".to_owned(),
            partition: Some(1),
            kernel: rekindle_format::BootFile {
                path: "/k".to_owned(),
                size: 1,
                sha256: Digest::ZERO_BLOCK,
            },
            initrd: None,
            cmdline: Some("quiet".to_owned()),
            root: None,
        }),
        process: Some(rekindle_format::Process {
            command: vec!["sh".into()],
            ..Default::default()
        }),
        streams: [(DISK_STREAM.to_owned(), disk)].into(),
        packs: Packs(vec![Pack::new(sha256, 1000), shared]),
        labels: rekindle_format::Labels([("team".to_owned(), "web".to_owned())].into()),
        ..Manifest::new("web".parse().unwrap(), 3)
    }
}

fn channel() -> Channel {
    let (name, channel) = ("web".parse().unwrap(), "latest".parse().unwrap());
    Channel { name, channel, sequence: 5, version: 3, release: Digest::of(b"") }
}

fn signed<T: Document>(document: &T) -> Vec<u8> {
    Signed::sign(document, &KEY).unwrap().as_bytes().to_vec()
}

/// Whatever an origin does to a file, only what was signed passes.
fn file<T: Document + Debug + PartialEq>(data: &[u8], genuine: &T) -> bool {
    let Ok(parsed) = Signed::<T>::parse(data) else { return false };
    assert_eq!(parsed.as_bytes(), data);
    let verified = parsed.verify(|key| *key == KEY.public());
    verified.inspect(|(document, _)| assert_eq!(document, genuine)).is_ok()
}

fn json_seeds<T: Document>(document: &T) -> Vec<Vec<u8>> {
    let json = signed(document).split(|&byte| byte == b'\n').nth(1).unwrap().to_vec();
    vec![[br#"{"requires":[],"new":[1.5,null],"#, &json[1..]].concat(), json]
}

/// A tenant can sign any bytes.
fn json<T: Document + Debug + PartialEq>(json: &[u8]) -> Option<T> {
    static SIGNER: LazyLock<SigningKey> = LazyLock::new(|| SigningKey::from_bytes(&SEED));
    let mut file = [format!("rekindle-{} 1\n", T::KIND).as_bytes(), json, b"\n"].concat();
    let signature = hex::encode(SIGNER.sign(&file).to_bytes());
    file.extend(format!("ed25519 {} {signature}\n", KEY.public()).bytes());
    let (document, _) = Signed::<T>::parse(&file).ok()?.verify(|_| true).ok()?;
    assert!(self::file(&signed(&document), &document));
    Some(document)
}

fn manifest_json(data: &[u8]) -> bool {
    let Some(manifest) = json::<Manifest>(data) else { return false };
    let pointers = manifest.streams.values().flat_map(|stream| [stream.index, stream.dictionary]);
    for Pointer { location, .. } in pointers.flatten() {
        let (_, pack) = manifest.packs.find(location).expect("a pointer lies in a pack");
        assert!(pack.start < location.offset && location.end() <= pack.end);
    }
    true
}

fn key(data: &[u8]) -> bool {
    let public = PublicKey::from_pem(data)
        .inspect(|key| assert_eq!(PublicKey::from_pem(key.to_pem().as_bytes()), Ok(*key)));
    let secret = SecretKey::from_pem(data).inspect(|key| {
        assert_eq!(SecretKey::from_pem(key.to_pem().as_bytes()).unwrap().public(), key.public());
    });
    public.is_ok() || secret.is_ok()
}

fn name(data: &[u8]) -> bool {
    let text = String::from_utf8_lossy(data);
    if let Ok(digest) = text.parse::<Digest>() {
        assert!(digest.to_string().eq_ignore_ascii_case(&text));
    }
    let image = match text.parse::<ImageRef>() {
        Ok(image) => image,
        Err(error) => {
            assert!(!error.to_string().contains(char::is_control), "an error is one plain line");
            return false;
        }
    };
    assert_eq!(image.to_string().parse().as_ref(), Ok(&image));
    let path = match &image.selector {
        Selector::Channel(channel) => layout::channel(&image.name, channel),
        Selector::Version(version) => layout::release(&image.name, *version),
    };
    let plain = |part: &str| !part.is_empty() && !part.starts_with('.') && part.is_ascii();
    assert_eq!(path.split('/').map(plain).collect::<Vec<_>>(), [true; 3], "{path}");
    true
}
