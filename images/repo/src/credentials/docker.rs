//! Finds a registry's login where `docker login` or `podman login` left it: in a file, or with a
//! helper program. The files and their order are those of containers-auth.json(5).
//!
//! No message quotes a file or a helper's output.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use serde::Deserialize;

use super::{Credentials, in_home, program, read, variable};

const DOCKER_HUB: &str = "docker.io";
/// The name under which Docker files the login of its own registry.
const DOCKER_HUB_URL: &str = "https://index.docker.io/v1/";
/// Has the entries of `auths` at its top level.
const LEGACY_FILE: &str = ".dockercfg";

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
#[serde(rename_all = "camelCase")]
struct Config {
    auths: Option<BTreeMap<String, Entry>>,
    cred_helpers: Option<BTreeMap<String, String>>,
    creds_store: Option<String>,
}

#[derive(Deserialize)]
struct Entry {
    auth: Option<String>,
    #[serde(alias = "Username")]
    username: Option<String>,
    #[serde(alias = "Secret")]
    password: Option<String>,
    #[serde(alias = "identityToken")]
    identitytoken: Option<String>,
}

type Found = Result<Option<RegistryLogin>, String>;

/// The login for `repository`, which is `HOST[:PORT][/PATH]`: the tenant's, or else the process's.
/// A file or a helper that fails is an error only if no later one has a login. Blocks.
pub fn registry_login(tenant: Option<&Credentials>, repository: &str) -> Found {
    let repository = canonical(repository);
    if let Some(tenant) = tenant {
        let Some(path) = &tenant.docker_config else { return Ok(None) };
        let config = Config { cred_helpers: None, creds_store: None, ..Config::read(path, false)? };
        return config.login(&repository, &format!("{path:?}"));
    }
    let inline = "DOCKER_AUTH_CONFIG";
    let in_variable =
        variable(inline).map(|text| Config::parse(&text, inline)?.login(&repository, inline));
    let in_file =
        |path: PathBuf| Config::read(&path, true)?.login(&repository, &format!("{path:?}"));
    let mut failure = None;
    for found in in_variable.into_iter().chain(own_files().into_iter().map(in_file)) {
        match found {
            Ok(None) => {}
            Ok(login) => return Ok(login),
            Err(why) => failure = failure.or(Some(why)),
        }
    }
    failure.map_or(Ok(None), Err)
}

/// A file that a variable names takes the place of the usual ones.
fn own_files() -> Vec<PathBuf> {
    let under = |name, path| variable(name).map(|folder| Path::new(&folder).join(path));
    let named =
        [variable("REGISTRY_AUTH_FILE").map(PathBuf::from), under("DOCKER_CONFIG", "config.json")];
    if named.iter().any(Option::is_some) {
        return named.into_iter().flatten().collect();
    }
    let user = rustix::process::getuid().as_raw();
    // The folder is often root's alone.
    let without_session = PathBuf::from(format!("/run/containers/{user}/auth.json"));
    let usual = [
        under("XDG_RUNTIME_DIR", "containers/auth.json")
            .or(Some(without_session).filter(|path| path.exists())),
        under("XDG_CONFIG_HOME", "containers/auth.json")
            .or_else(|| in_home(".config/containers/auth.json")),
        in_home(".docker/config.json"),
        in_home(LEGACY_FILE),
    ];
    usual.into_iter().flatten().collect()
}

impl Config {
    fn read(path: &Path, is_optional: bool) -> Result<Self, String> {
        let text = read(path, is_optional)?.unwrap_or_default();
        let is_legacy = path.ends_with(LEGACY_FILE) && !text.trim().is_empty();
        let text = if is_legacy { format!("{{\"auths\": {text}}}") } else { text };
        Self::parse(&text, &format!("{path:?}"))
    }

    fn parse(text: &str, place: &str) -> Result<Self, String> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        serde_json::from_str(text).map_err(|why| {
            format!("{place} is not valid at line {}; correct it, or log in again", why.line())
        })
    }

    /// `place` is what messages call the configuration.
    fn login(self, repository: &str, place: &str) -> Found {
        let host = repository.split_once('/').map_or(repository, |(host, _)| host);
        let helper = self.cred_helpers.into_iter().flatten().find(|(key, _)| scope(key) == host);
        let helper = helper.map(|(_, helper)| helper).or(self.creds_store);
        let mut entries = Vec::from_iter(self.auths.into_iter().flatten().filter(|(key, _)| {
            let rest = repository.strip_prefix(&scope(key));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        }));
        // The longest path first, and a plain name before a URL.
        entries.sort_by_key(|(key, _)| (std::cmp::Reverse(scope(key).len()), key.contains("://")));

        let from_helper = helper.filter(|name| !name.is_empty()).map_or(Ok(None), |name| {
            let program = format!("docker-credential-{name}");
            ask(&program, host).map_err(|why| format!("{program}, named in {place}, {why}"))
        });
        if let Ok(Some(_)) = from_helper {
            return from_helper;
        }
        let stored = entries.into_iter().find_map(|(_, entry)| entry.login().transpose());
        let damaged = |why| format!("{place} {why}; log in again");
        stored.map_or(from_helper, |login| login.map(Some).map_err(damaged))
    }
}

