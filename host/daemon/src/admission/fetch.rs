//! Fetches a signed file: from the first origin that has a good one, or from all that do.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rekindle_disk::protocol::{Refusal, RefusalKind};
use rekindle_disk::repairer::FetchFailure;
use tokio::sync::watch;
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
    let (_keep_trying, is_answered) = watch::channel(false);
    let mut refusals = Vec::new();
    let mut attempts = JoinSet::new();
    let mut untried = origins.iter().cloned().peekable();
    loop {
        if let Some(client) = untried.next() {
            attempts.spawn(read_with_retries(
                client,
                path.to_owned(),
                deadline,
                is_answered.clone(),
            ));
        }
        let wait = if untried.peek().is_some() { HEAD_START } else { Duration::MAX };
        let (client, outcome) = match tokio::time::timeout(wait, attempts.join_next()).await {
            Ok(Some(Ok(ended))) => ended,
            Ok(None) => break,
            Ok(Some(Err(_))) | Err(_) => continue,
        };
        match checked(&client, outcome, &accept) {
            Ok(found) => return Ok(found),
            Err(why) => refusals.push(why),
        }
    }
    Err(most_telling(refusals))
}

/// Asks all origins at once, and returns the good files, which are at least one, in the origins'
/// order. Once there is one, no origin is tried again, and none is waited for beyond `grace` from
/// the start.
pub(super) async fn signed_from_all<T>(
    origins: &[OriginClient],
    path: &str,
    timeout: Duration,
    grace: Duration,
    accept: impl Fn(&[u8]) -> Result<T, Refusal>,
) -> Result<Vec<T>, Refusal> {
    let start = Instant::now();
    let (answered, is_answered) = watch::channel(false);
    let mut attempts = JoinSet::new();
    for (index, client) in origins.iter().cloned().enumerate() {
        let read = read_with_retries(client, path.to_owned(), start + timeout, is_answered.clone());
        attempts.spawn(async move { (index, read.await) });
    }
    let mut good = BTreeMap::new();
    let mut refusals = BTreeMap::new();
    loop {
        let wait =
            if good.is_empty() { Duration::MAX } else { grace.saturating_sub(start.elapsed()) };
        let Ok(Some(ended)) = tokio::time::timeout(wait, attempts.join_next()).await else { break };
        let Ok((index, (client, outcome))) = ended else { continue };
        match checked(&client, outcome, &accept) {
            Ok(found) => {
                good.insert(index, found);
                answered.send_replace(true);
            }
            Err(why) => drop(refusals.insert(index, why)),
        }
    }
    match good.is_empty() {
        true => Err(most_telling(refusals.into_values())),
        false => Ok(good.into_values().collect()),
    }
}

fn checked<T>(
    client: &OriginClient,
    outcome: Result<bytes::Bytes, String>,
    accept: impl Fn(&[u8]) -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    let bytes = outcome.map_err(Refusal::failed)?;
    accept(&bytes).map_err(|why| why.about(format_args!("origin {}", client.origin)))
}

fn most_telling(refusals: impl IntoIterator<Item = Refusal>) -> Refusal {
    // A bad signature says more than a missing file.
    let refusal = refusals.into_iter().min_by_key(|why| why.kind != RefusalKind::Trust);
    let advice = "name one with --origin, or with `origins` in the configuration";
    refusal.unwrap_or_else(|| {
        Refusal::failed(format!("the host does not know it, and has no origin to ask; {advice}"))
    })
}

/// Makes no further attempt once another origin has answered.
async fn read_with_retries(
    client: OriginClient,
    path: String,
    deadline: Instant,
    mut is_answered: watch::Receiver<bool>,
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
        if pause >= deadline.saturating_duration_since(Instant::now())
            || tokio::time::timeout(pause, is_answered.wait_for(|yes| *yes)).await.is_ok()
        {
            return (client, Err(reason));
        }
        back_off = (back_off * 2).min(LONGEST_BACK_OFF);
    }
}
