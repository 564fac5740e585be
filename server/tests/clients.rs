//! The server as curl sees it, and as clients that stall or send nonsense do.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;
use std::thread;
use std::time::Duration;

use rekindle_server::{Config, Limits, Server, TlsFiles};
use tempfile::TempDir;

const PACK: &str = "/os/packs/p";
const PACK_SIZE: usize = 1_000_000;

struct Site {
    scratch: TempDir,
    pack: Vec<u8>,
}

impl Site {
    fn new() -> Self {
        let mut site = Self { scratch: tempfile::tempdir().unwrap(), pack: vec![0; PACK_SIZE] };
        fastrand::Rng::with_seed(1).fill(&mut site.pack);
        for folder in ["packs", "channels", ".unfinished"] {
            fs::create_dir_all(site.path("repo/os").join(folder)).unwrap();
        }
        fs::write(site.path("repo/os/packs/p"), &site.pack).unwrap();
        fs::write(site.path("repo/os/channels/latest"), "channel").unwrap();
        site
    }

    fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    fn config(&self) -> Config {
        Config { repo: self.path("repo"), listen: "127.0.0.1:0".parse().unwrap(), tls: None }
    }

    fn serve(&self, limits: Limits) -> SocketAddr {
        start(Server::bind(self.config()).unwrap().with_limits(limits))
    }

    fn certify(&self, name: &str) -> TlsFiles {
        let cert = self.path(&format!("{name}.crt"));
        let key = self.path(&format!("{name}.key"));
        let mut openssl = Command::new("openssl");
        openssl.args("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes".split(' '));
        openssl.args(["-subj", "/CN=origin", "-addext", "subjectAltName=IP:127.0.0.1"]);
        let output = openssl.arg("-out").arg(&cert).arg("-keyout").arg(&key).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        TlsFiles { cert, key }
    }
}

fn start(server: Server) -> SocketAddr {
    let address = server.local_addr();
    thread::spawn(|| server.run());
    address
}