impl Entry {
    fn login(self) -> Found {
        let [auth, user, password, token] =
            [self.auth, self.username, self.password, self.identitytoken]
                .map(Option::unwrap_or_default);
        Ok(if !token.is_empty() {
            Some(RegistryLogin::IdentityToken(token))
        } else if !auth.is_empty() {
            let symbols = auth.replace(|c: char| c.is_whitespace() || c == '=', "");
            let pair = BASE64_STANDARD_NO_PAD.decode(symbols).ok();
            let pair = pair.and_then(|pair| String::from_utf8(pair).ok());
            let pair = pair.as_deref().and_then(|pair| pair.split_once(':'));
            let (user, password) =
                pair.ok_or("has an `auth` that is not USER:PASSWORD in Base64")?;
            Some(RegistryLogin::Password { user: user.to_owned(), password: password.to_owned() })
        } else if user == "<token>" {
            Some(RegistryLogin::IdentityToken(password))
        } else {
            (!user.is_empty()).then_some(RegistryLogin::Password { user, password })
        })
    }
}

/// The host or the path that an entry's key stands for. A URL, as in older files, means its host.
fn scope(key: &str) -> String {
    match key.split_once("://") {
        Some((_, rest)) => canonical(rest.split_once('/').map_or(rest, |(host, _)| host)),
        None => canonical(key.strip_suffix("/v1/").or(key.strip_suffix("/v2/")).unwrap_or(key)),
    }
}

fn canonical(repository: &str) -> String {
    let repository = repository.trim_end_matches('/');
    let (host, path) = repository.split_at(repository.find('/').unwrap_or(repository.len()));
    match host.to_ascii_lowercase().as_str() {
        "index.docker.io" | "registry-1.docker.io" => format!("{DOCKER_HUB}{path}"),
        host => format!("{host}{path}"),
    }
}

fn ask(program: &str, host: &str) -> Found {
    let server = if host == DOCKER_HUB { DOCKER_HUB_URL } else { host };
    let answer = program::run(Command::new(program).arg("get"), server);
    let answer = answer.map_err(|why| format!("failed: {why}"))?;
    if answer.is_success {
        serde_json::from_slice::<Entry>(&answer.bytes).map_err(|_| "gave no login")?.login()
    } else if answer.bytes.starts_with(b"credentials not found") {
        Ok(None)
    } else {
        Err("failed; run it to see why".to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn login(config: &str, repository: &str) -> Result<Option<String>, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, config).unwrap();
        let tenant = Credentials { docker_config: Some(file.path().into()), ..Default::default() };
        Ok(registry_login(Some(&tenant), repository)?.map(|login| match login {
            RegistryLogin::Password { user, password } => format!("{user} {password}"),
            RegistryLogin::IdentityToken(token) => token,
        }))
    }

    #[test]
    fn a_login_belongs_to_one_host_and_port_and_to_the_longest_path() {
        let config = r#"{"credsStore": "never-run-for-a-tenant", "auths": {
            "a.test:5000": {"auth": "bWU6cDp3"},
            "a.test:5000/team": {"identitytoken": "team"},
            "a.test:5000/team/app": {"identitytoken": "app"},
            "a.test:5000/blank": {},
            "c.test/team": {"identitytoken": "c"},
            "https://b.test/v1/": {"username": "you", "password": "pw", "auth": null},
            "https://index.docker.io/v1/": {"auth": "bWU6", "identitytoken": "refresh"}}}"#;
        for (repository, expected) in [
            ("a.test:5000", Some("me p:w")),
            ("a.test:5000/teams/app", Some("me p:w")),
            ("a.test:5000/blank/app", Some("me p:w")),
            ("a.test:5000/team/other", Some("team")),
            ("A.test:5000/team/app", Some("app")),
            ("a.test/team", None),
            ("c.test/other", None),
            ("b.test/app", Some("you pw")),
            ("registry-1.docker.io/library/debian", Some("refresh")),
        ] {
            assert_eq!(login(config, repository).unwrap().as_deref(), expected, "{repository}");
        }
    }

    #[test]
    fn an_empty_file_has_no_login() {
        for config in ["", " \n", "{}", "\u{feff}{\"auths\": null}"] {
            assert_eq!(login(config, "a"), Ok(None), "{config}");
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
