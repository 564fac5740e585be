//! What `publish` takes, and what it refuses.

use std::fs;
use std::time::Duration;

use rekindle_e2e::{Cmd, World, project_root, wait_until};
use rekindle_format::Digest;
use serde_json::{Value, json};
use tar::EntryType;

use crate::fixture::{Fixture, e2fsprogs};
use crate::layers::Layer;
use crate::publisher::Publisher;

/// Publishing finds that the repository holds this disk, and what to run, already.
#[track_caller]
fn assert_is_the_test_image(publisher: &Publisher, source: &str) {
    let report = publisher.publish(source, "app");
    assert_eq!((&report["version"], &report["changed"]), (&json!(1), &json!(false)), "{source}");
}

fn read_json(publisher: &Publisher, path: &str) -> Value {
    serde_json::from_slice(&fs::read(publisher.path(path)).unwrap()).unwrap()
}

fn blob(layout: &str, descriptor: &Value) -> String {
    format!("{layout}/blobs/{}", descriptor["digest"].as_str().unwrap().replace(':', "/"))
}

pub fn the_file_system_is_clean(fixture: &Fixture) {
    let publisher = &fixture.publisher();
    let host = World::new();
    let disk = publisher.heal_on(&host, "app");
    assert!(!e2fsprogs(&["e2fsck", "-fn"], &disk).contains("? no"));
    assert!(e2fsprogs(&["debugfs", "-R", "htree many"], &disk).contains("Root node dump"));
}

pub fn every_form_of_an_image_gives_the_same_release(fixture: &Fixture) {
    let publisher = &fixture.publisher();
    publisher.shell(
        "copy() { skopeo --insecure-policy copy --quiet oci:layout:v1 \"$@\"; }
         copy docker-archive:docker.tar:example.com/app:v1
         copy oci-archive:oci.tar
         copy oci:zstd:v1 --dest-compress-format zstd
         gzip -1 <docker.tar >docker.tgz",
    );
    for source in ["layout:v1", "docker.tar", "docker.tgz:example.com/app:v1", "oci.tar", "zstd"] {
        assert_is_the_test_image(publisher, source);
    }
    let root_hash = |name| publisher.publish("layout", name)["root_hash"].clone();
    assert_eq!(root_hash("app"), root_hash("another-name"));
}

pub fn a_registry_gives_the_same_release(fixture: &Fixture) {
    let publisher = &fixture.publisher();
    let config = "{version: 0.1, http: {addr: '127.0.0.1:0'}, storage: {inmemory: {}}}";
    fs::write(publisher.path("registry.yml"), config).unwrap();
    let program = project_root().join("target/tools/docker-registry/usr/bin/docker-registry");
    let registry = Cmd::new(program).arg("serve").arg(publisher.path("registry.yml")).spawn();
    let address =
        || Some(registry.stderr().split_once("listening on ")?.1.split_once('"')?.0.to_owned());
    wait_until("the registry listens", Duration::from_secs(60), || address().is_some());
    let image = format!("docker://{}/team/app", address().unwrap());
    publisher.shell(&format!(
        "copy() {{ skopeo --insecure-policy copy --quiet --dest-tls-verify=false oci:layout:v1 \"$@\"; }}
         copy {image}:latest --digestfile digest
         copy {image}:docker --format v2s2"
    ));
    for reference in ["", ":docker", &format!("@{}", publisher.shell("cat digest").trim())] {
        assert_is_the_test_image(publisher, &format!("{image}{reference}"));
    }
    let missing = publisher.publish_command(&format!("{image}:v9"), "app");
    missing.run().refuses(1, &["team/app:v9", "does not have it"]);
}

pub fn an_index_gives_its_amd64_image(fixture: &Fixture) {
    let publisher = &fixture.publisher();
    publisher
        .shell("cp -r layout multi; umoci config --image multi:v1 --tag arm --architecture arm64");
    publisher.publish_command("multi", "app").run().refuses(1, &["several images", "v1", "arm"]);
    publisher.publish_command("multi:arm", "app").run().refuses(1, &["linux/arm64", "linux/amd64"]);

    let mut index = read_json(publisher, "multi/index.json");
    let entries = index["manifests"].as_array_mut().unwrap();
    for entry in entries.iter_mut() {
        let is_arm = entry["annotations"].take().to_string().contains("arm");
        let architecture = if is_arm { "arm64" } else { "amd64" };
        entry["platform"] = json!({ "os": "linux", "architecture": architecture });
    }
    entries.sort_by_key(|entry| entry["platform"]["architecture"] == "amd64");
    let inner = index.to_string();
    let digest = format!("sha256:{}", Digest::of(inner.as_bytes()));
    let descriptor = json!({ "digest": digest, "size": inner.len() });
    fs::write(publisher.path(&blob("multi", &descriptor)), inner).unwrap();
    let outer = json!({ "schemaVersion": 2, "manifests": [descriptor] });
    fs::write(publisher.path("multi/index.json"), outer.to_string()).unwrap();
    assert_is_the_test_image(publisher, "multi");
}

