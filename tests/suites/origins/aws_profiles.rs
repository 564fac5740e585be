//! Profiles that hold no keys themselves. Every one of Amazon's services is a mock on loopback.

use std::fs;

use serde_json::{Value, json};

use super::credentials::{FAR_OFF, bucket_in_front_of, is_signed_by};
use super::mock::{Mock, Reply, Request};
use super::servers::*;
use super::site::{Site, aws_keys, discreet};

/// Takes `base-key` to `middle-key`, and that to the reader's.
fn sts_and_sso(request: &Request) -> Reply {
    let body = String::from_utf8_lossy(&request.body);
    let assumed = |key| {
        let keys = format!(
            "<AccessKeyId>{key}</AccessKeyId><SecretAccessKey>{SECRET}</SecretAccessKey>\
                 <SessionToken>t</SessionToken><Expiration>{FAR_OFF}</Expiration>"
        );
        let result =
            format!("<AssumeRoleResult><Credentials>{keys}</Credentials></AssumeRoleResult>");
        Reply::new(200, format!("<AssumeRoleResponse>{result}</AssumeRoleResponse>"))
    };
    let is_for_sts = request.headers.get("authorization").is_some_and(|it| it.contains("/sts/"));
    let asks = |key, words| is_for_sts && is_signed_by(request, key) && body.contains(words);
    if asks("base-key", "RoleArn=arn%3Amiddle") {
        assumed("middle-key")
    } else if asks("middle-key", "RoleArn=arn%3Areader&RoleSessionName=rekindle&ExternalId=a%26b") {
        assumed(READER_KEY)
    } else if request.is("POST", "/token") && body.contains(r#""refreshToken":"first""#) {
        let token = json!({ "accessToken": SECRET, "expiresIn": 3600, "refreshToken": "second" });
        Reply::new(200, token.to_string())
    } else if request.is("GET", "/federation/credentials?account_id=1&role_name=reader")
        && request.headers.get("x-amz-sso_bearer_token") == Some(SECRET)
    {
        let keys =
            json!({ "accessKeyId": READER_KEY, "secretAccessKey": SECRET, "sessionToken": "t" });
        Reply::new(200, json!({ "roleCredentials": keys }).to_string())
    } else {
        Reply::new(if is_for_sts { 403 } else { 401 }, format!("{request:?} {body}"))
    }
}

const CONFIG: &str = "
[profile middle]
role_arn = arn:middle
source_profile = default
[profile reader]
role_arn = arn:reader
external_id = a&b
source_profile = middle
[profile denied]
role_arn = arn:reader
source_profile = default
[profile program]
credential_process = cat 'issued keys'
[profile failing]
credential_process = cat absent
[profile sso]
sso_session = corp
sso_account_id = 1
sso_role_name = reader
[sso-session corp]
sso_region = eu-west-1
[profile older-sso]
sso_start_url = https://corp.invalid/start
sso_region = eu-west-1
sso_account_id = 1
sso_role_name = reader
";

/// A site whose bucket only the reader's key opens, and the servers behind it.
fn site() -> (Site, (Running, Mock, Mock)) {
    let site = Site::published();
    let server = nginx(&site.world.repo, "");
    let services = Mock::start(sts_and_sso);
    let bucket = bucket_in_front_of(&server, |request| match request.method.as_str() {
        "POST" => Some(sts_and_sso(request)),
        _ => (!is_signed_by(request, READER_KEY)).then(|| Reply::new(403, "")),
    });
    site.write(".aws/config", CONFIG);
    site.write(".aws/credentials", &aws_keys("base-key", ""));
    let site =
        site.with("AWS_ENDPOINT_URL_S3", &bucket.url).with("AWS_ENDPOINT_URL", &services.url);
    (site, (server, services, bucket))
}

#[track_caller]
fn works(site: &Site, profile: &str) {
    let (heal, disk) = site.new_host("os", &["s3://images"]);
    site.finishes((heal.env("AWS_PROFILE", profile), disk), 1);
}

#[track_caller]
fn fails(site: &Site, profile: &str, words: &[&str]) {
    let (heal, _) = site.new_host("os", &["s3://images"]);
    discreet(heal.env("AWS_PROFILE", profile).run()).refuses(1, words);
}

#[test]
fn roles_are_assumed_and_programs_are_asked() {
    let (site, _servers) = site();
    works(&site, "reader");
    fails(&site, "denied", &["STS", "403"]);
    let keys = json!({ "Version": 1, "AccessKeyId": READER_KEY, "SecretAccessKey": SECRET });
    site.write("issued keys", &keys.to_string());
    works(&site, "program");
    fails(&site, "failing", &["credential_process", "\"cat\" failed"]);
    site.write("issued keys", SECRET);
    fails(&site, "program", &["did not print keys"]);
}

#[test]
fn an_sso_login_is_used_and_renewed() {
    let (site, _servers) = site();
    let cache = |login: &str, token: Value| {
        let name = site
            .world
            .command("sha1sum")
            .stdin(fs::File::open(site.write("login", login)).unwrap());
        site.write(&format!(".aws/sso/cache/{}.json", &name.ok().stdout[..40]), &token.to_string())
    };
    fails(&site, "sso", &["aws sso login"]);
    let older = json!({ "accessToken": SECRET, "expiresAt": "2999-01-01T00:00:00UTC" });
    cache("https://corp.invalid/start", older);
    works(&site, "older-sso");

    let mut token = json!({ "accessToken": "old", "expiresAt": "2020-01-01T00:00:00Z", "clientId": "c", "clientSecret": "s" });
    cache("corp", token.clone());
    fails(&site, "sso", &["run out", "aws sso login"]);
    token["refreshToken"] = "first".into();
    let path = cache("corp", token);
    works(&site, "sso");
    let stored: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    assert_eq!((&stored["refreshToken"], &stored["clientId"]), (&json!("second"), &json!("c")));
    works(&site, "sso");
}

#[test]
fn a_tenant_assumes_roles_and_has_no_program_run() {
    let (site, (_server, _services, bucket)) = site();
    let trap = "[trap]\ncredential_process = touch ran\n";
    site.write("tenant-keys", &format!("{CONFIG}{trap}{}", aws_keys("base-key", "")));
    let heal = |profile| {
        let config = format!(
            "[domains.a]\ntrust = ['key.pub']\norigins = ['s3://images']\n[domains.a.credentials]\n\
             aws_credentials = 'tenant-keys'\naws_profile = '{profile}'\naws_endpoint = '{}'",
            bucket.url
        );
        let heal =
            site.world.rekindle("heal").args(["os", "--domain", "a", "--state-dir", profile]);
        discreet(site.command(heal).flag("--config", site.write("host.toml", &config)).run())
    };
    heal("reader").exits(0);
    heal("trap").refuses(1, &["credential_process", "a tenant may not"]);
    assert!(!site.world.path("ran").exists());
}
