//! A Linux guest that reads its files past its cache, checks them, and writes one of its own.

use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::site::Site;

pub const GUEST_DIR: &str = "REKINDLE_GUEST_DIR";

const ROUNDS: &str = r#"
b=/bin/busybox
while :; do
    echo 3 >/proc/sys/vm/drop_caches
    $b shuf -n 2 /sums | $b sha256sum -sc && $b shuf -n 1 /sums | $b tee /own >/dev/own && $b sync &&
        echo 3 >/proc/sys/vm/drop_caches && $b cmp /own /dev/own && echo round right || echo round wrong
    $b sleep 40
done"#;
/// A guest that finishes no round in this time has hung.
const LIMIT: Duration = Duration::from_secs(600);

/// Guest 0 is never killed, so that its monitor can be watched for growth.
pub fn run(site: &Site, number: u64, mut rng: Rng) {
    while !site.is_over() {
        let fullness = site.fullness.load(Ordering::SeqCst);
        let run = site.rekindle("run").args([
            "web",
            "--memory",
            "96",
            "--",
            "/bin/busybox",
            "sh",
            "-c",
            ROUNDS,
        ]);
        let run = run.env(GUEST_DIR, std::env::var_os(GUEST_DIR).unwrap());
        let mut vm = site.spawn(run.env("TMPDIR", site.world.scratch.root()));
        let mut rounds = 0;
        let mut last = Instant::now();
        let wanted = if number == 0 { usize::MAX } else { rng.usize(4..12) };
        while !site.is_over() && rounds < wanted && vm.is_running() {
            sleep(Duration::from_secs(5));
            let now = vm.stdout().matches("round ").count();
            if now > rounds {
                (rounds, last) = (now, Instant::now());
                if number == 0 {
                    let children =
                        std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", vm.id()))
                            .unwrap();
                    site.watched
                        .lock()
                        .unwrap()
                        .insert("monitor", children.trim().parse().unwrap());
                }
            }
            assert!(last.elapsed() < LIMIT, "a guest hangs: {}", vm.kill());
        }
        assert!(vm.is_running() || rounds == 0 && site.was_full_since(fullness), "{}", vm.wait());
        let said = vm.kill().stdout;
        site.count("guest rounds", said.matches("round right").count() as u64);
        site.count("failed guest rounds", said.matches("round wrong").count() as u64);
        site.count("guest kills", 1);
    }
}