pub fn a_new_command_is_a_new_release(fixture: &Fixture) {
    let publisher = &fixture.publisher();
    publisher.shell("cp -r layout changed; umoci config --image changed:v1 --config.cmd other");
    let [before, after] = ["layout", "changed"].map(|source| publisher.publish(source, "command"));
    assert_eq!((&after["version"], &after["root_hash"]), (&json!(2), &before["root_hash"]));
}

pub fn damaged_parts_are_refused(fixture: &Fixture) {
    let publisher = &fixture.publisher();
    let refused_with_a_changed_byte = |source, path: &str, at: fn(&[u8]) -> usize| {
        let sound = fs::read(publisher.path(path)).unwrap();
        let mut bytes = sound.clone();
        bytes[at(&sound)] ^= 1;
        fs::write(publisher.path(path), bytes).unwrap();
        publisher
            .publish_command(source, "damaged")
            .run()
            .refuses(1, &[source, "match its digest"]);
        fs::write(publisher.path(path), sound).unwrap();
    };
    publisher.shell(
        "cp -r layout broken
         skopeo --insecure-policy copy --quiet oci:layout:v1 docker-archive:broken.tar",
    );
    let top = &read_json(publisher, "broken/index.json")["manifests"][0];
    let manifest = read_json(publisher, &blob("broken", top));
    for descriptor in [top, &manifest["config"], &manifest["layers"][1]] {
        // In a layer this is gzip's time stamp, which nothing but the digest covers.
        refused_with_a_changed_byte("broken", &blob("broken", descriptor), |_| 5);
    }
    let in_a_file = |tar: &[u8]| tar.windows(8).position(|bytes| bytes == b"exit 42\n").unwrap();
    refused_with_a_changed_byte("broken.tar", "broken.tar", in_a_file);
    assert!(!publisher.path("repo/damaged/releases/1").exists());
}

pub fn no_path_escapes(fixture: &Fixture) {
    let publisher = &fixture.publisher();
    publisher.shell("mkdir -m 777 outside; echo kept >outside/victim; chmod 666 outside/victim");
    let outside = publisher.path("outside").to_str().unwrap().to_owned();
    let mut layer = Layer::new();
    layer.link(EntryType::Symlink, "link", &outside);
    layer.file("link/through-link", "1");
    layer.file("link/.wh.victim", "");
    layer.file(&format!("{outside}/absolute"), "2");
    layer.file(&format!("{}{outside}/victim", "../".repeat(20)), "3");
    publisher.make_layout("escapes", &[layer.finish()]);
    publisher.publish("escapes", "escapes");
    assert_eq!(publisher.shell("ls outside; cat outside/victim"), "victim\nkept\n");

    let host = World::new();
    let disk = publisher.heal_on(&host, "escapes");
    let read = |name| e2fsprogs(&["debugfs", "-R", &format!("cat {outside}/{name}")], &disk);
    assert_eq!(["through-link", "absolute", "victim"].map(read), ["1", "2", "3"]);
}

pub fn a_root_file_system_tar_equals_its_folder(fixture: &Fixture) {
    let publisher = &fixture.publisher();
    publisher.shell(
        "long=files/$(printf %090d/%090d 1 2); mkdir -p $long; cp /bin/busybox $long/file
         echo '[1]' >files/manifest.json; ln $long/file files/twin; ln -s $long files/link
         setfattr -n user.note -v hello files/twin
         find files -exec touch -h -d @1700000000 {} +; touch -d @0 files; chmod -R u=rwX,go=rX files
         # The folder itself is left out, as it is when it is published.
         pack() { tar -C files $@ $(ls files); }
         pack --xattrs -cf root.tar; pack --xattrs --zstd -cf root.tar.zst; head -c 9000 root.tar >cut.tar",
    );
    let root_hash = |source| publisher.publish(source, "root")["root_hash"].clone();
    assert_eq!(root_hash("root.tar"), root_hash("files"));
    assert_eq!(root_hash("root.tar.zst"), root_hash("files"));
    publisher.shell(
        "setfattr -x user.note files/twin; tar -C files --format=gnu -cf gnu.tar $(ls files)",
    );
    assert_eq!(root_hash("gnu.tar"), root_hash("files"));
    publisher.publish_command("cut.tar", "root").run().refuses(1, &["cut.tar", "cut short"]);
}

pub fn run_says_what_is_missing(fixture: &Fixture) {
    let host = World::new();
    let run = |name| fixture.on(&host, "run", name).env("REKINDLE_GUEST_DIR", "empty");
    run("app").run().refuses(1, &["default kernel", "images/guests/install"]);
    run("app").flag("--kernel", "kernel").run().refuses(1, &["guest agent", "empty"]);
    run("app").flag("--entrypoint", "").run().refuses(1, &["app", "no program"]);
}
