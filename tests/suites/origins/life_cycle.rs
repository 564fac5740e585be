//! Each kind of origin, when nothing goes wrong: from the first publish to a prune.

use std::fs;

use rekindle_e2e::{Cmd, MIB, Server, image};
use serde_json::{Value, json};

use super::mock::Mock;
use super::servers::*;
use super::site::{SIZE, Site, aws_keys};

fn verdicts(report: &Value) -> (Value, Vec<&str>) {
    let image = &report["images"][0];
    let kept = image["kept"].as_array().unwrap().iter();
    (image["removed"].clone(), kept.map(|kept| kept["why"].as_str().unwrap()).collect())
}

/// Leaves versions 1 and 4.
fn from_publish_to_prune(site: &Site) {
    let origin = &[site.repo.as_str()];
    let first = site.publish(1).ok().json();
    let listed = site.report("list");
    assert_eq!(listed["images"][0]["releases"][0]["root_hash"], first["root_hash"]);
    let again = site.publish(1).ok().json();
    assert_eq!((&again["changed"], &again["release"]), (&json!(false), &first["release"]));
    assert_eq!(site.report("list"), listed);
    site.publish(2).flag("--version", "1").run().refuses(1, &["os:1 already exists"]);

    site.publish(2).flag("--channel", "canary").ok();
    site.heals("os", origin, 1);
    site.heals("os:canary", origin, 2);
    site.publish(3).ok();
    site.publish(4).ok();
    assert_eq!(site.report("promote os:1 --key key")["previous_version"], 4);
    site.report("promote os:1 --key key --channel canary");
    site.heals("os", origin, 1);
    site.fails("os:9", &site.repo, "not found");

    assert_eq!(site.report("pin os:2")["changed"], true);
    site.rekindle("pin os:9").run().refuses(1, &["has no os:9"]);
    let table = site.rekindle("list").ok().stdout;
    let states = ["canary, latest", "pinned", "retired 2", "retired 2"];
    assert_eq!(table.lines().count(), 5, "{table}");
    assert!(table.lines().skip(1).zip(states).all(|(row, state)| row.contains(state)), "{table}");
    let all = vec!["channel", "pin", "recently_retired", "newest"];
    assert_eq!(verdicts(&site.report("prune")), (json!([]), all));
    let plan = site.report("prune --keep-retired 0 --dry-run");
    assert_eq!(verdicts(&plan), (json!([3]), vec!["channel", "pin", "newest"]));
    assert_eq!(site.versions(), [1, 2, 3, 4]);
    assert_eq!(site.report("prune --keep-retired 0")["images"], plan["images"]);
    assert!(plan["images"][0]["freed_bytes"].as_u64().unwrap() > SIZE);
    site.heals("os:2", origin, 2);
    site.fails("os:3", &site.repo, "not found");

    site.world.rekindle("keygen").arg("second").ok();
    let signed = site.report("sign os:1 --key second --trust key.pub");
    assert_eq!(signed["channels"], json!(["canary", "latest"]));
    assert!(site.report("list")["images"][0]["releases"][0]["signers"][1].is_string());
    site.report("unpin os:2");
    site.report("prune os --keep-retired 0");
    assert_eq!(site.versions(), [1, 4]);
    assert_eq!(site.report("prune --keep-retired 0")["images"][0]["freed_bytes"], 0);
}

#[test]
fn a_folder_is_served_by_nginx_and_by_us_over_tls() {
    let site = Site::folder();
    from_publish_to_prune(&site);
    assert_eq!(fs::read_dir(site.world.repo.join("os/packs")).unwrap().count(), 2);
    site.heals("os:4", &[&nginx(&site.world.repo, "gzip on; gzip_types *;").url], 4);

    let [own, key] = certificate(site.world.scratch.root(), "own");
    let [other, _] = certificate(site.world.scratch.root(), "other");
    let ours =
        Server::start(site.world.serve_command().flag("--tls-cert", &own).flag("--tls-key", key));
    site.fails("os", &ours.url, "not trusted");
    let (heal, _) = site.new_host("os", &[&ours.url]);
    heal.flag("--ca-cert", other).run().refuses(1, &["not trusted"]);
    let (heal, disk) = site.new_host("os", &[&ours.url]);
    site.finishes((heal.flag("--ca-cert", own), disk), 1);
}

#[test]
fn a_bucket() {
    let server = seaweed();
    let upstream = server.url.clone();
    let proxy = Mock::start(move |request| request.forward(&upstream));
    let site = Site::bucket(&proxy.url);
    from_publish_to_prune(&site);
    // Neither the repeated publish nor the refused one sent a pack.
    assert_eq!((proxy.count("PUT", "/packs/"), proxy.count("DELETE", "/packs/")), (4, 2));

    let prefix = site.repo.trim_start_matches("s3://").replace(' ', "%20").replace('+', "%2B");
    let channel = s3_curl(&server, "GET", &format!("{prefix}/os/channels/latest")).exits(0);
    assert!(channel.stdout.starts_with("rekindle-channel 1\n"), "{channel}");
    site.write(".aws/credentials", &aws_keys(READER_KEY, ""));
    site.heals("os:4", &[&site.repo], 4);
    site.publish(5).run().refuses(1, &["AccessDenied", "AWS keys"]);
}

