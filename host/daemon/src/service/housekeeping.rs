//! What the host's daemon does unasked: it keeps the cache within its limit, completes the releases
//! of kept overlays, and ends the grants whose socket is gone.

use std::sync::Arc;
use std::time::Duration;

use rekindle_disk::page_pool::PagePool;

use super::host::Host;

const TICK: Duration = Duration::from_secs(1);
const POOL_TICK: Duration = Duration::from_millis(250);
/// In ticks.
const GRANTS_EVERY: u64 = 5;
const CACHE_EVERY: u64 = 30;

/// A command's own daemon does this too.
pub(crate) async fn tend_pool(pool: Arc<PagePool>) {
    loop {
        tokio::time::sleep(POOL_TICK).await;
        if !pool.is_empty() {
            let pool = pool.clone();
            let _ = tokio::task::spawn_blocking(move || pool.tend()).await;
        }
    }
}

pub(crate) async fn run(host: Arc<Host>) {
    for tick in 0.. {
        let host = host.clone();
        let chores = move || {
            if tick % GRANTS_EVERY == 0 {
                host.grants.sweep();
            }
            if tick % CACHE_EVERY == 0 {
                host.retention.scan_records();
                host.state.cache.enforce();
            }
            host.retention.complete_due(&host.workers.pool.status().0);
        };
        let _ = tokio::task::spawn_blocking(chores).await;
        tokio::time::sleep(TICK).await;
    }
}
