//! Container images, as each tool saves them.

use rekindle_format::Digest;
use serde_json::{Value, json};

use crate::common::Publisher;

fn hex(bytes: &[u8]) -> String {
    Digest::of(bytes).to_string()
}

/// Has published the layout `oci`, with the layers `1.tar` and `2.tar`.
fn with_image() -> Publisher {
    let publisher = Publisher::new();
    publisher.shell(
        "mkdir 1 2; echo old >1/app; echo gone >1/gone; echo new >2/app; touch 2/.wh.gone
         for n in 1 2; do tar -C $n -cf $n.tar .; done",
    );
    layout(&publisher, "oci", &[image(&publisher, "oci", &config(&publisher))]);
    publisher.report("oci");
    let process = publisher.manifest(1).process.unwrap();
    assert_eq!((process.command, process.working_dir), (vec!["/app".into()], "/srv".into()));
    publisher
}

fn config(publisher: &Publisher) -> Value {
    let layers = ["1.tar", "2.tar"].map(|name| format!("sha256:{}", hex(&publisher.read(name))));
    let run = json!({ "Cmd": ["/app"], "Env": ["A=b"], "User": "7", "WorkingDir": "/srv" });
    json!({ "os": "linux", "architecture": "amd64", "config": run, "rootfs": { "diff_ids": layers } })
}

fn changed(publisher: &Publisher, key: &str, value: Value) -> Value {
    let mut config = config(publisher);
    config[key] = value;
    config
}

fn blob(publisher: &Publisher, folder: &str, kind: &str, bytes: &[u8]) -> Value {
    publisher.write(&format!("{folder}/blobs/sha256/{}", hex(bytes)), bytes);
    let kind = format!("application/vnd.oci.image.{kind}");
    json!({ "mediaType": kind, "digest": format!("sha256:{}", hex(bytes)), "size": bytes.len() })
}

/// Returns the descriptor of its manifest.
fn image(publisher: &Publisher, folder: &str, config: &Value) -> Value {
    let layer = |name| blob(publisher, folder, "layer.v1.tar", &publisher.read(name));
    let config = blob(publisher, folder, "config.v1+json", config.to_string().as_bytes());
    let layers = [layer("1.tar"), layer("2.tar")];
    let manifest = json!({ "schemaVersion": 2, "config": config, "layers": layers });
    blob(publisher, folder, "manifest.v1+json", manifest.to_string().as_bytes())
}

