//! Starts other people's servers, with every port on loopback. `./dev e2e` puts them in place.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use rekindle_e2e::{Cmd, Process, Scratch, project_root, wait_until};
use serde_json::json;

use super::mock::{Mock, Reply};

pub const USER: &str = "publisher";
/// The password, and the secret of each key. No output may hold it.
pub const SECRET: &str = "s3cr3t-w0rd";
pub const WRITER_KEY: &str = "writer-key";
pub const READER_KEY: &str = "reader-key";
const START_TIME: Duration = Duration::from_secs(100);

fn tool(path: &str) -> Cmd {
    let path = project_root().join("target/tools").join(path);
    assert!(path.exists(), "there is no {path:?}; run this through ./dev");
    Cmd::new(path)
}

/// Below the ports that the kernel hands out, so that it stays free until its server starts.
fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(12_000..30_000).into());
    let ports = std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::Relaxed));
    ports.take(1000).find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

/// Writes a certificate that signs itself and its key, and returns their paths.
pub fn certificate(folder: &Path, name: &str) -> [PathBuf; 2] {
    let [certificate, key] = ["crt", "key"].map(|kind| folder.join(format!("{name}.{kind}")));
    let words = "req -x509 -newkey rsa:2048 -nodes -addext subjectAltName=IP:127.0.0.1,IP:0.0.0.0";
    let openssl = Cmd::new("openssl").args(words.split(' ')).flag("-subj", format!("/CN={name}"));
    openssl.flag("-out", &certificate).flag("-keyout", &key).ok();
    [certificate, key]
}

pub struct Running {
    /// With its port.
    pub host: String,
    pub url: String,
    _process: Process,
    pub scratch: Scratch,
}

impl Running {
    fn start(command: Cmd, port: u16, scratch: Scratch) -> Self {
        let mut process = command.current_dir(scratch.root()).env("HOME", scratch.root()).spawn();
        let host = format!("127.0.0.1:{port}");
        wait_until("a server to listen", START_TIME, || {
            assert!(process.is_running(), "{}", process.kill());
            TcpStream::connect(&host).is_ok()
        });
        Self { url: format!("http://{host}"), host, _process: process, scratch }
    }
}

/// Serves `root`. `settings` go into its `server` block.
pub fn nginx(root: &Path, settings: &str) -> Running {
    let (scratch, port) = (Scratch::default(), free_port());
    let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let folders = folders.map(|kind| format!("{kind}_temp_path {kind};")).concat();
    let config = format!(
        "daemon off; master_process off; pid pid; events {{}}
         http {{ access_log access.log; {folders}
                 server {{ listen 127.0.0.1:{port}; root {root:?}; {settings} }} }}"
    );
    fs::write(scratch.path("nginx.conf"), config).unwrap();
    let nginx = tool("nginx/usr/sbin/nginx").args(["-e", "stderr", "-c", "nginx.conf", "-p"]);
    Running::start(nginx.arg(scratch.root()), port, scratch)
}

fn registry(scratch: Scratch, auth: serde_json::Value, tls: Option<&[PathBuf; 2]>) -> Running {
    let port = free_port();
    let mut config = json!({
        "version": "0.1",
        "log": { "level": "error", "accesslog": { "disabled": true } },
        "storage": {
            "filesystem": { "rootdirectory": scratch.path("storage") },
            "delete": { "enabled": true },
        },
        "http": { "addr": format!("127.0.0.1:{port}"), "secret": "for uploads" },
        "auth": auth,
    });
    if let Some([certificate, key]) = tls {
        config["http"]["tls"] = json!({ "certificate": certificate, "key": key });
    }
    fs::write(scratch.path("config.yml"), config.to_string()).unwrap();
    Running::start(registry_program().args(["serve", "config.yml"]), port, scratch)
}

pub fn registry_program() -> Cmd {
    tool("docker-registry/usr/bin/docker-registry")
}

pub fn registry_with_password(tls: Option<&[PathBuf; 2]>) -> Running {
    let scratch = Scratch::default();
    let bcrypt = "print crypt($ARGV[0], q{$2b$04$abcdefghijklmnopqrstuu})";
    let hash = Cmd::new("perl").args(["-e", bcrypt, SECRET]).ok().stdout;
    fs::write(scratch.path("htpasswd"), format!("{USER}:{hash}\n")).unwrap();
    registry(scratch, json!({ "htpasswd": { "realm": "test", "path": "htpasswd" } }), tls)
}

pub fn basic_login() -> String {
    BASE64_STANDARD.encode(format!("{USER}:{SECRET}"))
}

