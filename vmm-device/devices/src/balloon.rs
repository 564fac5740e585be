//! The memory balloon: gives the host the pages that the guest hands over, reports or hints as free, and
//! collects the guest's memory statistics.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;
use vm_memory::GuestAddress;

use crate::counters::Counter;
use crate::memory::{PAGE, discard};
use crate::queue::{Broken, Buffer, Queues};
use crate::service::{NextTurn, Service, sooner};
use crate::virtio::{GuestRam, has_feature};

const PAGES_PER_MIB: u32 = 256;
/// Four times what Linux lists in one buffer. The rest stay with the guest.
const MAX_PAGES_PER_BUFFER: usize = 1024;
const STATISTIC_BYTES: usize = 10;

const F_STATISTICS: u32 = 1;
const F_DEFLATE_ON_OOM: u32 = 2;
const F_HINTING: u32 = 3;
const F_REPORTING: u32 = 5;
const INFLATE: usize = 0;
const DEFLATE: usize = 1;
const STATISTICS: usize = 2;

/// The commands of free page hinting. Each higher one names a run.
const HINT_STOP: u32 = 0;
const HINT_DONE: u32 = 1;

/// By their tags.
const STATISTIC_NAMES: [&str; 16] = [
    "swap_in",
    "swap_out",
    "major_faults",
    "minor_faults",
    "free_memory",
    "total_memory",
    "available_memory",
    "disk_caches",
    "hugetlb_allocations",
    "hugetlb_failures",
    "oom_kill",
    "alloc_stall",
    "async_scan",
    "direct_scan",
    "async_reclaim",
    "direct_reclaim",
];

crate::counters!(Counters {
    inflate_count,
    deflate_count,
    stats_updates_count,
    /// Inflated ranges that could not be given to the host.
    event_fails,
    free_page_hint_count,
    free_page_hint_freed,
    free_page_hint_fails,
    free_page_report_count,
    free_page_report_freed,
    free_page_report_fails,
});

#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    pub target_mib: u32,
    pub deflate_on_oom: bool,
    /// Zero for no statistics.
    pub statistics_every: Duration,
    pub free_page_hinting: bool,
    pub free_page_reporting: bool,
}

/// In a run, the guest lists its free pages. It keeps them out of use until the host says done.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Hinting {
    pub host_command: u32,
    pub guest_command: Option<u32>,
    last_run: u32,
    ends_by_itself: bool,
}

#[derive(Default)]
pub struct Balloon {
    settings: Settings,
    accepted: u64,
    actual_pages: [u8; 4],
    statistics: [Option<u64>; STATISTIC_NAMES.len()],
    /// Returning it asks the driver for new statistics. With the time when it came.
    held: Option<(Buffer, Instant)>,
    pub hinting: Hinting,
    pub counters: Arc<Counters>,
}

impl Balloon {
    pub fn new(settings: Settings) -> Self {
        Self { settings, ..Self::default() }
    }

    pub fn set_target(&mut self, mib: u32) {
        self.settings.target_mib = mib;
    }

    /// Cannot turn statistics on or off, since that would change the device's queues.
    pub fn set_statistics_interval(&mut self, interval: Duration) {
        if !interval.is_zero() && self.has_statistics() {
            self.settings.statistics_every = interval;
        }
    }

    /// With `ends_by_itself`, the guest gets its pages back as soon as it has listed them all.
    pub fn start_hinting(&mut self, ends_by_itself: bool) {
        let run = self.hinting.last_run.wrapping_add(1).max(HINT_DONE + 1);
        self.hinting = Hinting { host_command: run, last_run: run, ends_by_itself, ..self.hinting };
    }

    pub fn stop_hinting(&mut self) {
        self.hinting.host_command = HINT_DONE;
    }

    /// The balloon's size, and whatever the guest has reported.
    pub fn statistics(&self) -> Map<String, Value> {
        let target = self.target_pages();
        let actual = u32::from_le_bytes(self.actual_pages);
        let sizes = [
            ("target_pages", target),
            ("actual_pages", actual),
            ("target_mib", target / PAGES_PER_MIB),
            ("actual_mib", actual / PAGES_PER_MIB),
        ];
        let sizes = sizes.map(|(name, size)| (name, Some(size.into())));
        let all = sizes.into_iter().chain(STATISTIC_NAMES.into_iter().zip(self.statistics));
        all.filter_map(|(name, value)| Some((name.to_owned(), value?.into()))).collect()
    }

    fn has_statistics(&self) -> bool {
        !self.settings.statistics_every.is_zero()
    }

    fn target_pages(&self) -> u32 {
        self.settings.target_mib.saturating_mul(PAGES_PER_MIB)
    }

