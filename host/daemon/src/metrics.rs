//! The host's status as Prometheus metrics, at `/metrics`.

use std::convert::Infallible;
use std::fmt::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use rekindle_disk::protocol::{
    HostStatus, ImageStatus, OriginStatus, Refusal, ReleaseName, StagingState,
};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::host::Host;

const MAX_SCRAPES: usize = 8;
const SCRAPE_TIME: Duration = Duration::from_secs(30);
const ACCEPT_BACK_OFF: Duration = Duration::from_millis(100);

/// Returns the address that it got.
pub(crate) fn serve(host: &Arc<Host>, address: SocketAddr) -> Result<SocketAddr, Refusal> {
    let refuse = |why| Refusal::failed(format!("cannot serve metrics on {address}: {why}"));
    let listener = host.runtime.block_on(TcpListener::bind(address)).map_err(refuse)?;
    let address = listener.local_addr().map_err(refuse)?;
    host.runtime.spawn(accept(listener, host.clone()));
    Ok(address)
}

async fn accept(listener: TcpListener, host: Arc<Host>) {
    let mut scrapes = JoinSet::new();
    loop {
        if scrapes.len() >= MAX_SCRAPES {
            scrapes.join_next().await;
        }
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_BACK_OFF).await;
            continue;
        };
        let host = host.clone();
        let service = service_fn(move |request| respond(request, host.clone()));
        let scrape =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
        scrapes.spawn(tokio::time::timeout(SCRAPE_TIME, scrape));
    }
}

async fn respond(
    request: Request<Incoming>,
    host: Arc<Host>,
) -> Result<Response<String>, Infallible> {
    let mut response = Response::new(String::new());
    if (request.method(), request.uri().path()) != (&Method::GET, "/metrics") {
        *response.status_mut() = StatusCode::NOT_FOUND;
    } else if let Ok(status) = tokio::task::spawn_blocking(move || host.status()).await {
        response
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4"));
        *response.body_mut() = render(&status);
    }
    Ok(response)
}

#[derive(Default)]
struct Page(String);

impl Page {
    /// Each sample has its labels, in braces if there are any.
    fn family(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (String, u64)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = write!(self.0, "# HELP rekindle_{name} {help}\n# TYPE rekindle_{name} {kind}\n");
        for (labels, value) in samples {
            let _ = writeln!(self.0, "rekindle_{name}{labels} {value}");
        }
    }

    fn single(&mut self, name: &str, help: &str, value: impl Into<Option<u64>>) {
        self.family(name, help, value.into().map(|value| (String::new(), value)));
    }
}

fn labels(pairs: &[(&str, &str)]) -> String {
    let escape =
        |value: &str| value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    let pairs: Vec<_> =
        pairs.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value))).collect();
    format!("{{{}}}", pairs.join(","))
}

fn release_labels(release: &ReleaseName) -> String {
    let version = release.version.to_string();
    labels(&[("domain", &release.domain), ("image", release.name.as_str()), ("version", &version)])
}