#[test]
fn a_registry_with_a_password_whose_garbage_is_collected() {
    let server = registry_with_password(None);
    let site = Site::registry(&server.host);
    from_publish_to_prune(&site);

    let stored = || {
        let sizes = Cmd::new("du").arg("-sb").arg(server.scratch.path("storage")).ok().stdout;
        sizes.split('\t').next().unwrap().parse::<u64>().unwrap()
    };
    let before = stored();
    let collect = registry_program().args(["garbage-collect", "--delete-untagged", "config.yml"]);
    collect.current_dir(server.scratch.root()).ok();
    assert!(stored() < before - 2 * SIZE);
    site.heals("os", &[&site.repo], 1);
    site.heals("os:4", &[&site.repo], 4);
}

#[test]
fn a_registry_with_tokens() {
    let (server, _service) = registry_with_tokens(|| 600);
    from_publish_to_prune(&Site::registry(&server.host));
}

#[test]
fn a_registry_s_certificate_must_be_trusted() {
    let files = Site::folder();
    let tls = certificate(files.world.scratch.root(), "registry");
    let server = registry_with_password(Some(&tls));
    let site = Site::registry(&server.host);
    site.publish(1).run().refuses(1, &["not trusted", "--ca-cert"]);
    site.publish(1).flag("--ca-cert", &tls[0]).ok();
    site.fails("os", &site.repo, "not trusted");
    let (heal, disk) = site.new_host("os", &[&site.repo]);
    site.finishes((heal.flag("--ca-cert", &tls[0]), disk), 1);
}

#[test]
fn a_mirror_goes_from_a_folder_through_a_bucket_and_a_registry_and_back() {
    let (bucket, registry) = (seaweed(), registry_with_password(None));
    let mut site = Site::bucket(&bucket.url);
    let hops = [site.repo.clone(), format!("oci://{}/copy", registry.host), "copy".to_owned()];
    site.docker_config(json!({ "auths": { &registry.host: { "auth": basic_login() } } }));
    site.repo = "first".to_owned();
    // Large enough for a second pack.
    image::noise(&site.world.path("source-2"), 66 * MIB, 2);
    site.publish(1).ok();
    site.publish(2).ok();
    site.report("pin os:1");
    let listed = site.report("list");
    for hop in hops {
        let from = std::mem::replace(&mut site.repo, hop);
        let mirror = || site.rekindle("mirror --json").flag("--from", &from).ok().json();
        assert_eq!(mirror()["releases"], json!(["os:1", "os:2"]));
        assert_eq!(site.report("list"), listed);
        let again = mirror();
        assert_eq!((&again["copied_bytes"], &again["channels"]), (&json!(0), &json!([])));
    }
    site.heals("os", &["copy"], 2);
    site.rekindle("mirror --from http://127.0.0.1:1").run().refuses(1, &["web server"]);
}

/// `app` shares with `os`, which is then deleted and pruned. `collect` is the server's part in that.
fn a_release_outlives_its_base(site: &Site, collect: impl Fn()) {
    site.publish(1).ok();
    image::copy(&site.source(1), &site.world.path("source-2"));
    image::damage_blocks(&site.source(2), &[3], 2);
    let app = site.report("publish source-2 --name app --key key --base os");
    assert!(app["added_bytes"].as_u64().unwrap() < SIZE / 8, "{app}");
    site.report("delete os");
    site.report("prune --keep-retired 0");
    collect();
    site.heals("app", &[&site.repo], 2);
    site.command(site.world.rekindle("mirror").args(["--from", &site.repo, "--repo", "copy"])).ok();
    site.heals("app", &["copy"], 2);

    site.report("delete app");
    let pruned = site.report("prune --keep-retired 0");
    assert_eq!(site.report("list")["images"], json!([]), "{pruned}");
    site.rekindle("mirror --from copy").ok();
    site.heals("app", &[&site.repo], 2);
    assert_eq!(site.publish(3).ok().json()["version"], 2);
}

#[test]
fn a_release_outlives_its_base_in_a_bucket() {
    let server = seaweed();
    a_release_outlives_its_base(&Site::bucket(&server.url), || ());
}

#[test]
fn a_release_outlives_its_base_in_a_registry() {
    let server = registry_with_password(None);
    a_release_outlives_its_base(&Site::registry(&server.host), || {
        let collect =
            registry_program().args(["garbage-collect", "--delete-untagged", "config.yml"]);
        collect.current_dir(server.scratch.root()).ok();
    });
    let (server, _service) = registry_with_tokens(|| 600);
    a_release_outlives_its_base(&Site::registry(&server.host), || ());
}
