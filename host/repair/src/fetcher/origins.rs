//! The health of a release's origins, and which of them to ask next.

use std::time::{Duration, Instant};

use super::Urgency;

pub const MAX_ORIGINS: usize = 16;

const FIRST_BACK_OFF: Duration = Duration::from_millis(100);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(4);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);
/// Requests at once to an origin that is away, while no other answers. More than one, as a single
/// range may be what hangs.
const PROBES: usize = 4;
/// An origin that keeps answering wrongly gets no more requests than this.
const REFUSALS_PER_SECOND: u32 = 32;
/// Wrong bytes get a second try, since a link may have spoiled them.
const TRIES: u8 = 2;

/// How often each origin has failed to supply one frame.
#[derive(Clone, Default)]
pub(super) struct Strikes([u8; MAX_ORIGINS]);

impl Strikes {
    pub(super) const NONE: Self = Self([0; MAX_ORIGINS]);

    pub(super) fn add(&mut self, origin: usize, is_final: bool) {
        self.0[origin] = if is_final { TRIES } else { self.0[origin].saturating_add(1) };
    }

    pub(super) fn is_out(&self, origin: usize) -> bool {
        self.0[origin] >= TRIES
    }
}

#[derive(Default)]
struct Health {
    name: String,
    /// Why it is away, if it is.
    away: Option<String>,
    back_offs: u32,
    paused_until: Option<Instant>,
    /// The end of the current second, and the refusals in it.
    refusals: Option<(Instant, u32)>,
}

impl Health {
    fn is_paused(&self, now: Instant) -> bool {
        self.paused_until.is_some_and(|until| now < until)
    }
}

pub(crate) struct Origins {
    origins: Vec<Health>,
    jitter: fastrand::Rng,
}

impl Origins {
    pub(super) fn new(names: Vec<String>, seed: u64) -> Self {
        let origins = names.into_iter().take(MAX_ORIGINS);
        let origins = origins.map(|name| Health { name, ..Health::default() }).collect();
        Self { origins, jitter: fastrand::Rng::with_seed(seed) }
    }

    pub(crate) fn name(&self, origin: usize) -> &str {
        &self.origins[origin].name
    }

    /// Why an origin is away, if one is.
    pub(crate) fn outage(&self) -> Option<&str> {
        self.origins.iter().find_map(|health| health.away.as_deref())
    }

    pub(crate) fn answered(&mut self, origin: usize) {
        let health = &mut self.origins[origin];
        if health.away.take().is_some() {
            (health.back_offs, health.paused_until) = (0, None);
        }
    }

    pub(crate) fn refused(&mut self, now: Instant, origin: usize) {
        let health = &mut self.origins[origin];
        let (until, count) = match health.refusals {
            Some((until, count)) if now < until => (until, count + 1),
            _ => (now + Duration::from_secs(1), 1),
        };
        health.refusals = Some((until, count));
        if count >= REFUSALS_PER_SECOND {
            health.paused_until = Some(until);
        }
    }

    pub(crate) fn went_away(
        &mut self,
        now: Instant,
        origin: usize,
        reason: String,
        retry_after: Option<Duration>,
    ) {
        let health = &mut self.origins[origin];
        health.away = Some(reason);
        let mut pause = retry_after.unwrap_or_default().min(LONGEST_RETRY_AFTER);
        // Requests that fail together count once.
        if !health.is_paused(now) {
            let back_off = (FIRST_BACK_OFF * (1 << health.back_offs.min(16))).min(LONGEST_BACK_OFF);
            pause = pause.max(back_off.mul_f32(0.5 + self.jitter.f32() / 2.0));
            health.back_offs = health.back_offs.saturating_add(1);
        }
        health.paused_until = health.paused_until.max(Some(now + pause));
    }

    pub(super) fn is_away(&self, origin: usize) -> bool {
        self.origins[origin].away.is_some()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.origins.is_empty()
    }

    pub(super) fn all_struck_out(&self, strikes: &Strikes) -> bool {
        (0..self.origins.len()).all(|origin| strikes.is_out(origin))
    }

    pub(super) fn next_ready(&self, now: Instant) -> Option<Instant> {
        self.origins.iter().filter_map(|health| health.paused_until).filter(|at| *at > now).min()
    }

    /// The first origin that may be asked now. A guest's read avoids one that was last seen away,
    /// and leaves it to the background to find out whether it is back.
    pub(super) fn choose(
        &self,
        now: Instant,
        urgency: Urgency,
        strikes: &Strikes,
        load: &[usize; MAX_ORIGINS],
    ) -> Option<usize> {
        let has_alternative = self.origins.iter().any(|health| health.away.is_none());
        let probes = if has_alternative { 1 } else { PROBES };
        let usable = self.origins.iter().enumerate().filter(|&(origin, health)| {
            let has_room = health.away.is_none() || load[origin] < probes;
            has_room && !health.is_paused(now) && !strikes.is_out(origin)
        });
        let avoided = |health: &Health| urgency != Urgency::Background && health.away.is_some();
        usable.min_by_key(|(_, health)| avoided(health)).map(|(origin, _)| origin)
    }
}
