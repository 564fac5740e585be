//! What web servers, buckets and registries reply, and the files that hold credentials for them.
//!
//! The replies come from a script in place of the network, so no input can lead to a connection.
//! Each is a status, lines of headers, an empty line and a body, and ends at a byte 0x1e.

use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex};

use hyper::Response;
use rekindle_repo::{Credentials, FetchError, Origin, Script, registry_login};
use tokio::runtime::Runtime;

use crate::Parser;
use crate::input::Input;
use crate::stand_ins::MemoryFile;

pub(super) const PARSERS: &[Parser] = &[
    Parser { run: replies, seeds: replies_seeds },
    Parser { run: aws_file, seeds: || vec![AWS_FILE.into()] },
    Parser { run: docker_file, seeds: || DOCKER_FILES.map(Vec::from).into() },
];

const END: u8 = 0x1e;
const SECRET: &str = "hunter2hunter2";
const AWS_FILE: &str = "[default]\r\naws_access_key_id = A\naws_secret_access_key = hunter2hunter2\n\
                        ; note\naws_session_token = hunter2hunter2\n[profile b]\nrole_arn = r\n";
const DOCKER_FILES: [&str; 3] = [
    r#"{"auths": {"origin.invalid": {"username": "me", "password": "hunter2hunter2"}}}"#,
    r#"{"auths": {"https://origin.invalid/v1/": {"identitytoken": "hunter2hunter2"}}}"#,
    r#"{"credsStore": "x", "credHelpers": {"a": "b"}, "auths": {"origin.invalid": {"auth": "YTpi"}}}"#,
];
const WEB: &str = "https://me:hunter2hunter2@origin.invalid/repo";
const BUCKET: &str = "s3://bucket/repo";
const REGISTRY: &str = "oci://origin.invalid/repo";
const FILE_LIMIT: usize = 100;

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap());

fn credentials(file: &Path) -> Credentials {
    Credentials {
        aws_credentials: Some(file.into()),
        aws_endpoint: Some("https://origin.invalid".to_owned()),
        docker_config: Some(file.into()),
        ..Credentials::default()
    }
}

fn reply(bytes: &[u8]) -> Option<Response<Vec<u8>>> {
    let mut parts = bytes.split_inclusive(|&byte| byte == b'\n');
    let (mut reply, mut rest) =
        (Response::builder().status(parts.next()?.trim_ascii()), Vec::new());
    for line in parts.by_ref().map(<[u8]>::trim_ascii).take_while(|line| !line.is_empty()) {
        let colon = line.iter().position(|&byte| byte == b':')?;
        reply = reply.header(&line[..colon], line[colon + 1..].trim_ascii());
    }
    parts.for_each(|part| rest.extend(part));
    reply.body(rest).ok()
}

fn origin(address: &'static str, file: &MemoryFile, replies: &[u8]) -> Origin {
    let replies = Vec::from_iter(replies.split(|&byte| byte == END).map(reply));
    let replies = Mutex::new(replies.into_iter());
    let script = Script(Arc::new(move |url, headers| {
        let login = headers.get("authorization").map(|value| value.as_bytes());
        // Only a registry's password may go elsewhere: to its token service, and only under TLS.
        let is_for_tokens = address == REGISTRY && login.is_some_and(|it| it.starts_with(b"Basic"));
        let (_, host) = url.strip_prefix("https://").map_or(("", ""), |rest| {
            let authority = rest.split('/').next().unwrap_or_default();
            authority.rsplit_once('@').unwrap_or(("", authority))
        });
        let is_allowed = host == "origin.invalid" || is_for_tokens && !host.is_empty();
        assert!(login.is_none() || is_allowed, "credentials went to {url}");
        replies.lock().unwrap().next().flatten()
    }));
    Origin::scripted(address, credentials(&file.path()), script).unwrap()
}

fn holds_secret(bytes: &[u8]) -> bool {
    String::from_utf8_lossy(bytes).to_lowercase().contains(SECRET)
}

/// Whether it is a success. A failure is one line, and quotes no secret that the origin did not.
fn judge<T>(outcome: Result<T, FetchError>, may_quote: bool) -> bool {
    let Err(error) = outcome else { return true };
    let reason = error.to_string();
    assert!(!reason.contains(char::is_control), "{reason:?}");
    assert!(may_quote || !holds_secret(reason.as_bytes()), "{reason}");
    false
}

