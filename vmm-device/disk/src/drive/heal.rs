//! Runs healers over a link, for a command or for the background thread.

use std::ops::ControlFlow;
use std::time::Instant;

use rekindle_format::{ImageRef, Selector};

use crate::drive::link::{Event, Link};
use crate::drive::standby::stand_by;
use crate::drive::{Target, spare_cores};
use crate::healer::{Goal, Healer, HealerSettings, Progress, Step};
use crate::protocol::{HealState, HealStatus, Opened, Pass, Purpose, Refusal, Traffic};

/// A disk that is damaged again each time it has been healed is given up.
const MAX_ROUNDS: usize = 4;

pub(crate) trait Watcher {
    /// `Break` ends the work.
    fn report(&mut self, status: HealStatus) -> ControlFlow<()>;

    /// How many more threads may look over the disk.
    fn helpers(&self) -> usize {
        0
    }

    /// The guest's requests per second, if it is busy.
    fn guest_load(&mut self, _now: Instant) -> Option<u32> {
        None
    }

    /// Damage that was seen before this needs no further run: the daemon has seen it too, and
    /// no longer recalls the disk as whole.
    fn run_begins(&mut self) {}
}

impl<F: FnMut(&HealStatus)> Watcher for F {
    fn helpers(&self) -> usize {
        spare_cores()
    }

    fn report(&mut self, status: HealStatus) -> ControlFlow<()> {
        self(&status);
        ControlFlow::Continue(())
    }
}

pub struct Checked {
    pub opened: Opened,
    pub total_blocks: u64,
    pub wrong_blocks: u64,
    /// The disk file is absent, or has another size than the image.
    pub wrong_size: bool,
}

pub struct Healed {
    pub opened: Opened,
    pub total_blocks: u64,
    pub repaired_blocks: u64,
    pub traffic: Traffic,
}

/// Counts the wrong blocks of the disk, and does not change it.
pub fn check(target: &Target, mut watch: impl FnMut(&HealStatus)) -> Result<Checked, Refusal> {
    let mut link = Link::open(&target.purpose(Purpose::Check))?;
    let settings = HealerSettings { rate: None, timeout: Some(target.timeout()) };
    let progress = loop {
        let outcome = run(&mut link, Goal::Check, settings, 0, &mut watch);
        if let Some(progress) = outcome.map_err(|why| Refusal::failed(why).about(link.release()))? {
            break progress;
        }
    };
    let is_device = link.disk_file().metadata().is_ok_and(|found| !found.is_file());
    Ok(Checked {
        total_blocks: progress.total_blocks,
        wrong_blocks: progress.wrong_blocks,
        wrong_size: !is_device && link.files().disk.size().ok() != Some(link.opened.size),
        opened: link.opened,
    })
}

/// Makes the whole disk right, and its other streams and its base, so that the release needs no origin.
pub fn heal(
    target: &Target,
    rate: Option<u64>,
    mut watch: impl FnMut(&HealStatus),
) -> Result<Healed, Refusal> {
    let mut link = Link::open(target)?;
    let settings = HealerSettings { rate, timeout: Some(target.timeout()) };
    let repaired_blocks = make_whole(&mut link, Goal::Heal, settings, &mut watch)
        .map_err(|why| Refusal::failed(why).about(link.release()))?;
    let mut traffic = link.traffic().unwrap_or_default();
    let Opened { kind, streams, base, .. } = &link.opened;
    for stream in streams.iter().filter(|stream| *stream != kind.main_stream()) {
        let mut link = Link::open(&link.target.for_stream(stream, *kind))?;
        make_whole(&mut link, Goal::Heal, settings, &mut watch).map_err(|why| {
            Refusal::failed(format!("its {stream} stream: {why}")).about(link.release())
        })?;
        traffic += link.traffic().unwrap_or_default();
    }
    if let Some(base) = base {
        let mut target = link.target.clone();
        target.request.image =
            ImageRef { name: base.name.clone(), selector: Selector::Version(base.version) };
        (target.request.disk, target.request.root_hash) = (None, None);
        // The base is admitted for itself, and raises no floor until it starts.
        let mut link = Link::open(&target.purpose(Purpose::Stage))?;
        make_whole(&mut link, Goal::Heal, settings, &mut watch)
            .map_err(|why| Refusal::failed(why).about(link.release()))?;
        traffic += link.traffic().unwrap_or_default();
    }
    Ok(Healed {
        total_blocks: link.geometry.blocks(),
        repaired_blocks,
        traffic,
        opened: link.opened,
    })
}

/// Heals until a look over the whole disk finds nothing wrong. Returns the blocks repaired.
pub(crate) fn make_whole(
    link: &mut Link,
    mut goal: Goal,
    settings: HealerSettings,
    watcher: &mut impl Watcher,
) -> Result<u64, String> {
    let mut repaired = 0;
    for _ in 0..MAX_ROUNDS {
        stand_by(link, settings.timeout.is_some(), watcher)?;
        let Some(progress) = run(link, goal, settings, repaired, watcher)? else { continue };
        repaired += progress.repaired_blocks;
        if progress.repaired_blocks == 0 {
            return Ok(repaired);
        }
        // Repairs take time, in which the file may have been overwritten or cut behind them.
        let confirmed = run(link, Goal::Check, settings, repaired, watcher)?;
        if confirmed.is_some_and(|progress| progress.wrong_blocks == 0) {
            return Ok(repaired);
        }
        goal = Goal::Heal;
    }
    Err(format!("{:?} is damaged again as fast as it is healed", link.opened.disk))
}

/// One run. `None` if the disk file was replaced under it.
fn run(
    link: &mut Link,
    goal: Goal,
    settings: HealerSettings,
    repaired_before: u64,
    watcher: &mut impl Watcher,
) -> Result<Option<Progress>, String> {
    watcher.run_begins();
    let (geometry, root_hash) = (link.geometry.clone(), link.opened.root_hash);
    let mut healer = Healer::new(Instant::now(), geometry, root_hash, link.files(), goal, settings);
    healer.add_helpers(watcher.helpers());
    loop {
        let now = Instant::now();
        let load = watcher.guest_load(now);
        healer.guest_rate = load.unwrap_or(0);
        let step = healer.step(now, load.is_some());
        link.send(&mut healer.outbox);
        if watcher.report(status(healer.progress(), repaired_before)).is_break() {
            return Err("stopped".to_owned());
        }
        match step {
            Step::Again => {}
            Step::Wait(until) => link.waker.wait(until),
            Step::Finished(outcome) => return outcome.map(|()| Some(healer.progress())),
        }
        for event in link.poll() {
            let Event::Response(request_id, response) = event else {
                // The next healer numbers its asks from the start, so it needs a link of its own.
                *link = Link::open(&link.target).map_err(|refusal| refusal.to_string())?;
                return Ok(None);
            };
            healer.handle_response(Instant::now(), request_id, response);
        }
    }
}

fn status(progress: Progress, repaired_before: u64) -> HealStatus {
    HealStatus {
        state: if progress.pass == Pass::Survey { HealState::Checking } else { HealState::Healing },
        total_blocks: progress.total_blocks,
        checked_blocks: progress.checked_blocks,
        wrong_blocks: progress.wrong_blocks,
        repaired_blocks: repaired_before + progress.repaired_blocks,
        waiting_for: progress.waiting_for,
        error: None,
    }
}
