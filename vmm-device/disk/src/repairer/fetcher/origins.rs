//! How a release's origins have treated it, and which of them to ask next.
//!
//! This is kept for each disk, so that a release which an origin lacks holds up no other.

use std::task::Waker;
use std::time::{Duration, Instant};

use super::frame::Urgency;
use crate::congestion::{LinkUser, OriginLink};

pub const MAX_ORIGINS: usize = 16;

const FIRST_BACK_OFF: Duration = Duration::from_millis(100);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(4);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);
/// Requests at once to an origin that is failing, while no other answers. More than one, as a single
/// range may be what hangs.
const PROBES: usize = 4;
/// Wrong bytes get a second try, since a link may have spoiled them.
const TRIES: u8 = 2;

/// How often each origin has failed to supply one frame.
#[derive(Clone, Default)]
pub(super) struct FailureCounts([u8; MAX_ORIGINS]);

impl FailureCounts {
    pub(super) const NONE: Self = Self([0; MAX_ORIGINS]);

    pub(super) fn add(&mut self, origin: usize, is_final: bool) {
        self.0[origin] = if is_final { TRIES } else { self.0[origin].saturating_add(1) };
    }

    pub(super) fn is_exhausted(&self, origin: usize) -> bool {
        self.0[origin] >= TRIES
    }
}

struct Health {
    name: String,
    link: LinkUser,
    /// Why it is away, if it is.
    away: Option<String>,
    /// Its last request failed, whether it was away or answered with nothing of use.
    is_failing: bool,
    back_offs: u32,
    paused_until: Option<Instant>,
    /// How many requests it has been sent since it last failed.
    probes: usize,
}

impl Health {
    fn is_paused(&self, now: Instant) -> bool {
        self.paused_until.is_some_and(|until| now < until) || self.link.awaits_retry(now)
    }

    /// Requests that fail together count once.
    fn fail(&mut self, now: Instant) {
        if !self.is_failing || self.probes > 0 {
            self.link.book_retry(now);
        }
        self.is_failing = true;
        self.probes = 0;
    }
}

pub(crate) struct Origins {
    origins: Vec<Health>,
    jitter: fastrand::Rng,
}

impl Origins {
    pub(crate) fn new(origins: Vec<(String, OriginLink)>, waker: &Waker, seed: u64) -> Self {
        let health = |(name, link): (String, OriginLink)| Health {
            name,
            link: link.join(waker.clone()),
            away: None,
            is_failing: false,
            back_offs: 0,
            paused_until: None,
            probes: 0,
        };
        let origins = origins.into_iter().take(MAX_ORIGINS).map(health).collect();
        Self { origins, jitter: fastrand::Rng::with_seed(seed) }
    }

    pub(crate) fn name(&self, origin: usize) -> &str {
        &self.origins[origin].name
    }

    /// Why an origin is away, if one is.
    pub(crate) fn outage(&self) -> Option<&str> {
        self.origins.iter().find_map(|health| health.away.as_deref())
    }

    pub(super) fn link(&self, origin: usize) -> &LinkUser {
        &self.origins[origin].link
    }

    pub(super) fn asked(&mut self, origin: usize) {
        self.origins[origin].probes += 1;
    }

    pub(super) fn served(&mut self, origin: usize) {
        self.origins[origin].is_failing = false;
        self.answered(origin);
    }

    pub(super) fn refused(&mut self, now: Instant, origin: usize) {
        self.answered(origin);
        let health = &mut self.origins[origin];
        if health.is_failing {
            health.paused_until = health.paused_until.max(Some(now + FIRST_BACK_OFF));
        }
        health.fail(now);
    }

    /// A request that `has_advanced` is resumed after the shortest pause.
    pub(super) fn went_away(
        &mut self,
        now: Instant,
        origin: usize,
        reason: String,
        retry_after: Option<Duration>,
        has_advanced: bool,
    ) {
        let health = &mut self.origins[origin];
        health.away = Some(reason);
        if has_advanced {
            health.back_offs = 0;
        }
        let mut pause = retry_after.unwrap_or_default().min(LONGEST_RETRY_AFTER);
        if !health.is_paused(now) {
            let back_off = (FIRST_BACK_OFF * (1 << health.back_offs.min(16))).min(LONGEST_BACK_OFF);
            pause = pause.max(back_off.mul_f32(0.5 + self.jitter.f32() / 2.0));
            health.back_offs = health.back_offs.saturating_add(1);
        }
        health.paused_until = health.paused_until.max(Some(now + pause));
        health.fail(now);
    }

    pub(super) fn is_away(&self, origin: usize) -> bool {
        self.origins[origin].away.is_some()
    }

    pub(super) fn is_failing(&self, origin: usize) -> bool {
        self.origins[origin].is_failing
    }

    pub(super) fn len(&self) -> usize {
        self.origins.len()
    }

    pub(super) fn are_all_exhausted(&self, failures: &FailureCounts) -> bool {
        (0..self.len()).all(|origin| failures.is_exhausted(origin))
    }

    pub(super) fn next_ready(&self, now: Instant) -> Option<Instant> {
        self.origins.iter().filter_map(|health| health.paused_until).filter(|at| *at > now).min()
    }

    /// The best rate among the others that are not failing, and have tries left.
    pub(super) fn best_rate_beside(&self, origin: usize, failures: &FailureCounts) -> Option<u64> {
        let others = (0..self.len()).filter(|&other| {
            other != origin && !self.is_failing(other) && !failures.is_exhausted(other)
        });
        others.map(|other| self.link(other).rate()).max()
    }

    /// The first origin that may be asked now. A guest's read avoids one that is failing, and
    /// leaves it to the background to find out whether it is back.
    pub(super) fn choose(
        &self,
        now: Instant,
        urgency: Urgency,
        failures: &FailureCounts,
        load: &[usize; MAX_ORIGINS],
    ) -> Option<usize> {
        let has_alternative = self.origins.iter().any(|health| !health.is_failing);
        let probes = if has_alternative { 1 } else { PROBES };
        let usable = self.origins.iter().enumerate().filter(|&(origin, health)| {
            let has_room = !health.is_failing || load[origin] < probes;
            has_room && !health.is_paused(now) && !failures.is_exhausted(origin)
        });
        let avoided = |health: &Health| urgency != Urgency::Background && health.is_failing;
        usable.min_by_key(|(_, health)| avoided(health)).map(|(origin, _)| origin)
    }

    fn answered(&mut self, origin: usize) {
        let health = &mut self.origins[origin];
        if health.away.take().is_some() {
            health.back_offs = 0;
            health.paused_until = None;
        }
    }
}
