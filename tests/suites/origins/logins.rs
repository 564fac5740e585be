//! Registries that differ from Docker's own, and logins as Docker and Podman keep them.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use rekindle_e2e::{Cmd, image};
use rekindle_format::Digest;
use serde_json::{Value, json};

use super::mock::{Manner, Mock, Reply, Request};
use super::servers::*;
use super::site::{Site, discreet};

/// Serves one container image under any name. `check` may answer first, or change the answer.
fn registry(site: &Site, check: impl Fn(&Request, Reply) -> Reply + Send + Sync + 'static) -> Mock {
    image::noise(&site.world.path("file"), 300_000, 1);
    site.world.command("tar").args(["-cf", "layer", "file"]).ok();
    let layer = fs::read(site.world.path("layer")).unwrap();
    let digest = |bytes: &[u8]| format!("sha256:{}", Digest::of(bytes));
    let describe = |bytes: &[u8]| json!({ "digest": digest(bytes), "size": bytes.len() });
    let config = json!({ "rootfs": { "diff_ids": [digest(&layer)] }, "os": "linux", "architecture": "amd64" });
    let config = config.to_string().into_bytes();
    let manifest = json!({ "config": describe(&config), "layers": [describe(&layer)] }).to_string();
    Mock::start(move |request| {
        let blob =
            [&config, &layer].into_iter().find(|blob| request.target.ends_with(&digest(blob)));
        check(request, Reply::new(200, blob.map_or(manifest.as_bytes(), |blob| blob)))
    })
}

fn pull(site: &Site, registry: &Mock) -> Cmd {
    let image = format!("docker://{}/team/app:1", registry.host());
    site.rekindle("publish --name app --key key").arg(image)
}

fn basic_challenge() -> Reply {
    Reply::new(401, "").with("www-authenticate", "Basic realm=\"r\"")
}

fn has_login(request: &Request) -> bool {
    request.headers.get("authorization") == Some(&format!("Basic {}", basic_login()))
}

#[test]
fn auth_files_are_searched_in_podman_s_order() {
    let site = Site::folder().with("XDG_RUNTIME_DIR", "run").with("XDG_CONFIG_HOME", "config");
    let registry = registry(
        &site,
        |request, reply| if has_login(request) { reply } else { basic_challenge() },
    );
    let logins = |entry: Value| json!({ format!("{}/team", registry.host()): entry });
    let right = logins(json!({ "auth": basic_login() }));
    let wrong = logins(json!({ "username": "other", "password": SECRET }));
    let file = |logins: &Value| json!({ "auths": logins }).to_string();

    site.write(".dockercfg", &right.to_string());
    site.write(".docker/config.json", "");
    pull(&site, &registry).ok();
    // Each takes precedence over all before it.
    for path in [".docker/config.json", "config/containers/auth.json", "run/containers/auth.json"] {
        site.write(path, &file(&wrong));
        discreet(pull(&site, &registry).run()).refuses(1, &["401", "docker login"]);
        site.write(path, &file(&right));
        pull(&site, &registry).ok();
    }
    site.write("named/config.json", "{}");
    let named = || pull(&site, &registry).env("DOCKER_CONFIG", "named");
    named().run().refuses(1, &["401"]);
    named().env("REGISTRY_AUTH_FILE", ".docker/config.json").ok();
    named().env("DOCKER_AUTH_CONFIG", file(&right)).ok();
}

#[test]
fn a_public_image_needs_no_helper_and_no_scope_in_the_challenge() {
    let site = Site::folder();
    let service = Mock::start(|request| {
        let is_scoped = request.target.ends_with("scope=repository%3Ateam%2Fapp%3Apull");
        Reply::new(200, json!({ "token": if is_scoped { "good" } else { "idle" } }).to_string())
    });
    let challenge = format!("Bearer realm=\"{}\",service=\"s\"", service.url);
    let registry =
        registry(&site, move |request, reply| match request.headers.get("authorization") {
            Some("Bearer good") => reply,
            _ => Reply::new(401, "").with("www-authenticate", &challenge),
        });
    site.docker_config(json!({ "credsStore": "not-installed" }));
    pull(&site, &registry).ok();
    assert_eq!(service.requests().len(), 1);
}

#[test]
fn a_token_that_runs_out_with_403_is_replaced_and_a_real_denial_ends() {
    let site = Site::folder();
    let issued = AtomicUsize::new(0);
    let service = Mock::start(move |_| {
        Reply::new(200, json!({ "token": issued.fetch_add(1, SeqCst).to_string() }).to_string())
    });
    let challenge = format!("Bearer realm=\"{}\"", service.url);
    // A token serves for one request, and those after the third for none.
    let served = AtomicUsize::new(0);
    let registry = registry(&site, move |request, reply| {
        let count = served.load(SeqCst);
        match request.headers.get("authorization") {
            None => Reply::new(401, "").with("www-authenticate", &challenge),
            Some(token) if token == format!("Bearer {count}") && count < 3 => {
                served.fetch_add(1, SeqCst);
                reply
            }
            Some(_) => Reply::new(403, ""),
        }
    });
    pull(&site, &registry).ok();
    assert_eq!(service.requests().len(), 3);
    pull(&site, &registry).run().refuses(1, &["403", "docker login"]);
}

#[test]
fn a_layer_that_is_cut_goes_on_where_it_stopped() {
    const PIECE: usize = 50_000;
    for honours_ranges in [true, false] {
        let site = Site::folder();
        let starts = Arc::new(Mutex::new(Vec::new()));
        let seen = starts.clone();
        let registry = registry(&site, move |request, reply| {
            let size = reply.body.len();
            if size < PIECE {
                return reply;
            }
            let range = request.headers.get("range").unwrap_or("bytes=0-");
            let start: usize = range[6..range.len() - 1].parse().unwrap();
            seen.lock().unwrap().push(start);
            match honours_ranges {
                true => Reply {
                    manner: Manner::CutAfter(PIECE),
                    ..Reply::new(206, &reply.body[start..])
                }
                .with("content-range", format!("bytes {start}-{}/{size}", size - 1)),
                false => Reply { manner: Manner::CutAfter(start + PIECE), ..reply },
            }
        });
        pull(&site, &registry).ok();
        assert_eq!(*starts.lock().unwrap(), [0, 1, 2, 3, 4, 5, 6].map(|count| count * PIECE));
    }
    let site = Site::folder();
    let stuck = registry(&site, |_, reply| Reply { manner: Manner::CutAfter(PIECE), ..reply });
    pull(&site, &stuck).run().refuses(1, &["layer 1", "connection was cut"]);
}