/// A registry, and its token service. `life` gives the seconds that the next token is to last.
pub fn registry_with_tokens(life: impl Fn() -> u64 + Send + Sync + 'static) -> (Running, Mock) {
    /// How long the registry goes on taking a token that has expired.
    const LEEWAY: u64 = 60;
    let scratch = Scratch::default();
    let [certificate, key] = certificate(scratch.root(), "issuer");
    let pem = fs::read_to_string(&certificate).unwrap();
    let chain: String = pem.lines().filter(|line| !line.starts_with('-')).collect();
    let service = Mock::start(move |request| {
        let form = format!("{}&{}", request.target, String::from_utf8_lossy(&request.body));
        let form = form.replace("%3A", ":").replace("%2F", "/").replace("%2C", ",");
        let is_known = request.headers.get("authorization")
            == Some(&format!("Basic {}", basic_login()))
            || request.method == "POST" && form.contains(&format!("refresh_token={SECRET}"));
        if !is_known {
            return Reply::new(401, format!("who is {request:?}?"));
        }
        let scopes = form.split(['?', '&']).filter_map(|pair| pair.strip_prefix("scope="));
        let access = scopes.map(|scope| {
            let parts: Vec<_> = scope.split(':').collect();
            json!({ "type": parts[0], "name": parts[1], "actions": Vec::from_iter(parts[2].split(',')) })
        });
        let claims = json!({
            "iss": "issuer", "aud": "registry", "sub": USER, "nbf": 0,
            "exp": now() + life() - LEEWAY, "access": Vec::from_iter(access),
        });
        let header = json!({ "typ": "JWT", "alg": "RS256", "x5c": [chain] });
        let signed = [header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
        let (signed, files) = (signed.join("."), Scratch::default());
        fs::write(files.path("signed"), &signed).unwrap();
        let sign = Cmd::new("openssl").args(["dgst", "-sha256", "-out", "signature", "-sign"]);
        sign.arg(&key).arg("signed").current_dir(files.root()).ok();
        let signature = BASE64_URL_SAFE_NO_PAD.encode(fs::read(files.path("signature")).unwrap());
        let field = if request.method == "POST" { "access_token" } else { "token" };
        Reply::new(200, json!({ field: format!("{signed}.{signature}") }).to_string())
    });
    let auth = json!({ "token": {
        "realm": format!("{}/token", service.url), "service": "registry",
        "issuer": "issuer", "rootcertbundle": certificate,
    } });
    (registry(scratch, auth, None), service)
}

/// An S3 server with the bucket `images`. It is slow to start, so cases that overlap share it.
pub fn seaweed() -> Arc<Running> {
    static SHARED: Mutex<Weak<Running>> = Mutex::new(Weak::new());
    let mut shared = SHARED.lock().unwrap();
    let server = shared.upgrade().unwrap_or_else(|| Arc::new(start_seaweed()));
    *shared = Arc::downgrade(&server);
    server
}

fn start_seaweed() -> Running {
    let (scratch, port) = (Scratch::default(), free_port());
    let identity = |key: &str, actions: &[&str]| json!({ "name": key, "credentials": [{ "accessKey": key, "secretKey": SECRET }], "actions": actions });
    let identities = [
        identity(WRITER_KEY, &["Admin", "Read", "List", "Write"]),
        identity(READER_KEY, &["Read"]),
    ];
    fs::write(scratch.path("s3.json"), json!({ "identities": identities }).to_string()).unwrap();
    let flags = "server -ip=127.0.0.1 -ip.bind=127.0.0.1 -dir=. -master.telemetry=false \
        -master.peers=none -master.volumeSizeLimitMB=256 -volume.max=32 -volume.minFreeSpace=0 \
        -filer -filer.localSocket=filer.sock \
        -s3 -s3.config=s3.json -s3.localSocket=s3.sock -s3.port.iceberg=0 -s3.iam=false";
    let ports = ["master", "volume", "filer"].map(|part| format!("-{part}.port={}", free_port()));
    let more_ports = ["master", "volume", "filer", "s3"]
        .map(|part| format!("-{part}.port.grpc={}", free_port()));
    let weed =
        tool("seaweedfs/bin/weed").args(flags.split_whitespace()).args(ports).args(more_ports);
    let server = Running::start(weed.arg(format!("-s3.port={port}")), port, scratch);
    for path in ["images", "images/ready"] {
        wait_until("the bucket", START_TIME, || s3_curl(&server, "PUT", path).status.success());
    }
    server
}

/// A request by an independent client. A `PUT` writes one byte, or makes a bucket.
pub fn s3_curl(server: &Running, method: &str, path: &str) -> rekindle_e2e::Output {
    let curl = Cmd::new("curl").args(["-sSf", "--aws-sigv4", "aws:amz:us-east-1:s3", "-X", method]);
    let curl = if method == "PUT" && path.contains('/') { curl.flag("--data", "x") } else { curl };
    curl.flag("--user", format!("{WRITER_KEY}:{SECRET}"))
        .flag("--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD")
        .arg(format!("{}/{path}", server.url))
        .run()
}
