//! Origins: a folder, and a scripted server that gets HTTP wrong in the ways that real ones do.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, thread};

use rekindle_repo::{Credentials, FetchError, Origin, OriginOptions, Repository};

fn origin(address: &str) -> Origin {
    Origin::new(address, &OriginOptions::default()).unwrap()
}

#[track_caller]
fn lacks<T: std::fmt::Debug>(result: Result<T, FetchError>, words: &str) {
    let expected = matches!(&result, Err(FetchError::Refused { reason }) if reason.contains(words));
    assert!(expected, "{result:?}");
}

#[track_caller]
fn away<T: std::fmt::Debug>(result: Result<T, FetchError>, words: &str) -> Option<Duration> {
    match result {
        Err(FetchError::Unreachable { reason, retry_after }) if reason.contains(words) => {
            retry_after
        }
        other => panic!("{other:?}"),
    }
}

/// The head of each request, after the number of its connection.
type Log = Arc<Mutex<Vec<(usize, String)>>>;

/// Has `answer` deal with each request, by its number. It returns whether to keep the connection.
fn server(answer: impl Fn(usize, &TcpStream) -> bool + Send + Sync + 'static) -> (String, Log) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let log = Log::default();
    let answer = Arc::new(answer);
    let shared = log.clone();
    thread::spawn(move || {
        for (connection, socket) in listener.incoming().flatten().enumerate() {
            let log = shared.clone();
            let answer = answer.clone();
            thread::spawn(move || {
                let mut lines = BufReader::new(&socket).lines().map_while(Result::ok).peekable();
                while lines.peek().is_some() {
                    let head: Vec<_> = lines.by_ref().take_while(|line| !line.is_empty()).collect();
                    let mut log = log.lock().unwrap();
                    let number = log.len();
                    log.push((connection, head.join("\n")));
                    drop(log);
                    if !answer(number, &socket) {
                        break;
                    }
                }
            });
        }
    });
    (address, log)
}

