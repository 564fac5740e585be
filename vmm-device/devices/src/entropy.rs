//! The entropy device: the host kernel's random numbers.

use std::sync::Arc;
use std::time::Instant;

use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use crate::limiter::{Limiter, Limits};
use crate::queue::{Broken, Queues};
use crate::service::{NextTurn, Service, TURN};

/// A driver takes what it gets, and asks again.
const MAX_ANSWER_BYTES: usize = 4096;

crate::counters!(Counters {
    entropy_event_count,
    entropy_bytes,
    host_rng_fails,
    entropy_rate_limiter_throttled,
});

pub struct Entropy {
    limiter: Limiter,
    pub counters: Arc<Counters>,
}

impl Entropy {
    pub fn new(limits: Option<Limits>) -> Self {
        Self { limiter: Limiter::new(limits), counters: Arc::default() }
    }
}

impl Service for Entropy {
    fn device_type(&self) -> u32 {
        VIRTIO_ID_RNG
    }

    fn queue_sizes(&self) -> Vec<u16> {
        vec![256]
    }

    fn serve(&mut self, queues: &mut Queues, now: Instant) -> Result<NextTurn, Broken> {
        let mut bytes = [0; MAX_ANSWER_BYTES];
        for _ in 0..TURN {
            if let Some(later) = self.limiter.blocked_until(now) {
                self.counters.entropy_rate_limiter_throttled.add(1);
                return Ok(Some(later));
            }
            let Some(buffer) = queues.take(0)? else { return Ok(None) };
            let mut len = buffer.room().min(MAX_ANSWER_BYTES);
            if rekindle_disk::os::random::fill(&mut bytes[..len]).is_err() {
                self.counters.host_rng_fails.add(1);
                len = 0;
            }
            self.limiter.charge(len as u64);
            self.counters.entropy_event_count.add(1);
            self.counters.entropy_bytes.add(len as u64);
            queues.answer(0, buffer, &bytes[..len])?;
        }
        Ok(Some(now))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::SeqCst;

    use rekindle_disk::os::threads::Kind;
    use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

    use super::*;
    use crate::block::testing::{Interrupts, wait_until};
    use crate::limiter::Rate;
    use crate::service::Pool;
    use crate::service::testing::{Bench, Guest};
    use crate::virtio::{Activation, ActiveQueue, VirtioDevice};

    #[test]
    fn answers_differ_and_keep_to_the_rate() {
        let ops = Some(Rate { size: 2, one_time_burst: None, refill_time: 1000 });
        let mut bench = Bench::new(Entropy::new(Some(Limits { bandwidth: None, ops })), 0);
        for len in [32, 32, 100_000] {
            bench.guest.lend(0, len);
        }
        let later = bench.run().unwrap();
        let first = bench.guest.returned(0);
        assert!(first.len() == 2 && first[0].len() == 32 && first[0] != first[1]);
        bench.now = later;
        bench.run();
        assert_eq!(bench.guest.returned(0)[0].len(), MAX_ANSWER_BYTES);
    }

    #[test]
    fn a_pool_serves_nothing_while_paused_and_survives_a_broken_queue() {
        let mut pool = Pool::new(Kind::Devices).unwrap();
        let mut guest = Guest::new();
        let mut device = pool.add(Entropy::new(None)).unwrap();
        let kick = EventFd::new(EFD_NONBLOCK).unwrap();
        let interrupts = Arc::<Interrupts>::default();
        let mut restart = |guest: &Guest| {
            device.reset();
            let queues =
                vec![ActiveQueue { queue: Guest::queue(0), kick: kick.try_clone().unwrap() }];
            let memory = guest.memory.clone();
            let interrupt = interrupts.clone();
            device.activate(Activation { memory, features: 0, queues, interrupt }).unwrap();
        };
        restart(&guest);
        guest.lend(0, 1 << 30);
        kick.write(1).unwrap();
        wait_until(|| interrupts.needs_reset.load(SeqCst) == 1);

        guest = Guest::new();
        restart(&guest);
        pool.set_paused(true);
        guest.lend(0, 8);
        kick.write(1).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(50));
        assert!(guest.returned(0).is_empty());
        pool.set_paused(false);
        wait_until(|| interrupts.used.load(SeqCst) == 1);
        assert_eq!(guest.returned(0).len(), 1);
    }
}
