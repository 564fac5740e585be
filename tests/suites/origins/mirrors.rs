//! Mirrors that fall behind or rot, and origins that are merely broken.

use std::fs;

use serde_json::json;

use super::mock::{Mock, Reply};
use super::servers::*;
use super::site::Site;

#[test]
fn the_newest_channel_wins_wherever_its_origin_stands() {
    let site = Site::published();
    site.world.rekindle("mirror").args(["--from", &site.repo, "--repo", "frozen"]).ok();
    site.publish(2).ok();
    let away = Mock::start(|_| Reply::new(503, ""));
    site.heals("os", &["frozen", &away.url, &site.repo], 2);
    site.heals("os", &[&site.repo, "frozen"], 2);
    site.heals("os", &["frozen", &away.url], 1);

    // Newest means the last to be signed, so a rollback is followed too.
    site.world.rekindle("mirror").args(["--from", &site.repo, "--repo", "frozen"]).ok();
    site.rekindle("promote os:1 --key key").ok();
    site.heals("os", &["frozen", &site.repo], 1);

    // A channel that is ahead of its release stops no host from starting.
    site.publish(3).ok();
    fs::remove_file(site.world.repo.join("os/releases/3")).unwrap();
    let output = site.heals("os", &[&site.repo, "frozen"], 2);
    assert!(output.stderr.contains("a newer release cannot be had"), "{output}");
}

#[test]
fn a_mirror_fails_last_and_verifying_mends_a_bucket() {
    let bucket = seaweed();
    let mut site = Site::bucket(&bucket.url);
    site.repo = "source".to_owned();
    site.publish(1).ok();
    let pack =
        || fs::read_dir(site.world.path("source/os/packs")).unwrap().next().unwrap().unwrap();
    fs::remove_file(pack().path()).unwrap();
    site.publish(2).ok();
    let pack = pack();
    site.repo = "s3://images/rotting".to_owned();
    let failed = site.rekindle("mirror --from source --json").run().exits(1);
    assert!(failed.stderr.contains("cannot mirror os:1"), "{failed}");
    assert_eq!(failed.json()["releases"], json!(["os:2"]));
    site.heals("os", &[&site.repo], 2);

    fs::remove_file(site.world.path("source/os/releases/1")).unwrap();
    let mut rotten = fs::read(pack.path()).unwrap();
    rotten[8192..12288].fill(0);
    fs::write(site.world.path("rotten"), rotten).unwrap();
    let url = format!("{}/images/rotting/os/packs/{}", bucket.url, pack.file_name().display());
    let login = format!("{WRITER_KEY}:{SECRET}");
    let put = site.world.command("curl").args(["-fsS", "--aws-sigv4", "aws:amz:us-east-1:s3"]);
    let put = put.flag("-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD");
    put.flag("-u", login).flag("-T", "rotten").arg(url).ok();
    assert_eq!(site.report("mirror --from source")["releases"], json!([]));
    assert_eq!(site.report("mirror --from source --verify")["releases"], json!(["os:2"]));
    site.heals("os", &[&site.repo], 2);
}

#[test]
fn a_broken_origin_is_a_failure_and_a_forged_file_is_distrust() {
    let site = Site::published();
    let path = site.world.repo.join("os/channels/latest");
    let channel = fs::read_to_string(&path).unwrap();
    for (text, status) in [
        ("<html>Log in to the hotel's network</html>", 1),
        ("", 1),
        (&channel[..channel.len() - 20], 1),
        (&channel.replace("\"version\":1", "\"version\":2"), 4),
    ] {
        fs::write(&path, text).unwrap();
        site.new_host("os", &[&site.repo]).0.run().refuses(status, &[&site.repo]);
    }
}