fn render(status: &HostStatus) -> String {
    let HostStatus { images, disks, staging, grants, cache, origins, totals, .. } = status;
    let mut page = Page::default();
    page.single("admissions_total", "Starts and heals that were admitted.", totals.admissions);
    page.single("refusals_total", "Requests for an image that were refused.", totals.refusals);
    page.single(
        "drives",
        "Drives that are attached.",
        disks.iter().map(|disk| disk.drives.len() as u64).sum::<u64>(),
    );
    page.single("grants", "Granted sockets.", grants.len() as u64);
    let count = |state| staging.iter().filter(|job| job.state == state).count() as u64;
    let pending = count(StagingState::Queued) + count(StagingState::Fetching);
    let states = [("pending", pending), ("failed", count(StagingState::Failed))];
    page.family(
        "staging",
        "Releases that are not staged yet.",
        states.map(|(state, count)| (labels(&[("state", state)]), count)),
    );
    render_trust(&mut page, status);
    let traffic = totals.traffic;
    let sources = [
        ("origin", traffic.fetched_blocks),
        ("host", traffic.copied_blocks),
        ("zeros", traffic.zeroed_blocks),
    ];
    let repairs = sources.map(|(source, blocks)| (labels(&[("source", source)]), blocks));
    page.family("repaired_blocks_total", "Blocks obtained for repairs.", repairs);

    page.single("cache_used_bytes", "Space that the state folder takes.", cache.used_bytes);
    page.single("cache_limit_bytes", "The limit on that.", cache.limit_bytes);
    page.single("cache_room_bytes", "Free space above what is kept free.", cache.room_bytes);
    page.single("cache_evicted_bytes_total", "Space freed by eviction.", cache.evicted_bytes);

    let by_image = |value: fn(&ImageStatus) -> u64| {
        images.iter().map(move |image| (release_labels(&image.release), value(image)))
    };
    page.family(
        "image_stored_bytes",
        "Space that a release takes.",
        by_image(|image| image.stored_bytes),
    );
    page.family(
        "image_whole",
        "Whether a release is healed.",
        by_image(|image| image.whole.into()),
    );

    let by_origin = |value: fn(&OriginStatus) -> u64| {
        origins.iter().map(move |origin| {
            let domain = origin.domain.as_deref().unwrap_or_default();
            (labels(&[("domain", domain), ("origin", &origin.origin)]), value(origin))
        })
    };
    page.family(
        "origin_away",
        "Whether the last request got no answer.",
        by_origin(|origin| origin.away.is_some().into()),
    );
    page.family("origin_requests_total", "Requests made.", by_origin(|origin| origin.requests));
    page.family(
        "origin_failed_requests_total",
        "Requests that failed.",
        by_origin(|origin| origin.failed_requests),
    );
    page.family(
        "origin_received_bytes_total",
        "Bytes of content received.",
        by_origin(|origin| origin.received_bytes),
    );
    page.0
}

fn render_trust(page: &mut Page, status: &HostStatus) {
    let HostStatus { images, disks, keys, floors, totals, .. } = status;
    let revoked = disks.iter().filter(|disk| disk.runs_revoked());
    page.single(
        "revoked_drives",
        "Drives whose release would no longer start.",
        revoked.map(|disk| disk.drives.len() as u64).sum::<u64>(),
    );
    let expiring = [
        ("key", keys.iter().filter(|key| key.expiring).count()),
        ("release", images.iter().filter(|image| image.expiring).count()),
    ];
    page.family(
        "expiring",
        "Keys, and releases in use, that expire soon or have expired.",
        expiring.map(|(kind, count)| (labels(&[("kind", kind)]), count as u64)),
    );
    page.family(
        "key_expiry_timestamp_seconds",
        "When a key expires.",
        keys.iter().filter_map(|key| {
            Some((labels(&[("domain", &key.domain), ("key", &key.key)]), key.expires?))
        }),
    );
    page.family(
        "image_expiry_timestamp_seconds",
        "When a release expires.",
        images.iter().filter_map(|image| Some((release_labels(&image.release), image.expires?))),
    );
    page.single("floors_in_tpm", "Whether a TPM keeps the floors.", u64::from(floors.tpm));
    let is_usable = u64::from(floors.problem.is_none());
    page.single("floors_usable", "Whether the floors can be relied on.", is_usable);
    page.single("floor_resets_total", "Resets and adoptions of the floors.", floors.resets);
    page.single("reloads_total", "Attempts to reload the configuration.", totals.reloads);
    let has_failed = u64::from(totals.last_reload_failed);
    page.single("last_reload_failed", "Whether the keys in force are out of date.", has_failed);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_origin_cannot_forge_a_metric() {
        let origin = OriginStatus {
            origin: "/a\"} 1\nforged 1\\".to_owned(),
            requests: 3,
            ..Default::default()
        };
        let page = render(&HostStatus { origins: vec![origin], ..Default::default() });
        assert!(page.contains(
            r#"rekindle_origin_requests_total{domain="",origin="/a\"} 1\nforged 1\\"} 3"#
        ));
        assert!(page.lines().all(|line| line.starts_with("# ") || line.starts_with("rekindle_")));
    }
}