fn reply(head: &str, body: &str) -> String {
    format!("HTTP/1.1 {head}\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}

fn partial(range: &str, body: &str) -> String {
    reply(&format!("206 OK\r\ncontent-range: bytes {range}"), body)
}

/// Sends `replies` in turn, and closes the connection after the last, or in place of an empty one.
fn scripted(replies: &[String]) -> (String, Log) {
    let replies = replies.to_vec();
    server(move |number, mut socket| {
        let Some(reply) = replies.get(number).filter(|reply| !reply.is_empty()) else {
            return false;
        };
        socket.write_all(reply.as_bytes()).is_ok() && number + 1 < replies.len()
    })
}

/// Asks for "2345" of "0123456789".
async fn middle(replies: &[String]) -> Result<String, FetchError> {
    let origin = origin(&format!("http://{}", scripted(replies).0));
    Ok(String::from_utf8(origin.read_range("os/packs/p", 2..6).await?.to_vec()).unwrap())
}

#[tokio::test]
async fn a_folder_is_read_and_its_absence_is_told_from_a_file_s() {
    let scratch = tempfile::tempdir().unwrap();
    let root = scratch.path().join("repo");
    let origin = origin(&format!("{}/", root.display()));
    assert_eq!(origin.to_string(), root.display().to_string());
    away(origin.read_file("f", 10).await, "f: the folder is not there");

    fs::create_dir(&root).unwrap();
    lacks(origin.read_file("f", 10).await, "f: not found");
    fs::write(root.join("f"), "0123456789").unwrap();
    assert_eq!(origin.read_file("f", 10).await.unwrap(), "0123456789");
    lacks(origin.read_file("f", 9).await, "larger than 9");
    assert_eq!(origin.read_range("f", 2..6).await.unwrap(), "2345");
    assert_eq!(origin.read_range("f", 8..u64::MAX).await.unwrap(), "89");
    lacks(origin.read_range("f", 10..12).await, "cut short");

    rustix::fs::mkfifoat(rustix::fs::CWD, root.join("fifo"), 0o600.into()).unwrap();
    lacks(origin.read_file("fifo", 10).await, "not a plain file");
}

#[tokio::test]
async fn requests_are_terse_and_share_a_connection() {
    let (address, log) = scripted(&[reply("200 OK", "hello"), partial("2-5/10", "2345")]);
    let origin = origin(&format!("http://{address}/under/"));
    assert_eq!(origin.read_file("a", 5).await.unwrap(), "hello");
    assert_eq!(origin.clone().read_range("b", 2..6).await.unwrap(), "2345");
    let version = env!("CARGO_PKG_VERSION");
    let headers = format!("accept: */*\nuser-agent: rekindle/{version}\nhost: {address}");
    let expected = [
        (0, format!("GET /under/a HTTP/1.1\n{headers}")),
        (0, format!("GET /under/b HTTP/1.1\nrange: bytes=2-5\n{headers}")),
    ];
    assert_eq!(*log.lock().unwrap(), expected);
}

#[tokio::test]
async fn a_connection_that_the_server_closed_is_no_failure() {
    let (address, log) = scripted(&[reply("200 OK", "1"), String::new(), reply("200 OK", "2")]);
    let origin = origin(&format!("http://{address}"));
    assert_eq!(origin.read_file("a", 5).await.unwrap(), "1");
    assert_eq!(origin.read_file("a", 5).await.unwrap(), "2");
    assert_eq!(log.lock().unwrap().len(), 3);
}

#[tokio::test]
async fn any_reply_that_holds_the_range_is_used() {
    for replies in [
        &[reply("200 OK", "0123456789")][..],
        &[partial("0-9/10", "0123456789")],
        &[partial("2-5/*", "2345")],
        &[partial("2-9/10", "23456789")],
        &[partial("1-7/10", "1234567")],
        &[partial("2-6/10", "2345")],
        &[partial("0-3/10", "2345")],
        &[partial("5-2/10", "2345")],
        &[partial("0-18446744073709551615/10", "2345")],
        &[reply("206 OK", "2345")],
        &[reply("200 OK", "2345")],
        &[reply("200 OK\r\ncontent-range: bytes 1-7/10", "1234567")],
        &[reply("206 OK\r\ncontent-encoding: gzip\r\ncontent-range: bytes 2-5/10", "2345")],
        &[reply(
            "206 OK\r\ncontent-type: multipart/byteranges; boundary=b",
            "\r\n--b\r\ncontent-range: bytes 2-5/10\r\n\r\n2345\r\n--b--\r\n",
        )],
        &[partial("2-3/10", "23"), partial("4-5/10", "45")],
        &[reply("302 Found\r\nlocation: /elsewhere", ""), partial("2-5/10", "2345")],
    ] {
        assert_eq!(middle(replies).await.unwrap(), "2345", "{replies:?}");
    }
    assert_eq!(middle(&[partial("2-3/4", "23")]).await.unwrap(), "23");
    assert_eq!(middle(&[reply("200 OK", "01234")]).await.unwrap(), "234");
}

#[tokio::test]
async fn useless_replies_are_not_waited_for() {
    for (reply, words) in [
        (reply("404 Not Found", "<html>"), "os/packs/p: not found"),
        (reply("403 Forbidden", ""), "403"),
        (reply("416 No", ""), "cut short"),
        (reply("200 OK", "01"), "cut short"),
        (reply("200 OK\r\ncontent-encoding: gzip", "0123456789"), "compressed"),
        (reply("204 No Content", ""), "204"),
        (reply("206 OK", "23456"), "Content-Range"),
        (partial("0-18446744073709551615/10", "234"), "Content-Range"),
        (partial("3-7/10", "34567"), "another range"),
        (partial("5-2/10", "234"), "another range"),
        (reply("206 OK\r\ncontent-type: multipart/byteranges", "2345"), "no part"),
        (reply("302 Found\r\nlocation: file:///etc/passwd", ""), "redirect"),
        ("SSH-2.0-OpenSSH\r\n\r\n".to_owned(), "not HTTP"),
    ] {
        lacks(middle(&[reply.clone(), reply]).await, words);
    }
    lacks(middle(&vec![reply("302 Found\r\nlocation: /", ""); 9]).await, "redirect");
}

#[tokio::test]
async fn passing_trouble_is_waited_for() {
    let cut = partial("2-5/10", "2345").replace("2345", "23");
    away(middle(&[cut]).await, "cut");
    away(middle(&[partial("2-5/10", "23")]).await, "cut");
    away(middle(&[]).await, "cut");
    assert_eq!(away(middle(&[reply("500 Oops", "")]).await, "500"), None);
    for (header, seconds) in [("7", 7), ("99999999", 600), ("Sun, 06 Nov 1994 08:49:37 GMT", 0)] {
        let busy = reply(&format!("429 Busy\r\nretry-after: {header}"), "");
        assert_eq!(away(middle(&[busy]).await, "429"), Some(Duration::from_secs(seconds)));
    }
    // The port of a connected socket is ours, and nothing listens on it.
    let held = TcpStream::connect(scripted(&[]).0).unwrap();
    let closed = origin(&format!("http://{}", held.local_addr().unwrap()));
    away(closed.read_file("a", 1).await, "cannot connect");
}

#[tokio::test]
async fn an_endless_reply_is_not_read_to_its_end() {
    let (address, _) = server(|_, mut socket| {
        socket.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
        while socket.write_all(&[b'x'; 4096]).is_ok() {}
        false
    });
    let origin = origin(&format!("http://{address}"));
    lacks(origin.read_file("a", 100_000).await, "larger than");
    assert_eq!(origin.read_range("a", 70_000..70_003).await.unwrap(), "xxx");
}

#[tokio::test]
async fn a_slow_drip_does_not_stretch_the_deadline() {
    let (address, _) = server(|_, mut socket| {
        socket.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
        for _ in 0..100 {
            let _ = socket.write_all(b"x");
            thread::sleep(Duration::from_millis(300));
        }
        false
    });
    away(
        origin(&format!("http://{address}")).read_file("a", 1000).await,
        "no whole answer in 10 s",
    );
}

#[tokio::test]
async fn credentials_are_sent_to_their_server_and_shown_nowhere() {
    let (other, other_log) = scripted(&[reply("404 No", "")]);
    let (address, log) = scripted(&[reply(&format!("302 See\r\nlocation: http://{other}/"), "")]);
    let origin = origin(&format!("http://me:secret@{address}/repo/?token=secret"));
    assert_eq!(
        format!("{origin} {origin:?}"),
        format!("http://{address}/repo http://{address}/repo")
    );
    assert!(!origin.read_file("a", 1).await.unwrap_err().to_string().contains("secret"));

    let (_, first) = log.lock().unwrap()[0].clone();
    assert!(
        first.contains("/repo/a?token=secret") && first.contains("Basic bWU6c2VjcmV0"),
        "{first}"
    );
    let (_, second) = other_log.lock().unwrap()[0].clone();
    assert!(!second.contains("secret") && !second.contains("Basic"), "{second}");

    for address in [
        "http://me:secret@[::1",
        "ftp://me:secret@host",
        "http://:x/?secret@",
        "s3://me:secret@bucket",
        "s3://bucket/../other",
        "s3://host:1/",
        "oci://me:secret@host",
        "oci://host/os:latest",
        "oci://",
        "",
    ] {
        let refusal = Origin::new(address, &OriginOptions::default()).unwrap_err().to_string();
        assert!(refusal.contains("name a folder") && !refusal.contains("secret"), "{refusal}");
    }
}

#[test]
fn concurrent_reads_share_one_download_and_a_cut_one_is_forgotten() {
    let pack: Arc<[u8]> = (0..1_000_000_u32).map(|at| (at % 251) as u8).collect();
    let served = pack.clone();
    let (address, log) = server(move |number, mut socket| {
        let head = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", served.len());
        let body = if number == 0 { &served[..500] } else { &served };
        socket.write_all(&[head.as_bytes(), body].concat()).is_ok() && number > 0
    });
    let origin = origin(&format!("http://{address}"));
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        away(origin.read_range("p", 1000..1010).await, "cut");
        let read = |at: u64| {
            let origin = origin.clone();
            (at as usize, tokio::spawn(async move { origin.read_range("p", at..at + 9).await }))
        };
        for (at, bytes) in (0..1_000_000).step_by(20_000).map(read).collect::<Vec<_>>() {
            assert_eq!(bytes.await.unwrap().unwrap(), pack[at..at + 9]);
        }
        lacks(origin.read_range("p", 1_000_000..1_000_001).await, "cut short");
    });
    assert_eq!(log.lock().unwrap().len(), 2);
}