fn replies(data: &[u8]) -> bool {
    let mut input = Input(data);
    let (address, file) = match input.u8() % 4 {
        0 => (WEB, ""),
        1 => (BUCKET, AWS_FILE),
        login => (REGISTRY, DOCKER_FILES[usize::from(login) - 2]),
    };
    let (call, start, length) = (input.u8() % 4, u64::from(input.u8()), 1 + u64::from(input.u8()));
    let file = MemoryFile::new(file.as_bytes());
    let origin = origin(address, &file, input.0);
    let outcome = RUNTIME.block_on(async {
        match call {
            0 => assert!(origin.read_file("os/releases/1", FILE_LIMIT).await?.len() <= FILE_LIMIT),
            1 => {
                let bytes = origin.read_range("os/packs/ab", start..start + length).await?;
                assert!((1..=length).contains(&(bytes.len() as u64)));
            }
            _ => {
                let folder = if call == 2 { "os/releases" } else { "" };
                let next = origin.list_page(folder, None).await?;
                origin.list_page(folder, next.as_deref()).await?;
            }
        }
        Ok(())
    });
    judge(outcome, holds_secret(data))
}

fn replies_seeds() -> Vec<Vec<u8>> {
    let challenge =
        "401\nwww-authenticate: Bearer realm=\"/token\",service=\"s\",scope=\"a b\"\n\n";
    let manifest = r#"{"layers":[{"mediaType":"application/vnd.rekindle.file.v1","data":"aGk="}]}"#;
    let page = |more: &str| {
        let keys = "<Contents><Key>repo/os/releases/1</Key></Contents>";
        let folders = "<CommonPrefixes><Prefix>repo/os/</Prefix></CommonPrefixes>";
        format!("200\n\n<ListBucketResult>{more}{keys}{folders}</ListBucketResult>")
    };
    let truncated =
        "<IsTruncated>true</IsTruncated><NextContinuationToken>n</NextContinuationToken>";
    let seeds: [(u8, u8, &[&str]); 9] = [
        (
            0,
            0,
            &["302\nlocation: https://cdn.invalid/a\n\n", "200\ncontent-encoding: identity\n\nhi"],
        ),
        (0, 1, &["206\ncontent-range: bytes 2-3/9\n\nab", "206\ncontent-range: bytes 4-5/9\n\ncd"]),
        (0, 1, &["206\ncontent-type: multipart/byteranges\n\n--b\r\n\r\nabcd\r\n--b--"]),
        (1, 1, &["200\nretry-after: Wed, 21 Oct 2015 07:28:00 GMT\n\n<Code>ExpiredToken</Code>"]),
        (1, 2, &[&page(truncated), &page("<IsTruncated>false</IsTruncated>")]),
        (2, 0, &[challenge, "200\n\n{\"token\":\"t\"}", &format!("200\n\n{manifest}")]),
        (3, 1, &[challenge, "200\n\n{\"access_token\":\"t\"}", "206\n\nabcd"]),
        (
            2,
            2,
            &[
                "200\nlink: </v2/more>; rel=\"next\"\n\n{\"tags\":[\"releases-1\"]}",
                "200\n\n{\"tags\":null}",
            ],
        ),
        (
            2,
            3,
            &[
                "401\nwww-authenticate: Basic\n\n",
                "200\n\n{\"repositories\":[\"repo/os\"]}",
                "200\n\n{\"tags\":[]}",
            ],
        ),
    ];
    let seed = |(kind, call, replies): (u8, u8, &[&str])| {
        [&[kind, call, 2, 3], replies.join("\x1e").as_bytes()].concat()
    };
    seeds.map(seed).into()
}

/// Whatever keys it yields, a request can be signed with them.
fn aws_file(data: &[u8]) -> bool {
    let file = MemoryFile::new(data);
    let origin = origin(BUCKET, &file, b"200\n\nhi");
    judge(RUNTIME.block_on(origin.read_file("os/releases/1", FILE_LIMIT)), false)
}

fn docker_file(data: &[u8]) -> bool {
    let file = MemoryFile::new(data);
    let origin = origin(REGISTRY, &file, b"401\n\n\x1e401\nwww-authenticate: Bearer realm=t\n\n");
    judge(RUNTIME.block_on(origin.read_file("os/releases/1", FILE_LIMIT)), false);
    matches!(registry_login(Some(&credentials(&file.path())), "origin.invalid"), Ok(Some(_)))
}
