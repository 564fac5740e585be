//! The host's status as Prometheus metrics, at `/metrics`.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus::{Gauge, IntCounter, Opts, Registry, TEXT_FORMAT, TextEncoder};
use rekindle_disk::protocol::{
    HostStatus, ImageStatus, OriginStatus, Refusal, ReleaseName, StagingState,
};
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::task::{JoinSet, spawn_blocking};

const MAX_SCRAPES: usize = 8;
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(30);
const ACCEPT_BACK_OFF: Duration = Duration::from_millis(100);

/// May block.
type GetStatus = Arc<dyn Fn() -> HostStatus + Send + Sync>;

/// Returns the address that it got.
pub(crate) fn serve(
    runtime: &Handle,
    address: SocketAddr,
    status: GetStatus,
) -> Result<SocketAddr, Refusal> {
    let refuse = |why| Refusal::failed(format!("cannot serve metrics on {address}: {why}"));
    let listener = runtime.block_on(TcpListener::bind(address)).map_err(refuse)?;
    let address = listener.local_addr().map_err(refuse)?;
    runtime.spawn(accept(listener, status));
    Ok(address)
}

async fn accept(listener: TcpListener, status: GetStatus) {
    let mut scrapes = JoinSet::new();
    loop {
        if scrapes.len() >= MAX_SCRAPES {
            scrapes.join_next().await;
        }
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_BACK_OFF).await;
            continue;
        };
        let status = status.clone();
        let service = service_fn(move |request| respond(request, status.clone()));
        let scrape =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
        scrapes.spawn(tokio::time::timeout(SCRAPE_TIMEOUT, scrape));
    }
}

async fn respond(
    request: Request<Incoming>,
    status: GetStatus,
) -> hyper::http::Result<Response<String>> {
    let empty = |code| Response::builder().status(code).body(String::new());
    if (request.method(), request.uri().path()) != (&Method::GET, "/metrics") {
        return empty(StatusCode::NOT_FOUND);
    }
    match spawn_blocking(move || render(&status())).await {
        Ok(Ok(page)) => Response::builder().header(CONTENT_TYPE, TEXT_FORMAT).body(page),
        _ => empty(StatusCode::INTERNAL_SERVER_ERROR),
    }
}

/// The metrics of one scrape.
#[derive(Default)]
struct Page(Registry);

impl Page {
    /// A name that ends in `_total` is a counter's. Each sample has a value for each label.
    fn family<S: AsRef<str>, const N: usize>(
        &self,
        name: &str,
        help: &str,
        labels: [&str; N],
        samples: impl IntoIterator<Item = ([S; N], u64)>,
    ) -> prometheus::Result<()> {
        // A `GaugeVec` would take `app`, `12` and `app1`, `2` for the same series.
        for (values, value) in samples {
            let mut options = Opts::new(name, help).namespace("rekindle");
            for (label, value) in labels.iter().zip(values) {
                options = options.const_label(*label, value.as_ref());
            }
            let registered = if name.ends_with("_total") {
                let counter = IntCounter::with_opts(options)?;
                counter.inc_by(value);
                self.0.register(Box::new(counter))
            } else {
                let gauge = Gauge::with_opts(options)?;
                gauge.set(value as f64);
                self.0.register(Box::new(gauge))
            };
            // Two origins may differ only in a login, which is not shown.
            if !matches!(registered, Err(prometheus::Error::AlreadyReg)) {
                registered?;
            }
        }
        Ok(())
    }

    fn single(&self, name: &str, help: &str, value: u64) -> prometheus::Result<()> {
        self.family::<&str, 0>(name, help, [], [([], value)])
    }
}

fn render(status: &HostStatus) -> prometheus::Result<String> {
    let page = Page::default();
    for add in [add_activity, add_cache, add_images, add_origins, add_trust] {
        add(&page, status)?;
    }
    TextEncoder.encode_to_string(&page.0.gather())
}

fn add_activity(page: &Page, status: &HostStatus) -> prometheus::Result<()> {
    let HostStatus { disks, staging, grants, totals, .. } = status;
    page.single("admissions_total", "Starts and heals that were admitted.", totals.admissions)?;
    page.single("refusals_total", "Requests for an image that were refused.", totals.refusals)?;
    let drives = disks.iter().map(|disk| disk.drives.len() as u64).sum();
    page.single("drives", "Drives that are attached.", drives)?;
    page.single("grants", "Granted sockets.", grants.len() as u64)?;
    let count = |state| staging.iter().filter(|job| job.state == state).count() as u64;
    let pending = count(StagingState::Queued) + count(StagingState::Fetching);
    let jobs = [(["pending"], pending), (["failed"], count(StagingState::Failed))];
    page.family("staging", "Releases that are not staged yet.", ["state"], jobs)?;
    let repairs = [
        (["origin"], totals.traffic.fetched_blocks),
        (["host"], totals.traffic.copied_blocks),
        (["zeros"], totals.traffic.zeroed_blocks),
    ];
    page.family("repaired_blocks_total", "Blocks obtained for repairs.", ["source"], repairs)
}

