//! A warm start on a host that knows many names.
//!
//! One name is published and started. The others are written straight into the repository and the
//! state folder, with their floors, as if each had been.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Instant;

use rekindle_e2e::{Process, World, image};
use rekindle_format::{Channel, Digest, ImageName, Manifest, SecretKey, Signed, layout};
use serde_json::{Map, json};

use crate::fixtures;
use crate::measure::{TIME_LIMIT, in_turns, seconds, time};
use crate::table::{Goal, Table};

const COUNTS: [usize; 2] = [100, 100_000];
/// So many names of each host are started.
const STARTED: usize = 50;

pub fn run() -> Table {
    let mut table = Table::default();
    let hosts = COUNTS.map(host_with);
    let mut turn = 0;
    let mut next_name = |host: usize| {
        turn += 1;
        format!("user-{}", turn / 2 % STARTED * (COUNTS[host] / STARTED))
    };
    let command = |world: &World, name: &str| seconds(world.host("heal", name, &world.repo));
    // The first to raise a floor spreads them over their files.
    let [_, first] = hosts.each_ref().map(|world| command(world, "first"));
    let case = "The first command, with the floors of 100,000 names in one file";
    table.report(case, time(first), "its deadline (30 s)".to_owned());
    for (host, world) in hosts.iter().enumerate() {
        (0..2 * STARTED).for_each(|_| _ = command(world, &next_name(host)));
    }
    let [few, many] = in_turns(101, |host| command(&hosts[host], &next_name(host)));
    table.compare(
        "A command on a whole disk, no daemon, 100,000 names",
        &many,
        ("100", &few),
        time,
        Goal::AtMost(2.0),
    );

    let daemons: [(Process, _); 2] = hosts.each_ref().map(|world| world.daemon(&world.repo));
    let [few, many] = in_turns(501, |host| start(&daemons[host].1, &next_name(host)));
    table.compare("Warm start, 100,000 names", &many, ("100", &few), time, Goal::AtMost(2.0));
    table
}

fn host_with(count: usize) -> World {
    let world = fixtures::world();
    image::noise(&world.path("source"), 8192, 1);
    let mut first = world.publish("source", "first").manifest;
    first.packs.0[0].image = Some(first.name.clone());
    let key = SecretKey::from_pem(&fs::read(&world.key).unwrap()).unwrap();
    let domain = format!("key-{:.32}", key.public());
    let mut versions = Map::new();
    let mut sequences = Map::new();
    for number in 0..count {
        let name: ImageName = format!("user-{number}").parse().unwrap();
        let manifest = Manifest { name: name.clone(), min_version: 1, ..first.clone() };
        let release = Signed::sign(&manifest, &key).unwrap();
        let channel = Channel {
            name,
            channel: Default::default(),
            sequence: 1,
            version: 1,
            release: release.id(),
        };
        let name = &channel.name;
        for (path, bytes) in [
            (layout::release(name, 1), release.as_bytes()),
            (
                layout::channel(name, &channel.channel),
                Signed::sign(&channel, &key).unwrap().as_bytes(),
            ),
        ] {
            fs::create_dir_all(world.repo.join(&path).parent().unwrap()).unwrap();
            fs::write(world.repo.join(path), bytes).unwrap();
        }
        versions.insert(format!("{domain}/{name}"), 1.into());
        sequences.insert(format!("{domain}/{name}:latest"), 1.into());
    }
    let folder = world.state.join("domains").join(domain);
    fs::create_dir_all(&folder).unwrap();
    world
        .command("cp")
        .arg("-al")
        .args([&world.repo, &folder.join("images")])
        .limit(TIME_LIMIT)
        .ok();
    let head = json!({"tpm": false, "epoch": 0, "resets": [], "versions": versions});
    let floors = format!("rekindle-floors 1\n{head}\n{}\n", json!(sequences));
    for copy in ["floors.a", "floors.b"] {
        fs::write(world.state.join(copy), format!("{floors}{}\n", Digest::of(floors.as_bytes())))
            .unwrap();
    }
    world
}

/// The seconds from connecting to the daemon until it has admitted the release, as for a monitor.
fn start(socket: &Path, image: &str) -> f64 {
    let request = json!({
        "type": "open", "image": image, "purpose": "start", "origins": [], "fresh": false,
        "patience": 30, "is_drive": true, "takes_lenders": true,
    });
    let message = [&[1, 0, 0, 0, 0, 0, 0, 0, 0], request.to_string().as_bytes()].concat();
    let length = (message.len() as u32).to_le_bytes();
    let began = Instant::now();
    let mut stream = UnixStream::connect(socket).unwrap();
    stream.write_all(&[&b"rekindle-daemon\0\x01\0\0\0"[..], &length, &message].concat()).unwrap();
    let mut head = [0; 24];
    stream.read_exact(&mut head).unwrap();
    let mut reply = vec![0; u32::from_le_bytes(*head.last_chunk().unwrap()) as usize];
    stream.read_exact(&mut reply).unwrap();
    let took = began.elapsed().as_secs_f64();
    let reply = String::from_utf8_lossy(&reply);
    assert!(reply.contains(r#""type":"opened""#), "{reply}");
    took
}
