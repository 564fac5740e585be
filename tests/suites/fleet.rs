//! The daemon as a platform runs it: many drives, several tenants, a limited cache, and an operator.

#[path = "fleet/operator.rs"]
mod operator;
#[path = "fleet/sharing.rs"]
mod sharing;
#[path = "fleet/tenants.rs"]
mod tenants;

use std::path::PathBuf;
use std::time::Duration;

use rekindle_e2e::fleet::Host;
use rekindle_e2e::{World, image};

const LIMIT: Duration = Duration::from_secs(120);
const NO_HEALER: &[&str] = &["--read-only", "--heal", "off"];

/// A host whose origin has `size` bytes of noise as `web`, and the source of that.
fn host(size: u64, settings: &str) -> (Host, PathBuf) {
    let world = World::new();
    let source = world.path("web.img");
    image::noise(&source, size, 1);
    (Host::new(world, &source, settings), source)
}

/// Publishes other noise as `name`.
fn publish(host: &Host, name: &str, size: u64, seed: u64) -> PathBuf {
    let source = host.world.path(&format!("{name}-{seed}.img"));
    image::noise(&source, size, seed);
    host.world.publish(&source, name);
    source
}

/// The releases that `status` shows as whole.
fn whole(host: &Host) -> Vec<String> {
    let status = host.status();
    let images = status["images"].as_array().unwrap().iter().filter(|image| image["whole"] == true);
    images
        .map(|image| format!("{}:{}", image["name"].as_str().unwrap(), image["version"]))
        .collect()
}
