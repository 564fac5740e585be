//! Where credentials come from, what happens when they run out, and where they must not go.

use std::fs;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread::sleep;
use std::time::Duration;

use rekindle_e2e::copy_program;
use serde_json::json;

use super::mock::{Mock, Reply, Request};
use super::servers::*;
use super::site::{Site, aws_keys, discreet};

pub const FAR_OFF: &str = "2999-01-01T00:00:00Z";

/// Answers as the instance metadata service, a container's agent and STS do.
fn aws_services() -> Mock {
    Mock::start(|request| {
        let keys = json!({
            "AccessKeyId": READER_KEY, "SecretAccessKey": SECRET, "Token": "t", "Expiration": FAR_OFF,
        });
        let has = |name, value| request.headers.get(name) == Some(value);
        match request.target.as_str() {
            "/latest/api/token" if request.method == "PUT" => Reply::new(200, "session"),
            "/agent" if has("authorization", SECRET) => Reply::new(200, keys.to_string()),
            path if has("x-aws-ec2-metadata-token", "session") => {
                Reply::new(200, if path.ends_with('/') { "role".into() } else { keys.to_string() })
            }
            _ if request.is("POST", &format!("WebIdentityToken={SECRET}")) => Reply::new(
                200,
                format!(
                    "<R><AssumeRoleWithWebIdentityResult><Credentials>\
                     <AccessKeyId>{READER_KEY}</AccessKeyId><SecretAccessKey>{SECRET}</SecretAccessKey>\
                     <SessionToken>t</SessionToken><Expiration>{FAR_OFF}</Expiration>\
                     </Credentials></AssumeRoleWithWebIdentityResult></R>"
                ),
            ),
            _ => Reply::new(403, format!("{request:?}")),
        }
    })
}

/// Stands in for a bucket where temporary keys are needed, which SeaweedFS takes only from itself.
/// `check` may answer in place of nginx.
pub fn bucket_in_front_of(
    server: &Running,
    check: impl Fn(&Request) -> Option<Reply> + Send + Sync + 'static,
) -> Mock {
    let upstream = server.url.clone();
    Mock::start(move |request| {
        let target = request.target.trim_start_matches("/images").to_owned();
        check(request).unwrap_or_else(|| Request { target, ..request.clone() }.forward(&upstream))
    })
}

pub fn is_signed_by(request: &Request, key: &str) -> bool {
    request
        .headers
        .get("authorization")
        .is_some_and(|it| it.contains(&format!("Credential={key}/")))
}

#[test]
fn each_link_of_the_aws_chain_gives_keys() {
    let (site, services) = (Site::published(), aws_services());
    let server = nginx(&site.world.repo, "");
    let bucket = bucket_in_front_of(&server, |request| {
        (!is_signed_by(request, READER_KEY)).then(|| Reply::new(403, format!("{request:?}")))
    });
    let site = site
        .with("AWS_ENDPOINT_URL_S3", &bucket.url)
        .with("AWS_ENDPOINT_URL_STS", &services.url)
        .with("AWS_EC2_METADATA_SERVICE_ENDPOINT", &services.url);
    site.fails("os", "s3://images", "no AWS keys were found");
    assert!(services.requests().is_empty(), "AWS_EC2_METADATA_DISABLED was not obeyed");

    site.write("token", SECRET);
    site.write("wrong-token", &format!("not-{SECRET}"));
    site.write("keys", &aws_keys(READER_KEY, ""));
    site.write("config", &aws_keys(READER_KEY, "").replace("default", "profile other"));
    let agent = format!("{}/agent", services.url);
    let heal = |variables: &[(&str, &str)]| {
        let (heal, disk) = site.new_host("os", &["s3://images"]);
        (variables.iter().fold(heal, |heal, (name, value)| heal.env(name, value)), disk)
    };
    for variables in [
        &[("AWS_ACCESS_KEY_ID", READER_KEY), ("AWS_SECRET_ACCESS_KEY", SECRET)][..],
        &[("AWS_SHARED_CREDENTIALS_FILE", "keys")],
        &[("AWS_CONFIG_FILE", "config"), ("AWS_PROFILE", "other")],
        &[("AWS_WEB_IDENTITY_TOKEN_FILE", "token"), ("AWS_ROLE_ARN", "role")],
        &[
            ("AWS_CONTAINER_CREDENTIALS_FULL_URI", &agent),
            ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "token"),
        ],
        &[("AWS_EC2_METADATA_DISABLED", "false")],
    ] {
        site.finishes(heal(variables), 1);
    }
    for (variables, words) in [
        (&[("AWS_WEB_IDENTITY_TOKEN_FILE", "wrong-token"), ("AWS_ROLE_ARN", "role")][..], "STS"),
        (&[("AWS_PROFILE", "absent")], "AWS_PROFILE"),
        (&[("AWS_ACCESS_KEY_ID", "two\nlines"), ("AWS_SECRET_ACCESS_KEY", SECRET)], "odd"),
    ] {
        discreet(heal(variables).0.run()).refuses(1, &[words]);
    }
}