fn curl(arguments: &[&str]) -> Vec<u8> {
    let mut curl = Command::new("curl");
    curl.args(["-q", "-sS", "--noproxy", "*", "--path-as-is", "--max-time", "60"]);
    let output = curl.args(arguments).output().expect("curl is installed");
    assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// The lines of the head, and the body.
fn fetch(address: SocketAddr, path: &str, arguments: &[&str]) -> (Vec<String>, Vec<u8>) {
    let reply = curl(&[&["-i", &format!("http://{address}{path}")], arguments].concat());
    let end = reply.windows(4).position(|bytes| bytes == b"\r\n\r\n").unwrap();
    let head = str::from_utf8(&reply[..end]).unwrap().lines().map(str::to_owned).collect();
    (head, reply[end + 4..].to_vec())
}

fn connect(address: SocketAddr, request: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    socket.write_all(request).unwrap();
    socket
}

/// All that the server sends before it closes the connection, which it must.
fn rest(mut socket: TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Err(error) = socket.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
    bytes
}

#[test]
fn files_and_ranges_come_with_few_and_right_headers() {
    let site = Site::new();
    let address = site.serve(Limits::default());
    let (whole, body) = fetch(address, PACK, &[]);
    assert!(whole[0] == "HTTP/1.1 200 OK" && body == site.pack, "{whole:?}");
    assert_eq!(fetch(address, PACK, &["--head"]), (whole, Vec::new()));

    let (head, body) = fetch(address, PACK, &["-r", "1000-300999"]);
    let expected = [
        "HTTP/1.1 206 Partial Content",
        "content-range: bytes 1000-300999/1000000",
        "cache-control: max-age=31536000",
        "content-length: 300000",
    ];
    assert!(head == expected && body == site.pack[1000..301_000], "{head:?}");
    assert_eq!(fetch(address, PACK, &["-r", "999990-2000000"]).1, site.pack[999_990..]);
    assert!(fetch(address, PACK, &["-r", "0-9", "-H", "If-Range: \"x\""]).1 == site.pack);
    let (head, _) = fetch(address, PACK, &["-r", "1000000-"]);
    assert!(head[0].contains("416") && head.contains(&"content-range: bytes */1000000".into()));

    for (path, status) in [("/os/channels/latest?x=1", "200"), ("/os/releases/9", "404")] {
        let (head, _) = fetch(address, path, &[]);
        assert!(head[0].contains(status) && head.contains(&"cache-control: no-cache".into()));
    }
    assert!(fetch(address, PACK, &["-X", "DELETE"]).0[0].contains("405"));

    let url = format!("http://{address}/os/channels/latest");
    assert_eq!(curl(&["-w", " %{num_connects} ", &url, &url]), b"channel 1 channel 0 ");
}

#[test]
fn nothing_hidden_or_outside_is_served() {
    let site = Site::new();
    fs::write(site.path("secret"), "secret").unwrap();
    fs::write(site.path("repo/os/.unfinished/secret"), "secret").unwrap();
    for (target, link) in [
        (site.path("secret"), "absolute"),
        ("../secret".into(), "relative"),
        ("..".into(), "parent"),
        ("os/.unfinished".into(), "hidden"),
        ("loop".into(), "loop"),
        ("os".into(), "alias"),
    ] {
        symlink(target, site.path("repo").join(link)).unwrap();
    }
    rustix::fs::mkfifoat(rustix::fs::CWD, site.path("repo/fifo"), 0o600.into()).unwrap();
    let address = site.serve(Limits::default());

    let absolute = format!("/{}", site.path("secret").display());
    let long = "/x".repeat(4000);
    let paths = "/../secret /%2e%2e/secret /os/..%2f..%2fsecret /os/.unfinished/secret /absolute \
        /relative /parent/secret /hidden/secret /loop /fifo / /os/packs /os/packs/p/x /os%00 /%ff";
    for path in paths.split(' ').chain([&*absolute, &*long]) {
        let (head, body) = fetch(address, path, &[]);
        assert!(head[0].contains("404") && body.is_empty(), "{path}: {head:?}");
    }
    assert_eq!(fetch(address, "/alias/channels/lat%65st", &[]).1, b"channel");
}

#[test]
fn a_client_that_stalls_loses_its_place_to_the_next() {
    let site = Site::new();
    File::create(site.path("repo/huge")).unwrap().set_len(1 << 40).unwrap();
    let time = Duration::from_millis(300);
    let address = site.serve(Limits { connections: 1, request_time: time, write_time: time });
    for request in [
        "",
        "GET / HTTP/1.1\r\nhost",
        "GET /os/channels/latest HTTP/1.1\r\n\r\n",
        "GET /os/channels/latest HTTP/1.1\r\ncontent-length: 100\r\n\r\n",
        "GET /huge HTTP/1.1\r\n\r\n",
    ] {
        let stalled = connect(address, request.as_bytes());
        assert_eq!(fetch(address, "/os/channels/latest", &[]).1, b"channel");
        assert!(rest(stalled).len() < 64 << 20, "{request}");
    }
}

#[test]
fn connections_beyond_the_limit_wait() {
    let site = Site::new();
    let address = site.serve(Limits { connections: 1, ..Limits::default() });
    let first = connect(address, b"");
    let mut second = connect(address, b"GET /os/channels/latest HTTP/1.0\r\n\r\n");
    second.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
    assert_eq!(second.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    drop(first);
    second.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    assert!(rest(second).ends_with(b"channel"));
}

#[test]
fn nonsense_and_a_shrinking_file_end_only_their_connection() {
    let site = Site::new();
    let huge = File::create(site.path("repo/huge")).unwrap();
    huge.set_len(1 << 40).unwrap();
    let address = site.serve(Limits::default());
    assert!(rest(connect(address, &site.pack[..100])).starts_with(b"HTTP/1.1 400"));
    let endless = [b"GET / HTTP/1.1\r\nx: ", &[b'x'; 64 << 10][..]].concat();
    assert!(!rest(connect(address, &endless)).starts_with(b"HTTP/1.1 404"));

    let mut reader = connect(address, b"GET /huge HTTP/1.1\r\n\r\n");
    reader.read_exact(&mut [0; 1000]).unwrap();
    huge.set_len(0).unwrap();
    assert!(rest(reader).len() < 64 << 20);
    assert!(fetch(address, PACK, &[]).1 == site.pack);
}

#[test]
fn tls_serves_the_same_bytes() {
    let site = Site::new();
    let tls = site.certify("origin");
    let server = Server::bind(Config { tls: Some(tls.clone()), ..site.config() }).unwrap();
    let url = server.url() + PACK;
    start(server);
    assert!(curl(&["--cacert", tls.cert.to_str().unwrap(), &url]) == site.pack);
}

#[test]
fn a_failure_to_start_is_one_line_that_names_its_cause() {
    let site = Site::new();
    let ours = site.certify("ours");
    let other = site.certify("other");
    let tls = |cert: &PathBuf, key: &PathBuf| Config {
        tls: Some(TlsFiles { cert: cert.clone(), key: key.clone() }),
        ..site.config()
    };
    let garbled = site.path("garbled.crt");
    fs::write(&garbled, "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n").unwrap();
    for (config, words) in [
        (Config { listen: site.serve(Limits::default()), ..site.config() }, "it is in use"),
        (Config { repo: site.path("absent"), ..site.config() }, "cannot serve"),
        (tls(&site.path("absent"), &ours.key), "No such file"),
        (tls(&ours.key, &ours.key), "no whole PEM certificate"),
        (tls(&garbled, &ours.key), "not valid X.509"),
        (tls(&ours.cert, &ours.cert), "PEM private key"),
        (tls(&ours.cert, &other.key), "does not belong to the certificate"),
    ] {
        let refusal = Server::bind(config).err().expect(words).to_string();
        assert!(refusal.contains(words) && !refusal.contains('\n'), "{refusal}");
    }
}

#[test]
fn a_certificate_and_a_key_are_read_as_editors_save_them() {
    let site = Site::new();
    let files = site.certify("ours");
    let marked =
        |path| format!("\u{feff}{}", fs::read_to_string(path).unwrap().replace('\n', "\r\n"));
    let utf16: Vec<u8> = marked(&files.key).encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(&files.cert, marked(&files.cert)).unwrap();
    fs::write(&files.key, utf16).unwrap();
    let server = Server::bind(Config { tls: Some(files), ..site.config() }).unwrap();
    assert!(server.url().starts_with("https://"));
}
