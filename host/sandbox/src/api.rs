//! A typed client of a monitor's REST API.

use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::client::conn::http1;
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use rekindle_disk::protocol::Refusal;
use rekindle_format::ImageRef;
use rekindle_vmm::config::{ApplyBody, CaptureBody, Captured, RevertBody};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Longer than the monitor waits for an origin and then for the guest's agent.
const TIMEOUT: Duration = Duration::from_secs(300);
const CAPTURE_TIMEOUT: Duration = Duration::from_secs(3600);
const MAX_RESPONSE_BYTES: usize = 16 << 20;

#[derive(Debug, Deserialize, Serialize)]
pub struct PatchList {
    pub patches: Vec<PatchStatus>,
    /// The other fields that `docs/openapi.json` describes.
    #[serde(flatten)]
    pub details: Map<String, Value>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct PatchStatus {
    pub name: ImageRef,
    pub kind: String,
    pub state: String,
    pub functions: Vec<String>,
    pub error: Option<String>,
    /// What only one kind of patch has.
    #[serde(flatten)]
    pub details: Map<String, Value>,
}

impl PatchStatus {
    /// How many have a service's patch, once the guest has said so.
    pub fn processes(&self) -> Option<u64> {
        self.details.get("processes")?.as_u64()
    }
}

/// A patch that has been applied or reverted.
#[derive(Debug, Deserialize, Serialize)]
pub struct PatchChange {
    pub name: ImageRef,
    /// Only for a kernel's patch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_us: Option<u64>,
    /// Only for a service's patch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub processes: Option<u64>,
    /// Why nothing was done, if the request allowed that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skipped: Option<String>,
}

#[derive(Deserialize)]
struct Fault {
    fault_message: String,
}

/// It works with any monitor, whoever has started it.
#[derive(Clone, Debug)]
pub struct ApiClient {
    socket: PathBuf,
    /// Nothing is sent unless this process listens there.
    pid: Option<i32>,
    timeout: Duration,
}

impl ApiClient {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket, pid: None, timeout: TIMEOUT }
    }

    pub(crate) fn of_process(socket: PathBuf, pid: i32) -> Self {
        Self { pid: Some(pid), ..Self::new(socket) }
    }

    /// False for Firecracker itself.
    pub(crate) fn is_rekindle(&self) -> Result<bool, Refusal> {
        self.call(Method::GET, "/", String::new()).map(|it: Value| it["app_name"] == "Rekindle")
    }

    pub(crate) fn has_started(&self) -> bool {
        let info = self.call::<Value>(Method::GET, "/", String::new());
        info.is_ok_and(|info| info["state"] != "Not started")
    }

    pub fn send_ctrl_alt_del(&self) -> Result<(), Refusal> {
        self.put("/actions", &serde_json::json!({ "action_type": "SendCtrlAltDel" }))
    }

    pub fn patches(&self) -> Result<PatchList, Refusal> {
        self.call(Method::GET, "/rekindle/patches", String::new())
    }

    pub fn apply_patch(&self, patch: &ApplyBody) -> Result<PatchChange, Refusal> {
        self.put("/rekindle/patches/apply", patch)
    }

    pub fn revert_patch(&self, patch: &RevertBody) -> Result<PatchChange, Refusal> {
        self.put("/rekindle/patches/revert", patch)
    }

    /// It takes as long as the VM is large.
    pub(crate) fn capture(&self, body: &CaptureBody) -> Result<Captured, Refusal> {
        Self { timeout: CAPTURE_TIMEOUT, ..self.clone() }.put("/rekindle/capture", body)
    }

    fn put<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T, Refusal> {
        self.call(Method::PUT, path, serde_json::to_string(body).map_err(Refusal::failed)?)
    }

    fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: String,
    ) -> Result<T, Refusal> {
        let exchange = async {
            let stream = tokio::net::UnixStream::connect(&self.socket).await?;
            if self.pid.is_some() && stream.peer_cred()?.pid() != self.pid {
                return Err("another process listens there".into());
            }
            let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            let request = Request::builder().method(method).uri(path).body(body)?;
            let (head, body) = sender.send_request(request).await?.into_parts();
            let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await?.to_bytes();
            Ok::<_, Box<dyn Error + Send + Sync>>(match head.status.is_success() {
                true if body.is_empty() => Ok(serde_json::from_value(Value::Null)?),
                true => Ok(serde_json::from_slice(&body)?),
                false => {
                    Err(Refusal::failed(serde_json::from_slice::<Fault>(&body)?.fault_message))
                }
            })
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(Refusal::failed)?;
        runtime.block_on(async { tokio::time::timeout(self.timeout, exchange).await? }).map_err(
            |why| {
                Refusal::failed(format!("no monitor answers at {}: {why}", self.socket.display()))
            },
        )?
    }
}
