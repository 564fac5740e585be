//! What earlier releases of Rekindle have stored. `tests/fixtures` says what each sample holds.

use std::fs;

use rekindle_e2e::{KIB, World, image, project_root};

use crate::fixture::Fixture;

fn unpack(sample: &str) -> World {
    let world = World::new();
    fs::rename(&world.public_key, world.path("new.pub")).unwrap();
    let archive = project_root().join("tests/fixtures").join(sample).join("files.tar.gz");
    world.command("tar").args(["--no-same-owner", "-xf"]).arg(archive).ok();
    world
}

/// Each release from the state folder alone and from the repository alone, and the overlay.
fn assert_opens(world: &World, releases: &[&str], flags: &[&str]) {
    for (state, origin) in [("state", "no origin"), ("empty", "repo")] {
        let export = |release, to| {
            let export =
                world.rekindle("export").args([release, "--raw", to, "--overwrite"]).args(flags);
            export.args(["--trust", "key.pub", "--state-dir", state, "--origin", origin])
        };
        releases.iter().for_each(|release| drop(export(release, release).ok()));
        export("os:1", "written").args(["--overlay", "overlay"]).ok();
        world.command("sha256sum").args(["-c", "sha256sums"]).ok();
    }
    let floors = world.rekindle("floors").args(["--json", "--state-dir", "state"]).ok().json();
    let stored: serde_json::Value =
        serde_json::from_slice(&fs::read(world.path("floors.json")).unwrap()).unwrap();
    assert_eq!(
        (&floors["versions"], &floors["sequences"]),
        (&stored["versions"], &stored["sequences"])
    );
}

pub fn format_1_opens_whole_and_serves_as_a_base(_: &Fixture) {
    let world = unpack("format-1-updates");
    assert_opens(&world, &["os:1", "os:2"], &[]);

    image::damage_blocks(&world.path("os:2"), &[3], 1);
    let published =
        world.publish_command("./os:2", "os").args(["--trust", "key.pub", "--json"]).ok().json();
    assert_eq!(published["base"]["version"], 2);
    assert!(published["added_bytes"].as_u64().unwrap() < 12 * KIB, "{published}");
    world.rekindle("prune").args(["--repo", "repo", "--keep-retired", "0"]).ok();
    let heal = world.rekindle("heal").args(["os", "--origin", "repo", "--trust", "new.pub"]);
    heal.args(["--state-dir", "other", "--disk", "disk"]).ok();
    image::assert_same(&world.path("disk"), &world.path("os:2"));
}

pub fn format_2_opens_whole(_: &Fixture) {
    let world = unpack("format-2");
    assert_opens(&world, &["os:1", "app:1", "private:2"], &["--decrypt-with", "identity"]);
    assert_eq!(world.publish("./os:1", "gone").manifest.version, 2);
}
