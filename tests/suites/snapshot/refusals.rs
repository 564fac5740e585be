//! Bad input, and snapshots that fail.

use std::fs;
use std::os::unix::fs::symlink;

use rekindle_e2e::function::edit_state;
use rekindle_e2e::{Cmd, MIB, World, image};
use serde_json::{Value, json};

use crate::fixture::{Fixture, Host};
use crate::published::load_body;

pub fn bad_files_are_refused_and_a_failed_snapshot_loses_nothing(fixture: &Fixture) {
    let host = fixture.host();
    let path = |name| host.world.path(name);
    let (good, bad) = (fixture.path("state"), path("bad"));
    let ends = |more: Value, cause: &str| {
        let mut vm = host.monitor("ending");
        vm.load(&bad, more).refuses(cause);
        assert!(vm.process.wait().exits(1).stderr.contains(cause));
        vm.folder
    };
    let refuses = |cause: &str| ends(Value::Null, cause);
    let bytes = fs::read(&good).unwrap();
    fs::write(&bad, &bytes[..bytes.len() / 2]).unwrap();
    refuses("cut or changed");
    fs::write(
        &bad,
        String::from_utf8(bytes.clone()).unwrap().replace("\"vcpu_count\":1", "\"vcpu_count\":2"),
    )
    .unwrap();
    refuses("cut or changed");
    fs::write(&bad, &bytes).unwrap();
    let vm = host.monitor("vm");
    vm.load(&bad, Value::Null).refuses("bad.root.overlay\": it does not exist");
    symlink(fixture.path("state.root.overlay"), path("bad.root.overlay")).unwrap();
    fs::write(path("bad.memory"), [0; 4096]).unwrap();
    refuses("has 4096 bytes");
    fs::remove_file(path("bad.memory")).unwrap();
    symlink(fixture.path("state.memory"), path("bad.memory")).unwrap();
    // No processor has this one.
    edit_state(&good, &bad, |saved| {
        saved["machine"]["features"]["leaves"][0][2][2] = (1 << 16).into()
    });
    refuses("lacks features that the guest was using: bit 16 of ECX");
    edit_state(&good, &bad, |saved| {
        saved["machine"]["bus"]["virtio"][0]["queues"][0]["used_ring"] = (1_u64 << 40).into()
    });
    let kept = json!({"drive_overrides": [{"drive_id": "root", "image": {"name": "root", "overlay": "kept", "heal": "off"}}]});
    assert!(!ends(kept.clone(), "outside the guest's memory").join("kept").exists());
    fs::write(vm.folder.join("kept"), "precious").unwrap();
    vm.load(&good, kept).refuses("it exists");
    let other = json!({"drive_overrides": [{"drive_id": "root", "image": {"name": "warm", "ephemeral": true}}]});
    vm.load(&good, other).refuses("another release: version 1 has the root hash");

    // After a refusal by a verified drive, the same monitor still loads a good one.
    vm.load(&good, Value::Null).done();
    assert_eq!(vm.hello().0, 2);
    let small = path("small");
    fs::create_dir(&small).unwrap();
    Cmd::new("mount").args(["-t", "tmpfs", "-o", "size=100M", "tmpfs"]).arg(&small).ok();
    let earlier = small.join("state");
    vm.save("Full", &earlier).done();
    vm.set_state("Resumed").done();
    assert_eq!(vm.hello().0, 3);
    Cmd::new("sh")
        .args(["-c", "cat /dev/zero >small/filler; truncate -s -4M small/filler"])
        .current_dir(path(""))
        .run();
    vm.save("Full", &earlier).refuses("No space left");
    vm.save("Full", &small).refuses("not a regular file");
    vm.set_state("Resumed").done();
    assert_eq!(vm.hello().0, 4);
    assert_eq!(fs::read_dir(&small).unwrap().count(), 4);
    drop(vm);
    let vm = host.monitor("earlier");
    fs::write(&bad, &bytes).unwrap();
    fs::remove_file(path("bad.root.overlay")).unwrap();
    symlink(small.join("state.root.overlay"), path("bad.root.overlay")).unwrap();
    vm.load(&bad, Value::Null).refuses("belongs to another snapshot");
    vm.load(&earlier, Value::Null).done();
    assert_eq!(vm.hello().0, 3);
    Cmd::new("umount").arg("--lazy").arg(&small).ok();
}

pub fn publish_refuses_what_does_not_belong_together(fixture: &Fixture) {
    let world = fixture.world();
    let world = World { repo: world.path("empty"), ..world };
    let publish = |memory| {
        world
            .publish_command(fixture.path("state"), "warm")
            .flag("--memory", fixture.path(memory))
            .arg("--plaintext")
    };
    world.publish_command(fixture.path("state"), "warm").run().refuses(1, &["--memory"]);
    publish("data").run().refuses(1, &["has 1048576 bytes"]);
    publish("state.memory").run().refuses(1, &["needs root:1; mirror that here first"]);
    publish("state.memory").arg("--zero-free").run().refuses(1, &["are for disks"]);
    world
        .publish_command(fixture.path("data"), "warm")
        .flag("--memory", fixture.path("data"))
        .arg("--plaintext")
        .run()
        .refuses(1, &["not a state file"]);
}

/// A tenant signs the state, and could put any path in it. The floor applies as well.
pub fn a_published_state_names_nothing_on_the_host(fixture: &Fixture) {
    let host = Host::of(fixture.own_world());
    let (world, state) = (&host.world, host.world.path("hostile"));
    let trap = world.path("trap");
    edit_state(&fixture.path("state"), &state, |saved| {
        let config = &mut saved["config"];
        config["drives"][0]["image"] = json!({"name": "root", "disk": trap, "overlay": trap});
        (config["network-interfaces"], config["mmds-config"]) = (json!([]), Value::Null);
        config["vsock"]["uds_path"] = json!(trap);
        config["serial"] = json!({"serial_out_path": trap});
    });
    symlink(fixture.path("state.root.overlay"), world.path("hostile.root.overlay")).unwrap();
    world
        .publish_command(&state, "hostile")
        .flag("--memory", fixture.path("state.memory"))
        .arg("--plaintext")
        .ok();
    let vm = host.monitor("vm");
    let mut body = load_body(json!({"name": "hostile", "heal": "off"}));
    body["network_overrides"] = json!([]);
    vm.api
        .put("/snapshot/load", &json!({"image": body["image"]}))
        .refuses("its vsock needs a socket");
    // It gets as far as the machine, which lacks a device now, or has no KVM.
    assert_eq!(vm.api.put("/snapshot/load", &body).status, 400);
    assert!(!trap.exists());

    image::noise(&world.path("newer"), MIB, 1);
    world.publish_command(world.path("newer"), "root").args(["--min-version", "2"]).ok();
    world.rekindle("heal").arg("root:2").flag("--state-dir", &world.state).ok();
    vm.api.put("/snapshot/load", &body).refuses("below this host's floor of 2");
}
