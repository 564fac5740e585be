//! Runs healers over a session, for a command or for a drive's healer thread.

use std::time::Instant;

use rekindle_format::{ImageRef, Selector};

use crate::drive::Target;
use crate::drive::observer::HealObserver;
use crate::drive::session::{Event, Session};
use crate::drive::standby::stand_by;
use crate::healer::{Goal, Healer, HealerSettings, Step};
use crate::protocol::{HealStatus, Opened, Purpose, Refusal, Traffic};

/// A disk that is damaged again each time it has been healed is given up.
const MAX_ROUNDS: usize = 4;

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
    let mut session = Session::open(&target.purpose(Purpose::Check))?;
    let settings = HealerSettings { rate: None, timeout: Some(target.timeout()) };
    let progress = loop {
        let outcome = run(&mut session, Goal::Check, settings, 0, &mut watch);
        if let Some(progress) =
            outcome.map_err(|why| Refusal::failed(why).about(session.release()))?
        {
            break progress;
        }
    };
    let is_device = session.disk_file().metadata().is_ok_and(|found| !found.is_file());
    Ok(Checked {
        total_blocks: progress.total_blocks,
        wrong_blocks: progress.wrong_blocks,
        wrong_size: !is_device && session.files().disk.size().ok() != Some(session.opened.size),
        opened: session.opened,
    })
}

/// Makes the whole disk right, and its other streams and its base, so that the release needs no origin.
pub fn heal(
    target: &Target,
    rate: Option<u64>,
    mut watch: impl FnMut(&HealStatus),
) -> Result<Healed, Refusal> {
    let mut session = Session::open(target)?;
    let settings = HealerSettings { rate, timeout: Some(target.timeout()) };
    let repaired_blocks = make_whole(&mut session, Goal::Heal, settings, &mut watch)
        .map_err(|why| Refusal::failed(why).about(session.release()))?;
    let mut traffic = session.traffic().unwrap_or_default();
    let Opened { kind, streams, base, .. } = &session.opened;
    // A checkpoint's drive, asked for as a disk, needs nothing else.
    let is_main = streams.iter().any(|stream| stream == kind.main_stream());
    for stream in streams.iter().filter(|stream| is_main && *stream != kind.main_stream()) {
        let mut session = Session::open(&session.target.for_stream(stream, *kind))?;
        make_whole(&mut session, Goal::Heal, settings, &mut watch).map_err(|why| {
            Refusal::failed(format!("its {stream} stream: {why}")).about(session.release())
        })?;
        traffic += session.traffic().unwrap_or_default();
    }
    if let Some(base) = base {
        let mut target = session.target.clone();
        target.request.image =
            ImageRef { name: base.name.clone(), selector: Selector::Version(base.version) };
        target.request.disk = None;
        target.request.root_hash = None;
        // The base is admitted for itself, and raises no floor until it starts.
        let mut session = Session::open(&target.purpose(Purpose::Stage))?;
        make_whole(&mut session, Goal::Heal, settings, &mut watch)
            .map_err(|why| Refusal::failed(why).about(session.release()))?;
        traffic += session.traffic().unwrap_or_default();
    }
    Ok(Healed {
        total_blocks: session.geometry.blocks(),
        repaired_blocks,
        traffic,
        opened: session.opened,
    })
}

/// Heals until a look over the whole disk finds nothing wrong. Returns the blocks repaired.
pub(crate) fn make_whole(
    session: &mut Session,
    mut goal: Goal,
    settings: HealerSettings,
    observer: &mut impl HealObserver,
) -> Result<u64, String> {
    let mut repaired = 0;
    for _ in 0..MAX_ROUNDS {
        stand_by(session, settings.timeout.is_some(), observer)?;
        let Some(progress) = run(session, goal, settings, repaired, observer)? else { continue };
        repaired += progress.repaired_blocks;
        if progress.repaired_blocks == 0 {
            return Ok(repaired);
        }
        // Repairs take time, in which the file may have been overwritten or cut behind them.
        let confirmed = run(session, Goal::Check, settings, repaired, observer)?;
        if confirmed.is_some_and(|progress| progress.wrong_blocks == 0) {
            return Ok(repaired);
        }
        goal = Goal::Heal;
    }
    Err(format!("{:?} is damaged again as fast as it is healed", session.opened.disk))
}

/// One run. `None` if the disk file was replaced under it.
fn run(
    session: &mut Session,
    goal: Goal,
    settings: HealerSettings,
    repaired_before: u64,
    observer: &mut impl HealObserver,
) -> Result<Option<HealStatus>, String> {
    observer.run_begins();
    let geometry = session.geometry.clone();
    let root_hash = session.opened.root_hash;
    let mut healer =
        Healer::new(Instant::now(), geometry, root_hash, session.files(), goal, settings);
    healer.add_helpers(observer.helpers());
    loop {
        let now = Instant::now();
        let load = observer.guest_load(now);
        healer.guest_rate = load.unwrap_or(0);
        let step = healer.step(now, load.is_some());
        session.send(&mut healer.outbox);
        let mut status = healer.progress();
        status.repaired_blocks += repaired_before;
        if observer.report(status).is_break() {
            return Err("stopped".to_owned());
        }
        match step {
            Step::Again => {}
            Step::Wait(until) => session.poller.wait(until),
            Step::Finished(outcome) => return outcome.map(|()| Some(healer.progress())),
        }
        for event in session.poll() {
            let Event::Response(request_id, response) = event else {
                // The next healer numbers its requests from the start, so it needs a session of its own.
                *session = Session::open(&session.target).map_err(|refusal| refusal.to_string())?;
                return Ok(None);
            };
            healer.handle_response(Instant::now(), request_id, response);
        }
    }
}