    fn inflate(&self, queues: &Queues, buffer: &Buffer) -> Result<(), Broken> {
        let mut numbers = vec![[0; 4]; (buffer.given() / 4).min(MAX_PAGES_PER_BUFFER)];
        queues.read(buffer, 0, numbers.as_flattened_mut())?;
        let mut pages: Vec<u64> =
            numbers.into_iter().map(|n| u32::from_le_bytes(n).into()).collect();
        pages.sort_unstable();
        for run in pages.chunk_by(|page, next| page + 1 == *next) {
            if !discard(queues.memory(), GuestAddress(run[0] * PAGE), run.len() as u64 * PAGE) {
                self.counters.event_fails.add(1);
            }
        }
        self.counters.inflate_count.add(1);
        Ok(())
    }

    fn take_report(&self, memory: &GuestRam, buffer: &Buffer) {
        let all = &self.counters;
        let counters =
            [&all.free_page_report_count, &all.free_page_report_freed, &all.free_page_report_fails];
        free_pages(memory, buffer, counters);
    }

    /// The driver gives a command, and then lends the pages that it has found for it.
    fn take_hint(&mut self, queues: &mut Queues, buffer: &Buffer) -> Result<(), Broken> {
        let Hinting { host_command, guest_command, ends_by_itself, .. } = self.hinting;
        // Pages from any other run may be in use again.
        let is_current = host_command > HINT_DONE && guest_command == Some(host_command);
        if buffer.given() > 0 {
            let mut command = [0; 4];
            queues.read(buffer, 0, &mut command)?;
            let command = u32::from_le_bytes(command);
            self.hinting.guest_command = Some(command);
            if is_current && ends_by_itself && matches!(command, HINT_STOP | HINT_DONE) {
                self.stop_hinting();
                queues.note_config_change();
            }
        } else if is_current {
            let all = &self.counters;
            let counters =
                [&all.free_page_hint_count, &all.free_page_hint_freed, &all.free_page_hint_fails];
            free_pages(queues.memory(), buffer, counters);
        }
        Ok(())
    }

    fn poll_statistics(&mut self, queues: &mut Queues, now: Instant) -> Result<NextTurn, Broken> {
        let every = self.settings.statistics_every;
        if let Some((buffer, _)) = self.held.take_if(|(_, since)| *since + every <= now) {
            queues.answer(STATISTICS, buffer, &[])?;
        }
        if self.held.is_none()
            && let Some(buffer) = queues.take(STATISTICS)?
        {
            let mut entries =
                vec![[0; STATISTIC_BYTES]; (buffer.given() / STATISTIC_BYTES).min(64)];
            queues.read(&buffer, 0, entries.as_flattened_mut())?;
            for [low, high, value @ ..] in entries {
                if let Some(known) =
                    self.statistics.get_mut(u16::from_le_bytes([low, high]) as usize)
                {
                    *known = Some(u64::from_le_bytes(value));
                }
            }
            self.counters.stats_updates_count.add(1);
            self.held = Some((buffer, now));
        }
        Ok(self.held.as_ref().map(|(_, since)| *since + every))
    }
}

fn free_pages(memory: &GuestRam, buffer: &Buffer, [count, freed, fails]: [&Counter; 3]) {
    for (address, len) in buffer.pieces() {
        count.add(1);
        match discard(memory, address, len) {
            true => freed.add(len),
            false => fails.add(1),
        }
    }
}

impl Service for Balloon {
    fn device_type(&self) -> u32 {
        VIRTIO_ID_BALLOON
    }

    fn features(&self) -> u64 {
        u64::from(self.has_statistics()) << F_STATISTICS
            | u64::from(self.settings.deflate_on_oom) << F_DEFLATE_ON_OOM
            | u64::from(self.settings.free_page_hinting) << F_HINTING
            | u64::from(self.settings.free_page_reporting) << F_REPORTING
    }

    fn queue_sizes(&self) -> Vec<u16> {
        let Settings { free_page_hinting, free_page_reporting, .. } = self.settings;
        let optional = [self.has_statistics(), free_page_hinting, free_page_reporting];
        vec![256; 2 + optional.into_iter().filter(|&is_there| is_there).count()]
    }

    fn config_space(&self) -> Vec<u8> {
        let command = self.hinting.host_command;
        [self.target_pages().to_le_bytes(), self.actual_pages, command.to_le_bytes()].concat()
    }

    fn write_config(&mut self, offset: u64, data: &[u8]) {
        if let (4, Ok(actual)) = (offset, data.try_into()) {
            self.actual_pages = actual;
        }
    }

    fn start(&mut self, features: u64) {
        self.accepted = features;
    }

    fn reset(&mut self) {
        (self.held, self.actual_pages) = (None, [0; 4]);
        self.hinting = Hinting { last_run: self.hinting.last_run, ..Hinting::default() };
    }

    fn save(&self) -> Value {
        let actual_pages = u32::from_le_bytes(self.actual_pages);
        json!({ "actual_pages": actual_pages, "statistics": self.statistics, "hinting": self.hinting })
    }

