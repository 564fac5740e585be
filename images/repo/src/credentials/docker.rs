//! Finds a registry's login where `docker login` left it: in `config.json`, or with a helper program.
//!
//! No message quotes the file or a helper's output.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use super::{Credentials, MAX_FILE_SIZE, in_home, read, variable};

const HELPER_TIME: Duration = Duration::from_secs(8);
/// The name under which Docker files the login of its own registry.
const DOCKER_HUB: &str = "https://index.docker.io/v1/";

/// Has no `Debug`, so that it cannot reach a log.
pub enum RegistryLogin {
    Password {
        user: String,
        password: String,
    },
    /// An OAuth refresh token.
    IdentityToken(String),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Config {
    auths: BTreeMap<String, Entry>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    auth: String,
    #[serde(alias = "Username")]
    username: String,
    #[serde(alias = "Secret")]
    password: String,
    identitytoken: String,
}

/// The login for `host` (with its port, if it has one): the tenant's, or else the process's. Blocks.
pub fn registry_login(
    tenant: Option<&Credentials>,
    host: &str,
) -> Result<Option<RegistryLogin>, String> {
    let path = match (tenant, variable("DOCKER_CONFIG")) {
        (Some(tenant), _) => tenant.docker_config.clone(),
        (None, Some(folder)) => Some(PathBuf::from(folder).join("config.json")),
        (None, None) => in_home(".docker/config.json"),
    };
    let Some(path) = path else { return Ok(None) };
    let Some(text) = read(&path, tenant.is_none())? else { return Ok(None) };
    let damaged = || format!("{path:?} is not a valid Docker configuration; log in again");
    let Config { auths, cred_helpers, creds_store } =
        serde_json::from_str(&text).map_err(|_| damaged())?;

    let server = server_of(host);
    let helper = cred_helpers.into_iter().find(|(key, _)| server_of(key) == server);
    let helper = helper.map_or(creds_store, |(_, helper)| helper);
    let entry = if tenant.is_none() && !helper.is_empty() {
        let program = format!("docker-credential-{helper}");
        ask(&program, server).map_err(|why| format!("{program}, named in {path:?}, {why}"))?
    } else {
        auths.into_iter().find(|(key, _)| server_of(key) == server).map(|(_, entry)| entry)
    };
    let Entry { auth, username, password, identitytoken } = entry.unwrap_or_default();
    Ok(if !identitytoken.is_empty() {
        Some(RegistryLogin::IdentityToken(identitytoken))
    } else if !auth.is_empty() {
        let pair = BASE64_STANDARD.decode(auth).ok().and_then(|pair| String::from_utf8(pair).ok());
        let (user, password) =
            pair.as_deref().and_then(|pair| pair.split_once(':')).ok_or_else(damaged)?;
        Some(RegistryLogin::Password { user: user.to_owned(), password: password.to_owned() })
    } else if username == "<token>" {
        Some(RegistryLogin::IdentityToken(password))
    } else {
        (!username.is_empty()).then_some(RegistryLogin::Password { user: username, password })
    })
}

/// Keys are hosts, or in older files URLs.
fn server_of(key: &str) -> &str {
    let rest = key.split_once("://").map_or(key, |(_, rest)| rest);
    match rest.split_once('/').map_or(rest, |(host, _)| host) {
        "docker.io" | "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB,
        host => host,
    }
}

fn ask(program: &str, server: &str) -> Result<Option<Entry>, String> {
    match run(program, server).map_err(|why| format!("failed: {why}"))? {
        (true, answer) => serde_json::from_slice(&answer).map_err(|_| "gave no login".to_owned()),
        (false, answer) if answer.starts_with(b"credentials not found") => Ok(None),
        (false, _) => Err("failed; run it to see why".to_owned()),
    }
}

fn run(program: &str, server: &str) -> io::Result<(bool, Vec<u8>)> {
    let (output, writer) = io::pipe()?;
    // A process that the helper leaves behind may hold the pipe open.
    rustix::io::ioctl_fionbio(&output, true)?;
    let mut command = Command::new(program);
    command.arg("get").stdin(Stdio::piped()).stdout(writer).stderr(Stdio::null());
    let mut child = command.spawn()?;
    // A helper that does not read has its say through its exit status.
    let _ = child.stdin.take().map(|mut input| input.write_all(server.as_bytes()));
    let start = Instant::now();
    while child.try_wait()?.is_none() && start.elapsed() < HELPER_TIME {
        std::thread::sleep(Duration::from_millis(10));
    }
    child.kill()?;
    let succeeded = child.wait()?.success();
    let mut answer = Vec::new();
    let _ = output.take(MAX_FILE_SIZE).read_to_end(&mut answer);
    Ok((succeeded, answer))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn login(config: &str, host: &str) -> Result<Option<String>, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, config).unwrap();
        let tenant = Credentials { docker_config: Some(file.path().into()), ..Default::default() };
        Ok(registry_login(Some(&tenant), host)?.map(|login| match login {
            RegistryLogin::Password { user, password } => format!("{user} {password}"),
            RegistryLogin::IdentityToken(token) => token,
        }))
    }

    #[test]
    fn a_login_belongs_to_one_host_and_port() {
        let config = r#"{"credsStore": "never-run-for-a-tenant", "auths": {
            "a.test:5000": {"auth": "bWU6cDp3"},
            "https://b.test/v1/": {"username": "you", "password": "pw"},
            "https://index.docker.io/v1/": {"auth": "bWU6", "identitytoken": "refresh"}}}"#;
        for (host, expected) in [
            ("a.test:5000", Some("me p:w")),
            ("a.test", None),
            ("b.test", Some("you pw")),
            ("registry-1.docker.io", Some("refresh")),
        ] {
            assert_eq!(login(config, host).unwrap().as_deref(), expected, "{host}");
        }
    }

    #[test]
    fn a_damaged_file_is_not_quoted() {
        for config in [r#"{"auths": "secret"}"#, r#"{"auths": {"a": {"auth": "secret!"}}}"#] {
            let refusal = login(config, "a").unwrap_err();
            assert!(refusal.contains("log in again") && !refusal.contains("secret"), "{refusal}");
        }
    }
}
