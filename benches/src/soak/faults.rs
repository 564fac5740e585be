//! What goes wrong, one thing at a time.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use rekindle_e2e::Fault;

use super::site::Site;

pub const NAMES: &[&str] =
    &["updates", "damaged disks", "damaged cache files", "outages", "full disks", "daemon kills"];

pub fn run(site: &Site, mut rng: Rng, pause: Duration) {
    while !site.is_over() {
        sleep(pause.mul_f64(0.5 + rng.f64()));
        let name = NAMES[rng.usize(..NAMES.len())];
        let lasts = Duration::from_secs(rng.u64(2..12));
        match name {
            "updates" => site.publish(&mut rng),
            "damaged disks" => {
                damage(site, &mut rng, |path| path.extension().is_some_and(|it| it == "img"))
            }
            "damaged cache files" => {
                damage(site, &mut rng, |path| path.extension().is_none_or(|it| it != "img"))
            }
            "outages" => {
                site.proxy.set(
                    [Fault::Away, Fault::Stall, Fault::Cut, Fault::Status(503)][rng.usize(..4)]
                        .clone(),
                );
                sleep(lasts);
                site.proxy.set(Fault::None);
            }
            "full disks" => {
                site.fullness.fetch_add(1, Ordering::SeqCst);
                let path = site.small.join("filler");
                let filler = File::create(&path).unwrap();
                let mut size = 0;
                for step in [16 << 20, 1 << 18, 1 << 12] {
                    while rustix::fs::fallocate(
                        &filler,
                        rustix::fs::FallocateFlags::empty(),
                        size,
                        step,
                    )
                    .is_ok()
                    {
                        size += step;
                    }
                }
                sleep(lasts);
                drop(filler);
                fs::remove_file(path).unwrap();
                site.fullness.fetch_add(1, Ordering::SeqCst);
            }
            // The daemon that is watched for growth must live through both samples.
            _ if site.began.elapsed() > site.length / 2 => continue,
            _ => site.kill_daemon(),
        }
        site.count(name, 1);
    }
}

/// Overwrites, cuts or deletes up to three of the trust domain's files.
fn damage(site: &Site, rng: &mut Rng, is_meant: fn(&Path) -> bool) {
    let mut files = Vec::new();
    list(&site.small.join("state/domains"), &mut files);
    files.retain(|path| is_meant(path));
    files.sort();
    rng.shuffle(&mut files);
    for path in files.iter().take(3) {
        let Ok(file) = File::options().write(true).open(path) else { continue };
        let size = file.metadata().unwrap().len().max(1);
        match rng.u8(..6) {
            0 => drop(fs::remove_file(path)),
            1 => drop(file.set_len(rng.u64(..size))),
            _ => {
                for _ in 0..=size / 40_960 {
                    let _ = file.write_all_at(&rng.u64(..).to_le_bytes(), rng.u64(..size) / 8 * 8);
                }
            }
        }
    }
}

fn list(folder: &Path, files: &mut Vec<PathBuf>) {
    for path in fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()) {
        if path.is_dir() { list(&path, files) } else { files.push(path) }
    }
}