    fn restore(&mut self, saved: Value) -> serde_json::Result<()> {
        #[derive(Deserialize)]
        struct Saved {
            actual_pages: u32,
            statistics: Vec<Option<u64>>,
            #[serde(default)]
            hinting: Hinting,
        }
        let Saved { actual_pages, statistics, hinting } = serde_json::from_value(saved)?;
        self.hinting = hinting;
        self.actual_pages = actual_pages.to_le_bytes();
        self.statistics.iter_mut().zip(statistics).for_each(|(own, saved)| *own = saved);
        Ok(())
    }

    /// One buffer of each queue, since freeing pages is slow.
    fn serve(&mut self, queues: &mut Queues, now: Instant) -> Result<NextTurn, Broken> {
        // Drivers number only the queues that they use.
        let has_statistics = has_feature(self.accepted, F_STATISTICS);
        let mut numbers = STATISTICS + usize::from(has_statistics)..;
        let [hinting, reporting] = [F_HINTING, F_REPORTING]
            .map(|feature| has_feature(self.accepted, feature).then(|| numbers.next()).flatten());
        let mut wake = if has_statistics { self.poll_statistics(queues, now)? } else { None };
        for queue in [INFLATE, DEFLATE].into_iter().chain(hinting).chain(reporting) {
            let Some(buffer) = queues.take(queue)? else { continue };
            match queue {
                INFLATE => self.inflate(queues, &buffer)?,
                DEFLATE => self.counters.deflate_count.add(1),
                _ if Some(queue) == hinting => self.take_hint(queues, &buffer)?,
                _ => self.take_report(queues.memory(), &buffer),
            }
            queues.answer(queue, buffer, &[])?;
            wake = sooner(wake, Some(now));
        }
        Ok(wake)
    }
}

#[cfg(test)]
mod tests {
    use vm_memory::Bytes;

    use super::*;
    use crate::service::testing::Bench;

    fn bench() -> Bench<Balloon> {
        let statistics_every = Duration::from_secs(5);
        let settings = Settings {
            target_mib: 1,
            deflate_on_oom: true,
            statistics_every,
            free_page_hinting: true,
            free_page_reporting: true,
        };
        let balloon = Balloon::new(settings);
        let features = balloon.features();
        Bench::new(balloon, features)
    }

    #[test]
    fn only_the_pages_that_are_handed_over_are_freed() {
        let mut bench = bench();
        let page = |number: u64| GuestAddress(number * PAGE);
        let reported = bench.guest.lend(4, 4096);
        let pages = [page(60_000), page(60_001), page(60_002), page(60_003), reported];
        pages.iter().for_each(|&at| bench.guest.memory.write_obj(7u8, at).unwrap());
        bench
            .guest
            .send(INFLATE, [60_003, u32::MAX, 60_000, 60_001].map(u32::to_le_bytes).as_flattened());
        assert_eq!(bench.run(), None);
        assert_eq!(pages.map(|at| bench.guest.memory.read_obj::<u8>(at).unwrap()), [0, 0, 7, 0, 0]);
        assert_eq!(bench.device.counters.event_fails.get(), 1);
    }

    #[test]
    fn only_hints_of_the_current_run_are_taken() {
        let mut bench = bench();
        let mut is_freed = |start: Option<bool>, command: u32| {
            start.inspect(|&ends_by_itself| bench.device.start_hinting(ends_by_itself));
            bench.guest.send(3, &command.to_le_bytes());
            let page = bench.guest.lend(3, 4096);
            bench.guest.memory.write_obj(7u8, page).unwrap();
            bench.run();
            (
                bench.guest.memory.read_obj::<u8>(page).unwrap() == 0,
                bench.device.hinting.host_command,
            )
        };
        assert_eq!(is_freed(None, HINT_STOP), (false, HINT_STOP));
        assert_eq!(is_freed(Some(false), 2), (true, 2));
        assert_eq!(is_freed(None, HINT_STOP), (false, 2));
        assert_eq!(is_freed(Some(true), 2), (false, 3));
        assert_eq!(is_freed(None, HINT_STOP), (false, 3));
        assert_eq!(is_freed(None, 3), (true, 3));
        assert_eq!(is_freed(None, HINT_STOP), (false, HINT_DONE));
    }

    #[test]
    fn statistics_are_asked_for_at_each_interval() {
        let mut bench = bench();
        let entry = |tag: u16, value: u64| [&tag.to_le_bytes()[..], &value.to_le_bytes()].concat();
        bench.guest.send(STATISTICS, &[entry(4, 99), entry(500, 1)].concat());
        let later = bench.run().unwrap();
        assert_eq!(later - bench.now, Duration::from_secs(5));
        assert!(bench.guest.returned(STATISTICS).is_empty());
        let statistics = bench.device.statistics();
        assert_eq!((statistics.len(), &statistics["free_memory"]), (5, &99.into()));
        bench.now = later;
        bench.run();
        assert_eq!(bench.guest.returned(STATISTICS).len(), 1);
    }
}
