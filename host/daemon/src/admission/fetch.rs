//! Fetches a signed file from the first origin that has a good one.

use std::time::{Duration, Instant};

use rekindle_disk::protocol::{Refusal, RefusalKind};
use rekindle_disk::repairer::FetchFailure;
use tokio::task::JoinSet;

use super::origins::OriginClient;

/// An origin that is silent for this long no longer holds up the next one.
const HEAD_START: Duration = Duration::from_millis(500);
/// An attempt gets at least this, so that an origin's silence is reported as such.
const SHORTEST_ATTEMPT: Duration = Duration::from_secs(11);
const FIRST_BACK_OFF: Duration = Duration::from_millis(100);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(2);

/// Tries each origin once, and those that are away again and again for as long as `timeout`.
pub(super) async fn signed<T>(
    origins: &[OriginClient],
    path: &str,
    timeout: Duration,
    accept: impl Fn(&[u8]) -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    let deadline = Instant::now() + timeout;
    let mut refusals = Vec::new();
    let mut attempts = JoinSet::new();
    let mut untried = origins.iter().cloned().peekable();
    loop {
        if let Some(client) = untried.next() {
            attempts.spawn(read_with_retries(client, path.to_owned(), deadline));
        }
        let wait = if untried.peek().is_some() { HEAD_START } else { Duration::MAX };
        let (client, outcome) = match tokio::time::timeout(wait, attempts.join_next()).await {
            Ok(Some(Ok(ended))) => ended,
            Ok(None) => break,
            Ok(Some(Err(_))) | Err(_) => continue,
        };
        let checked = |bytes: bytes::Bytes| {
            accept(&bytes).map_err(|why| why.about(format_args!("origin {}", client.origin)))
        };
        match outcome.map_err(Refusal::failed).and_then(checked) {
            Ok(found) => return Ok(found),
            Err(why) => refusals.push(why),
        }
    }
    // A bad signature says more than a missing file.
    let refusal = refusals.into_iter().min_by_key(|why| why.kind != RefusalKind::Trust);
    let advice = "name one with --origin, or with `origins` in the configuration";
    Err(refusal.unwrap_or_else(|| {
        Refusal::failed(format!("the host does not know it, and has no origin to ask; {advice}"))
    }))
}

async fn read_with_retries(
    client: OriginClient,
    path: String,
    deadline: Instant,
) -> (OriginClient, Result<bytes::Bytes, String>) {
    let mut back_off = FIRST_BACK_OFF;
    loop {
        let limit = deadline.saturating_duration_since(Instant::now()).max(SHORTEST_ATTEMPT);
        let failure = match tokio::time::timeout(limit, client.read_signed(&path)).await {
            Ok(Ok(bytes)) => return (client, Ok(bytes)),
            Ok(Err(failure)) => failure,
            Err(_) => {
                let why = format!("origin {} is too slow: {path} has not arrived", client.origin);
                return (client, Err(why));
            }
        };
        let (reason, retry_after) = match failure {
            // A folder that is not there is far more often misspelt than away.
            FetchFailure::Unreachable { reason, retry_after } if !client.is_folder() => {
                (reason, retry_after)
            }
            FetchFailure::Unreachable { reason, .. } | FetchFailure::Refused { reason } => {
                return (client, Err(reason));
            }
        };
        let pause =
            back_off.mul_f32(0.5 + fastrand::f32() / 2.0).max(retry_after.unwrap_or_default());
        if pause >= deadline.saturating_duration_since(Instant::now()) {
            return (client, Err(reason));
        }
        tokio::time::sleep(pause).await;
        back_off = (back_off * 2).min(LONGEST_BACK_OFF);
    }
}
