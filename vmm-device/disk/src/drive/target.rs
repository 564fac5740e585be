//! What a client asks the daemon to open.

use std::path::{Path, PathBuf};
use std::time::Duration;

use rekindle_format::{Digest, ImageName, ImageRef, ReleaseKind, Selector};

use crate::config::{HealMode, ImageSpec, Period, absolute_origin};
use crate::protocol::{Control, OpenRequest, Opened, Purpose, Refusal, ReleaseInfo, client};

/// How long a command, or the start of a VM, waits for an origin or the daemon.
pub const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);

/// An image, and the daemon to ask for it.
#[derive(Clone, Debug)]
pub struct Target {
    pub socket: PathBuf,
    pub request: OpenRequest,
}

impl Target {
    /// `fresh` asks the origins where the channel points even if the daemon knows.
    pub fn new(spec: &ImageSpec, socket: &Path, fresh: bool) -> Self {
        let timeout = spec.deadline.map_or(COMMAND_TIMEOUT, |deadline| deadline.0);
        let request = OpenRequest {
            domain: spec.domain.clone(),
            origins: spec.origins.iter().map(|at| absolute_origin(Path::new(""), at)).collect(),
            disk: spec.disk.as_ref().map(|path| std::path::absolute(path).unwrap_or(path.clone())),
            overwrite: spec.overwrite,
            fresh,
            timeout: Period(timeout),
            is_lazy: spec.heal != HealMode::On,
            takes_pool: true,
            ..OpenRequest::new(spec.name.clone(), Purpose::Start)
        };
        Self { socket: socket.to_owned(), request }
    }

    /// A start does not wait as long as a running guest's reads do.
    pub(crate) fn for_start(spec: &ImageSpec, socket: &Path) -> Self {
        Self::new(spec, socket, false).with_timeout_of_at_most(COMMAND_TIMEOUT)
    }

    pub(crate) fn with_timeout_of_at_most(mut self, limit: Duration) -> Self {
        self.request.timeout = Period(self.timeout().min(limit));
        self
    }

    pub(crate) fn purpose(&self, purpose: Purpose) -> Self {
        Self {
            socket: self.socket.clone(),
            request: OpenRequest { purpose, ..self.request.clone() },
        }
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.request.timeout.0
    }

    /// The same release again, whatever has happened to its channel or the floor since.
    pub fn pinned(&self, opened: &Opened) -> Self {
        let mut pinned = self.clone();
        let request = &mut pinned.request;
        request.image =
            ImageRef { name: opened.name.clone(), selector: Selector::Version(opened.version) };
        request.domain = Some(opened.domain.clone());
        request.root_hash = Some(opened.root_hash);
        // The consent was for the file that was there then.
        request.overwrite = false;
        if request.purpose.writes_disk() {
            request.purpose = Purpose::Continue;
        }
        pinned
    }

    /// Asks for the release that an overlay or a snapshot was made on, and for no other content.
    pub(crate) fn pin(&mut self, name: &ImageName, version: u64, root_hash: Digest) {
        let image = &mut self.request.image;
        if image.name == *name && matches!(image.selector, Selector::Channel(_)) {
            image.selector = Selector::Version(version);
        }
        self.request.root_hash = Some(root_hash);
    }

    /// A stream of the same pinned release. Only the main one goes into a file that was named.
    pub(crate) fn for_stream(&self, stream: &str, kind: ReleaseKind) -> Self {
        let mut target = self.clone();
        if stream != kind.main_stream() {
            target.request.stream = Some(stream.into());
            target.request.disk = None;
            target.request.root_hash = None;
        }
        target
    }

    pub fn inspect(&self) -> Result<ReleaseInfo, Refusal> {
        let request = Control::Inspect(self.purpose(Purpose::Check).request);
        match client::call(&self.socket, &request, self.timeout())?.0 {
            Control::Release(info) => Ok(*info),
            _ => Err(client::nonsense()),
        }
    }

    /// The file of a pinned release, with its signatures.
    pub(crate) fn manifest(&self) -> Result<String, Refusal> {
        let request = Control::GetManifest(self.request.clone());
        match client::call(&self.socket, &request, self.timeout())?.0 {
            Control::Manifest { text } => Ok(text),
            _ => Err(client::nonsense()),
        }
    }
}
