//! Firecracker's boot timer: a guest writes one byte to say that it is up, and the log has the time.

use std::sync::Mutex;
use std::time::Instant;

use rekindle_disk::Throttle;
use rustix::time::ClockId;

use crate::metrics::micros;
use crate::sync::lock;

const BOOTED: u8 = 123;

pub struct BootTimer {
    began: Instant,
    cpu_began: u64,
    lines: Mutex<Throttle>,
}

impl BootTimer {
    pub fn start() -> Self {
        let cpu_began = micros(ClockId::ProcessCPUTime);
        Self { began: Instant::now(), cpu_began, lines: Mutex::default() }
    }

    pub fn write(&self, data: &[u8]) {
        if data == [BOOTED] && lock(&self.lines).admit(Instant::now()) {
            let wall = self.began.elapsed().as_micros();
            let cpu = micros(ClockId::ProcessCPUTime) - self.cpu_began;
            let wall_ms = wall / 1000;
            let cpu_ms = cpu / 1000;
            // Tools parse this line.
            tracing::info!(
                "Guest-boot-time = {wall:>6} us {wall_ms} ms, {cpu:>6} CPU us {cpu_ms} CPU ms"
            );
        }
    }
}