fn add_cache(page: &Page, HostStatus { cache, pool, .. }: &HostStatus) -> prometheus::Result<()> {
    page.single("pool_used_bytes", "Memory that verified blocks take.", pool.used_bytes)?;
    page.single("pool_limit_bytes", "The limit on that memory.", pool.limit_bytes)?;
    page.single("pool_evicted_bytes_total", "Memory freed by eviction.", pool.evicted_bytes)?;
    page.single("cache_used_bytes", "Space that the state folder takes.", cache.used_bytes)?;
    if let Some(limit) = cache.limit_bytes {
        page.single("cache_limit_bytes", "The limit on that.", limit)?;
    }
    page.single("cache_room_bytes", "Free space above what is kept free.", cache.room_bytes)?;
    page.single("cache_evicted_bytes_total", "Space freed by eviction.", cache.evicted_bytes)
}

fn add_images(page: &Page, status: &HostStatus) -> prometheus::Result<()> {
    let family = |name, help, value: fn(&ImageStatus) -> Option<u64>| {
        let samples = status.images.iter().filter_map(|image| {
            let ReleaseName { domain, name, version } = &image.release;
            Some(([domain.clone(), name.to_string(), version.to_string()], value(image)?))
        });
        page.family(name, help, ["domain", "image", "version"], samples)
    };
    family("image_stored_bytes", "Space that a release takes.", |it| Some(it.stored_bytes))?;
    family("image_whole", "Whether a release is healed.", |it| Some(it.whole.into()))?;
    family("image_expiry_timestamp_seconds", "When a release expires.", |it| it.expires)
}

fn add_origins(page: &Page, status: &HostStatus) -> prometheus::Result<()> {
    let family = |name, help, value: fn(&OriginStatus) -> u64| {
        let samples = status.origins.iter().map(|origin| {
            ([origin.domain.as_deref().unwrap_or_default(), &origin.origin], value(origin))
        });
        page.family(name, help, ["domain", "origin"], samples)
    };
    family("origin_away", "Whether the last request got no answer.", |it| {
        it.away.is_some().into()
    })?;
    family("origin_requests_total", "Requests made.", |it| it.requests)?;
    family("origin_failed_requests_total", "Requests that failed.", |it| it.failed_requests)?;
    family("origin_received_bytes_total", "Bytes of content received.", |it| it.received_bytes)
}

fn add_trust(page: &Page, status: &HostStatus) -> prometheus::Result<()> {
    let HostStatus { images, disks, keys, floors, totals, .. } = status;
    let revoked = disks.iter().filter(|disk| disk.runs_revoked());
    let revoked = revoked.map(|disk| disk.drives.len() as u64).sum();
    page.single("revoked_drives", "Drives whose release would no longer start.", revoked)?;
    let expiring = [
        (["key"], keys.iter().filter(|key| key.expiring).count() as u64),
        (["release"], images.iter().filter(|image| image.expiring).count() as u64),
    ];
    let help = "Keys, and releases in use, that expire soon or have expired.";
    page.family("expiring", help, ["kind"], expiring)?;
    let times = keys.iter().filter_map(|key| Some(([&key.domain, &key.key], key.expires?)));
    page.family("key_expiry_timestamp_seconds", "When a key expires.", ["domain", "key"], times)?;
    page.single("floors_in_tpm", "Whether a TPM keeps the floors.", floors.tpm.into())?;
    let is_usable = floors.problem.is_none().into();
    page.single("floors_usable", "Whether the floors can be relied on.", is_usable)?;
    page.single("floor_resets_total", "Resets and adoptions of the floors.", floors.resets)?;
    page.single("reloads_total", "Attempts to reload the configuration.", totals.reloads)?;
    let has_failed = totals.last_reload_failed.into();
    page.single("last_reload_failed", "Whether the keys in force are out of date.", has_failed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_that_run_together_stay_apart() {
        let origin = |domain: &str, origin: &str, requests| OriginStatus {
            domain: Some(domain.to_owned()),
            origin: origin.to_owned(),
            requests,
            ..Default::default()
        };
        let origins = vec![origin("a", "bc", 1), origin("ab", "c", 2), origin("ab", "c", 2)];
        let page = render(&HostStatus { origins, ..Default::default() }).unwrap();
        assert!(page.contains(r#"rekindle_origin_requests_total{domain="a",origin="bc"} 1"#));
        assert!(page.contains(r#"rekindle_origin_requests_total{domain="ab",origin="c"} 2"#));
    }

    #[test]
    fn an_origin_cannot_forge_a_metric() {
        let origin = OriginStatus {
            origin: "/a\"} 1\nforged 1\\".to_owned(),
            requests: 3,
            ..Default::default()
        };
        let page = render(&HostStatus { origins: vec![origin], ..Default::default() }).unwrap();
        assert!(page.contains(
            r#"rekindle_origin_requests_total{domain="",origin="/a\"} 1\nforged 1\\"} 3"#
        ));
        assert!(page.lines().all(|line| line.starts_with("# ") || line.starts_with("rekindle_")));
    }
}