fn layout(publisher: &Publisher, folder: &str, entries: &[Value]) {
    publisher.write(&format!("{folder}/oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#);
    let index = json!({ "schemaVersion": 2, "manifests": entries });
    publisher.write(&format!("{folder}/index.json"), index.to_string());
}

/// A folder as `docker save` fills it, with an entry for each configuration.
fn docker_save(publisher: &Publisher, folder: &str, prefix: &str, images: &[(Value, Value)]) {
    let entries = images.iter().map(|(tags, config)| {
        let name = format!("{prefix}{}", hex(config.to_string().as_bytes()));
        publisher.write(&format!("{folder}/{name}"), config.to_string());
        json!({ "Config": name, "RepoTags": tags, "Layers": ["1.tar.gz", "2.tar.gz"] })
    });
    publisher.write(&format!("{folder}/manifest.json"), Value::from_iter(entries).to_string());
    publisher.shell(&format!("for n in 1 2; do gzip <$n.tar >{folder}/$n.tar.gz; done"));
}

#[test]
fn each_tool_s_layout_gives_the_same_release() {
    let publisher = with_image();
    docker_save(&publisher, "crane", "sha256:", &[(json!(["app:1"]), config(&publisher))]);
    let skopeo = "skopeo --insecure-policy copy -q";
    for script in [
        "tar -C crane -cf out .",
        "cp -r crane out",
        &format!("{skopeo} oci:oci dir:out"),
        &format!("{skopeo} --format v2s2 oci:oci dir:docker-dir; tar -C docker-dir -czf out ."),
        &format!(
            "{skopeo} oci:oci docker-archive:saved.tar:app:1; mkdir out; tar -C out -xf saved.tar"
        ),
        "cp -r oci out; printf '\\357\\273\\277' | cat - oci/index.json >out/index.json",
        "cp -r oci sparse; fallocate -d sparse/blobs/sha256/$(sha256sum <1.tar | head -c 64); tar -C sparse -Scf out .",
    ] {
        publisher.assert_twin(script);
    }
    for (script, words) in [
        ("cp -r oci out; rm out/oci-layout", "no list of them"),
        (
            "mkdir out; tar -C out -xf saved.tar; truncate -s 20 out/manifest.json",
            "manifest.json: it is not",
        ),
        ("cp -r crane out; echo >>$(echo out/sha256:*)", "does not match its digest"),
        ("cp -r crane out; rm out/2.tar.gz", "it is missing"),
    ] {
        publisher.assert_refused(script, words);
    }
}

#[test]
fn docker_s_first_layout_is_followed_by_its_parents() {
    let publisher = with_image();
    let [base, top] = ["b", "a"].map(|digit| digit.repeat(64));
    let run = config(&publisher)["config"].take();
    let describe =
        |id: &str, json: Value| publisher.write(&format!("v1/{id}/json"), json.to_string());
    describe(&base, json!({ "id": base }));
    describe(&top, json!({ "id": top, "parent": base, "config": run }));
    publisher.write("v1/repositories", json!({ "app": { "1": top, "latest": top } }).to_string());
    publisher.shell(&format!("cp 1.tar v1/{base}/layer.tar; cp 2.tar v1/{top}/layer.tar"));
    publisher.assert_twin("tar -C v1 -cf out .");
    publisher.assert_twin("cp -r v1 out");
    let linked = format!("cp -r v1 out; ln -sf $PWD/1.tar out/{base}/layer.tar");
    publisher.assert_refused(&linked, "a link to a file outside");
    publisher.assert_refused("cp -r v1 out; rm out/repositories", "no list of them");
    describe(&base, json!({ "id": base, "parent": top }));
    publisher.assert_refused("cp -r v1 out", "in a circle");
}

#[test]
fn a_save_with_several_platforms_gives_ours_and_two_images_need_a_tag() {
    let publisher = with_image();
    let ours = config(&publisher);
    let mut arm = changed(&publisher, "architecture", json!("arm64"));
    arm["config"] = Value::Null;
    let mut demanding = changed(&publisher, "variant", json!("v3"));
    demanding["config"] = Value::Null;
    let other = changed(&publisher, "config", Value::Null);
    let tagged = |config: &Value| (json!(["app:1"]), config.clone());
    let untagged = |config: &Value| (Value::Null, config.clone());

    docker_save(&publisher, "a", "", &[tagged(&arm), untagged(&demanding), untagged(&ours)]);
    publisher.assert_twin("cp -r a out");
    docker_save(&publisher, "b", "", &[untagged(&ours), untagged(&other)]);
    publisher.assert_refused("cp -r b out", "several images");
    docker_save(&publisher, "c", "", &[tagged(&arm)]);
    publisher.assert_refused("cp -r c out", "it is for [linux/arm64]");
    // Docker lists its own platform in one file, and all in the other.
    let entries = [&arm, &ours].map(|config| image(&publisher, "c", config));
    layout(&publisher, "c", &entries);
    publisher.assert_twin("cp -r c out");

    let named = |name: &str| {
        let mut entry = entries[1].clone();
        entry["annotations"] = json!({ "org.opencontainers.image.ref.name": name });
        entry
    };
    layout(&publisher, "oci", &[named("1"), named("latest")]);
    publisher.assert_twin("cp -r oci out");
    let mut absent = image(&publisher, "elsewhere", &other);
    absent["platform"] = json!({ "os": "linux", "architecture": "amd64" });
    layout(&publisher, "oci", &[absent]);
    publisher.assert_refused("cp -r oci out", "its manifest for linux/amd64 is missing");
}

#[test]
fn a_configuration_is_read_as_docker_reads_it() {
    let publisher = with_image();
    let save = |key, value| {
        layout(&publisher, "oci", &[image(&publisher, "oci", &changed(&publisher, key, value))]);
    };
    let labels = json!({ "a": "1", "A": "2" });
    for (key, value) in [
        ("os", json!("")),
        ("architecture", Value::Null),
        ("architecture", json!("x86_64")),
        ("config", json!({ "cmd": ["/app"], "ENV": ["A=b"], "user": "7", "workingDir": "/srv" })),
        (
            "config",
            json!({ "Cmd": "/app", "cmd": null, "Entrypoint": null, "Env": ["A=b"], "User": "7",
                "WorkingDir": "/srv", "Labels": labels }),
        ),
    ] {
        save(key, value);
        publisher.assert_twin("cp -r oci out");
    }
    for (key, value, words) in [
        ("config", json!({ "User": "0", "user": "7" }), "user has two values"),
        ("os", json!("windows"), "it is for [windows/amd64]"),
        ("rootfs", Value::Null, "an artifact"),
    ] {
        save(key, value);
        publisher.assert_refused("cp -r oci out", words);
    }
}