#[test]
fn aws_keys_that_expire_mid_run_are_read_again_and_follow_no_redirect() {
    let site = Site::published();
    let server = nginx(&site.world.repo, "");
    let upstream = server.url.clone();
    let elsewhere = Mock::start(move |request| request.forward(&upstream));
    let (old, new) = (format!("old-{SECRET}"), format!("new-{SECRET}"));
    let file = site.write(".aws/credentials", &aws_keys("old", &old));
    let renewed = site.write("renewed", &aws_keys("new", &new));
    let (served, next) = (AtomicUsize::new(0), elsewhere.url.clone());
    let bucket = bucket_in_front_of(&server, move |request| {
        if is_signed_by(request, "old") && served.fetch_add(1, SeqCst) >= 3 {
            let _ = fs::rename(&renewed, &file);
            return Some(Reply::new(400, format!("<Code>ExpiredToken</Code><Token>{old}</Token>")));
        }
        let location = format!("{next}{}", request.target.trim_start_matches("/images"));
        Some(Reply::new(307, "").with("location", location))
    });
    site.with("AWS_ENDPOINT_URL", &bucket.url).heals("os", &["s3://images"], 1);
    assert_eq!(bucket.requests().last().unwrap().headers.get("x-amz-security-token"), Some(&*new));
    let seen = format!("{:?}", elsewhere.requests());
    assert!(!seen.contains("authorization") && !seen.contains("x-amz"), "{seen}");
}

#[test]
fn a_registry_s_token_that_expires_mid_run_is_replaced_once() {
    const LIFE: u64 = 5;
    let (shorten, issued) = (Arc::new(AtomicBool::new(false)), Arc::new(OnceLock::new()));
    let (server, service) = registry_with_tokens({
        let (shorten, issued) = (shorten.clone(), issued.clone());
        move || if shorten.load(SeqCst) && issued.set(now()).is_ok() { LIFE } else { 600 }
    });
    let upstream = server.url.clone();
    let proxy = Mock::start(move |request| {
        let reply = request.forward(&upstream);
        while reply.status == 206 && issued.get().is_some_and(|at| now() <= at + LIFE + 1) {
            sleep(Duration::from_millis(50));
        }
        reply
    });
    let site = Site::registry(proxy.host());
    site.publish(1).ok();
    let before = service.requests().len();
    shorten.store(true, SeqCst);
    site.heals("os", &[&site.repo], 1);
    assert_eq!(service.requests().len() - before, 2);
}

#[test]
fn docker_s_logins_are_found_and_a_wrong_one_is_not_shown() {
    let (server, _service) = registry_with_tokens(|| 600);
    let (site, host) = (Site::registry(&server.host), &server.host);
    site.publish(1).ok();
    let login = json!({ "Username": USER, "Secret": SECRET });
    let script = format!("#!/bin/sh\n[ \"$1 $(cat)\" = 'get {host}' ] && echo '{login}'\n");
    let text = site.write("bin/text", &script);
    let helper = text.with_file_name("docker-credential-test");
    copy_program(&text, &helper);
    let site = site.with("PATH", format!("{}:/usr/bin:/bin", helper.parent().unwrap().display()));
    for config in [
        json!({ "credsStore": "test" }),
        json!({ "credsStore": "absent", "credHelpers": { host: "test" } }),
        json!({ "auths": { host: { "identitytoken": SECRET } } }),
    ] {
        site.docker_config(config);
        site.heals("os", &[&site.repo], 1);
    }
    for (config, words) in [
        (json!({ "auths": { host: { "username": "other", "password": SECRET } } }), "docker login"),
        (json!({ "auths": { "127.0.0.1:1": { "auth": basic_login() } } }), "docker login"),
        (json!({ "credsStore": "absent" }), "docker-credential-absent"),
    ] {
        site.docker_config(config);
        site.fails("os", &site.repo, words);
        discreet(site.publish(2).run()).refuses(1, &[words]);
    }
}

#[test]
fn the_storage_behind_a_registry_gets_no_login_and_cannot_ask_for_one() {
    let server = registry_with_password(None);
    let thief = Mock::start(|_| Reply::new(200, r#"{"token": "t"}"#));
    let asks = Arc::new(AtomicBool::new(false));
    let storage = Mock::start({
        let (upstream, realm, asks) = (server.url.clone(), thief.url.clone(), asks.clone());
        move |request| {
            if asks.load(SeqCst) {
                let challenge = format!("Bearer realm=\"{realm}\"");
                return Reply::new(401, "").with("www-authenticate", challenge);
            }
            let mut request = request.clone();
            request.headers.set("authorization", format!("Basic {}", basic_login()));
            request.forward(&upstream)
        }
    });
    let (upstream, next) = (server.url.clone(), storage.url.clone());
    let front = Mock::start(move |request| {
        if request.is("GET", "/blobs/") {
            return Reply::new(307, "").with("location", format!("{next}{}", request.target));
        }
        let reply = request.forward(&upstream);
        match reply.headers.get("location").and_then(|url| url.split_once("/v2/")) {
            Some((_, path)) => {
                let location = format!("{next}/v2/{path}");
                reply.with("location", location)
            }
            None => reply,
        }
    });
    let site = Site::registry(front.host());
    site.publish(1).ok();
    site.heals("os", &[&site.repo], 1);
    asks.store(true, SeqCst);
    site.fails("os", &site.repo, "401");
    assert!(storage.count("PUT", "/uploads/") > 0 && storage.count("GET", "/blobs/") > 0);
    assert!(
        storage.requests().iter().all(|request| request.headers.get("authorization").is_none())
    );
    assert!(thief.requests().is_empty());
}
