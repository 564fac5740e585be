//! How long a server may take.

use std::time::Duration;

use tokio::time::timeout;

use crate::FetchError;

/// How long an origin may be silent, while connecting or within a reply.
pub(crate) const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// The same for a pack's upload, which a server may copy or hash before it answers.
pub(crate) const UPLOAD_TIMEOUT: Duration = Duration::from_secs(120);
/// In bytes a second.
const SLOWEST_RATE: u64 = 32 << 10;

/// How long a call that moves `bytes` may take in all.
pub(crate) fn time_limit(bytes: u64) -> Duration {
    READ_TIMEOUT + Duration::from_secs(bytes / SLOWEST_RATE)
}

pub(crate) async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, FetchError>>,
) -> Result<T, FetchError> {
    let late = |_| Err(FetchError::away(format!("no whole answer in {} s", limit.as_secs())));
    timeout(limit, call).await.unwrap_or_else(late)
}

pub(super) fn timed_out(time: Duration) -> FetchError {
    FetchError::away(format!("no answer for {} s", time.as_secs()))
}