fn tenant_at(address: &str) -> Credentials {
    Credentials { aws_endpoint: Some(format!("http://{address}")), ..Credentials::default() }
}

fn options(tenant: Credentials) -> OriginOptions {
    OriginOptions { credentials: Some(tenant), ..OriginOptions::default() }
}

#[test]
fn a_listing_is_read_to_its_last_page_or_not_at_all() {
    let versions = |scheme: &str, replies: &[String]| {
        let (address, log) = scripted(replies);
        let place = if scheme == "s3" { "bucket" } else { &address };
        let repository =
            Repository::new(format!("{scheme}://{place}"), &options(tenant_at(&address)));
        let versions = repository.unwrap().versions(&"os".parse().unwrap());
        versions.map(|versions| (versions, log.lock().unwrap().pop().unwrap().1))
    };
    let page = |rest: &str, version| {
        let contents = format!("<Contents><Key>os/releases/{version}</Key></Contents>");
        reply("200 OK", &format!("<ListBucketResult>{rest}{contents}</ListBucketResult>"))
    };
    let more = "<IsTruncated>true</IsTruncated><NextContinuationToken>a+/=</NextContinuationToken>";
    let pages = [page(more, 2), page("<IsTruncated>false</IsTruncated>", 1)];
    let (found, last) = versions("s3", &pages).unwrap();
    assert!(found == [1, 2] && last.contains("continuation-token=a%2B%2F%3D"), "{found:?} {last}");
    assert!(versions("s3", &[page("<IsTruncated>true</IsTruncated>", 1)]).is_err());
    assert!(versions("s3", &[page(more, 1), page(more, 1)]).is_err());

    let first = reply("200 OK\r\nlink: </more?n=1>; rel=\"next\"", r#"{"tags": ["releases-2"]}"#);
    let pages = [first.clone(), reply("200 OK", r#"{"tags": ["releases-1", "pins-3"]}"#)];
    let (found, last) = versions("oci+http", &pages).unwrap();
    assert!(found == [1, 2] && last.starts_with("GET /more?n=1 "), "{found:?} {last}");
    for scheme in ["s3", "oci+http"] {
        for body in ["<html>Please log in</html>", "{}"] {
            assert!(versions(scheme, &[reply("200 OK", body)]).is_err(), "{scheme} {body}");
        }
    }
}

#[tokio::test]
async fn a_tenant_never_borrows_the_process_s_credentials() {
    let challenge = reply("401 No\r\nwww-authenticate: Basic realm=\"r\"", "");
    // Variables cannot be set safely beside other tests, so this one runs again in a child.
    let Some(folder) = std::env::var_os("TENANT_TEST_FOLDER") else {
        let folder = tempfile::tempdir().unwrap();
        let child = std::process::Command::new(std::env::current_exe().unwrap())
            .arg("a_tenant_never_borrows")
            .envs(["TENANT_TEST_FOLDER", "DOCKER_CONFIG"].map(|name| (name, folder.path())))
            .envs([("AWS_ACCESS_KEY_ID", "own"), ("AWS_SECRET_ACCESS_KEY", "own")])
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .output()
            .unwrap();
        let output = String::from_utf8_lossy(&child.stdout);
        return assert!(output.contains("ok. 1 passed"), "{output}");
    };
    let folder = std::path::Path::new(&folder);
    let (address, log) =
        server(move |_, mut socket| socket.write_all(challenge.as_bytes()).is_ok());
    let login = |auth| format!(r#"{{"auths": {{"{address}": {{"auth": "{auth}"}}}}}}"#);
    fs::write(folder.join("config.json"), login("b3duOm93bg==")).unwrap();
    fs::write(folder.join("docker"), login("dDp0")).unwrap();
    fs::write(folder.join("aws"), "[t]\naws_access_key_id=t\naws_secret_access_key=t").unwrap();
    let mut named = Credentials {
        aws_credentials: Some("aws".into()),
        aws_profile: Some("t".to_owned()),
        docker_config: Some("docker".into()),
        ..tenant_at(&address)
    };
    named.paths_mut().for_each(|path| *path = folder.join(&path));
    for (origin, shown) in
        [("s3://bucket".to_owned(), "Credential=t/"), (format!("oci+http://{address}"), "dDp0")]
    {
        for (tenant, shown) in [(tenant_at(&address), None), (named.clone(), Some(shown))] {
            let origin = Origin::new(&origin, &options(tenant)).unwrap();
            lacks(origin.read_file("os/releases/1", 1).await, "401");
            let (_, last) = log.lock().unwrap().pop().unwrap();
            assert_eq!(last.contains("authorization"), shown.is_some(), "{last}");
            assert!(shown.is_none_or(|shown| last.contains(shown)), "{last}");
        }
    }
}
