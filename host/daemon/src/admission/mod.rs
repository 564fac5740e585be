//! Decides which release a name stands for, and whether this host may use it.
//!
//! Stored channels and releases are verified each time, like fetched ones. A channel is stored
//! only after its release, so what the host last knew is always enough to start from.

mod fetch;
mod watchlist;

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use rekindle_format::{
    Channel, ChannelName, DISK_STREAM, Digest, Document, FormatError, ImageName, Manifest,
    Selector, Signed, Stream, layout,
};
use rekindle_proto::{OpenRequest, Purpose, Refusal};
use rekindle_trust::{Domain, Subject};

pub(crate) use self::watchlist::Watchlist;
use crate::origins::Source;
use crate::state::{DomainState, State};

/// How long the origins get to name a newer release than the one that the host knows.
const SHORT_WAIT: Duration = Duration::from_secs(2);

/// A document whose signature has been checked.
#[derive(Clone)]
struct Verified<T> {
    signed: Signed<T>,
    document: T,
    domain: Domain,
}

pub(crate) struct Release {
    pub(crate) id: Digest,
    pub(crate) manifest: Manifest,
    pub(crate) disk: Stream,
    pub(crate) domain: Domain,
    pub(crate) state: DomainState,
}

/// One image's name, and where to look for it.
#[derive(Clone)]
pub(crate) struct Lookup {
    pub(crate) state: Arc<State>,
    pub(crate) domains: Vec<Domain>,
    pub(crate) sources: Vec<Source>,
    pub(crate) name: ImageName,
}

impl Lookup {
    /// Finds the release, and refuses it if it has expired or is below the floor. Raises nothing.
    pub(crate) async fn admit(&self, request: &OpenRequest) -> Result<Release, Refusal> {
        let patience = request.patience.0;
        let release = match &request.image.selector {
            Selector::Version(version) => {
                let release = self.release(&self.domains, *version, None, patience).await?;
                self.store(&release, &layout::release(&self.name, *version));
                release
            }
            Selector::Channel(channel) => self.follow(channel, request).await?,
        };
        if request.purpose != Purpose::Continue {
            self.check_usable(&release)?;
        }
        let Verified { signed, document: manifest, domain } = release;
        let version = manifest.version;
        let stream = request.stream.as_deref().unwrap_or(DISK_STREAM);
        let disk = manifest.streams.get(stream).cloned();
        let disk =
            disk.ok_or_else(|| Refusal::failed(format!("version {version} has no {stream}")))?;
        if request.root_hash.is_some_and(|expected| expected != disk.root_hash) {
            return Err(Refusal::failed("it is another release, with other content"));
        }
        let state = self.state.domain(&domain)?;

        Ok(Release { id: signed.id(), manifest, disk, domain, state })
    }

    /// Raises the floor to the `min_version` of a release that is being started.
    pub(crate) fn raise_floor(&self, release: &Release) -> Result<(), Refusal> {
        self.pass_floor(&release.domain, &release.manifest, release.manifest.min_version)
    }

    fn check_usable(&self, release: &Verified<Manifest>) -> Result<(), Refusal> {
        let Manifest { version, expires, .. } = release.document;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        if let Some(expires) = expires.filter(|&expires| expires <= now) {
            let when = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(expires));
            return Err(Refusal::trust(format!(
                "version {version} expired at {when}; use a newer release"
            )));
        }
        self.pass_floor(&release.domain, &release.document, 0)
    }

    /// `raise_to` is at most the version, so a release that is refused raises nothing.
    fn pass_floor(
        &self,
        domain: &Domain,
        manifest: &Manifest,
        raise_to: u64,
    ) -> Result<(), Refusal> {
        let subject = Subject::Image(domain, &self.name);
        let floor = self.state.floors.raise(subject, raise_to).map_err(Refusal::trust)?;
        let version = manifest.version;
        if version < floor {
            let why = format!(
                "version {version} is below this host's floor of {floor}; use a newer release"
            );
            return Err(Refusal::trust(why));
        }
        Ok(())
    }

    async fn follow(
        &self,
        channel: &ChannelName,
        request: &OpenRequest,
    ) -> Result<Verified<Manifest>, Refusal> {
        let remember = request.purpose != Purpose::Check;
        let known = self.stored_channel(channel)?;
        let Some(known_release) =
            known.as_ref().map_or(Ok(None), |known| self.stored_release(known))?
        else {
            return self.refresh(channel, known.as_ref(), request.patience.0, remember).await;
        };
        // One that would be refused is worth a wait, in case the channel has moved on.
        if !request.fresh && self.check_usable(&known_release).is_ok() {
            return Ok(known_release);
        }
        let refresh = self.refresh(channel, known.as_ref(), Duration::ZERO, remember);
        let late = |_| Err(Refusal::failed(format!("no origin answered in {SHORT_WAIT:?}")));
        match tokio::time::timeout(SHORT_WAIT, refresh).await.unwrap_or_else(late) {
            Ok(release) => Ok(release),
            Err(refusal) => {
                let (image, version) = (&request.image, known_release.document.version);
                if !self.sources.is_empty() {
                    tracing::warn!(
                        "{image}: using version {version}, the last one known: {refusal}"
                    );
                }
                Ok(known_release)
            }
        }
    }

    async fn refresh_known(&self, channel: &ChannelName) -> Result<(), Refusal> {
        let known = self.stored_channel(channel)?;
        self.refresh(channel, known.as_ref(), Duration::ZERO, true).await.map(drop)
    }

    /// Asks the origins where `channel` points, and returns that release.
    async fn refresh(
        &self,
        channel: &ChannelName,
        known: Option<&Verified<Channel>>,
        patience: Duration,
        remember: bool,
    ) -> Result<Verified<Manifest>, Refusal> {
        let (path, deadline) = (layout::channel(&self.name, channel), Instant::now() + patience);
        let check = |found: &Verified<Channel>| {
            self.check_channel(found, channel)?;
            let is_rival = |known: &&Verified<Channel>| {
                (&known.domain, known.document.sequence) == (&found.domain, found.document.sequence)
                    && known.document != found.document
            };
            match known.filter(is_rival) {
                Some(_) => {
                    Err(Refusal::trust("the host knows another channel of this sequence number"))
                }
                None => Ok(()),
            }
        };
        let found = fetch::signed(&self.sources, &self.domains, &path, patience, check).await?;
        let Channel { version, release, sequence, .. } = found.document;
        let (domain, left) =
            ([found.domain.clone()], deadline.saturating_duration_since(Instant::now()));
        let release = self.release(&domain, version, Some(release), left).await?;
        self.store(&release, &layout::release(&self.name, version));
        let subject = Subject::Channel(&found.domain, &self.name, channel);
        // Another lookup may have found a newer channel meanwhile, which this must not overwrite.
        let _turn = self.state.domain(&found.domain)?.lock();
        self.check_channel(&found, channel)?;
        if remember {
            self.store(&found, &path);
            self.state.floors.raise(subject, sequence).map_err(Refusal::trust)?;
        }
        Ok(release)
    }

    fn check_channel(
        &self,
        found: &Verified<Channel>,
        channel: &ChannelName,
    ) -> Result<(), Refusal> {
        let Channel { name, channel: named, sequence, .. } = &found.document;
        if (name, named) != (&self.name, channel) {
            return Err(Refusal::trust(format!("the channel was signed as {name}:{named}")));
        }
        let subject = Subject::Channel(&found.domain, name, channel);
        let floor = self.state.floors.get(subject).map_err(Refusal::trust)?;
        if *sequence < floor {
            let why = format!(
                "the channel is an old one: number {sequence}, and this host has seen {floor}"
            );
            return Err(Refusal::trust(why));
        }
        Ok(())
    }

    fn stored_channel(&self, channel: &ChannelName) -> Result<Option<Verified<Channel>>, Refusal> {
        let path = layout::channel(&self.name, channel);
        self.stored(&self.domains, &path, |found| self.check_channel(found, channel))
    }

    fn stored_release(
        &self,
        channel: &Verified<Channel>,
    ) -> Result<Option<Verified<Manifest>>, Refusal> {
        let Channel { version, release, .. } = channel.document;
        let path = layout::release(&self.name, version);
        let check = |found: &_| self.check_release(found, version, Some(release));
        self.stored(std::slice::from_ref(&channel.domain), &path, check)
    }

    /// The stored release, or else the origins'. A version stands for one manifest for ever.
    async fn release(
        &self,
        domains: &[Domain],
        version: u64,
        id: Option<Digest>,
        patience: Duration,
    ) -> Result<Verified<Manifest>, Refusal> {
        let path = layout::release(&self.name, version);
        match self.stored(domains, &path, |found| self.check_release(found, version, None))? {
            Some(stored) if id.is_none_or(|id| id == stored.signed.id()) => Ok(stored),
            Some(_) => Err(Refusal::trust(format!(
                "the host knows another manifest for version {version}; publish under a new version"
            ))),
            None => {
                let check = |found: &_| self.check_release(found, version, id);
                fetch::signed(&self.sources, domains, &path, patience, check).await
            }
        }
    }

    fn check_release(
        &self,
        found: &Verified<Manifest>,
        version: u64,
        id: Option<Digest>,
    ) -> Result<(), Refusal> {
        let Manifest { name, version: signed_as, .. } = &found.document;
        if (name, *signed_as) != (&self.name, version) {
            return Err(Refusal::trust(format!("the release was signed as {name}:{signed_as}")));
        }
        if id.is_some_and(|id| id != found.signed.id()) {
            return Err(Refusal::trust("the release is not the one that its channel names"));
        }
        Ok(())
    }

    /// Of the domains that have a good copy of `path`, the one that stored it last.
    fn stored<T: Document>(
        &self,
        domains: &[Domain],
        path: &str,
        check: impl Fn(&Verified<T>) -> Result<(), Refusal>,
    ) -> Result<Option<Verified<T>>, Refusal> {
        let mut copies = Vec::new();
        for domain in domains {
            let hint = self.state.domain(domain)?.signed(path);
            let found =
                hint.read().and_then(|bytes| verify(&bytes, std::slice::from_ref(domain)).ok());
            let stored_at = hint.path.metadata().and_then(|file| file.modified()).ok();
            copies
                .extend(found.filter(|found| check(found).is_ok()).map(|found| (stored_at, found)));
        }
        Ok(copies.into_iter().max_by_key(|(stored_at, _)| *stored_at).map(|(_, found)| found))
    }

    fn store<T: Document>(&self, found: &Verified<T>, path: &str) {
        let Ok(state) = self.state.domain(&found.domain) else { return };
        if let Err(error) = state.signed(path).replace(found.signed.as_bytes()) {
            tracing::warn!("{path} could not be stored: {}", error.kind());
        }
    }
}

fn verify<T: Document>(bytes: &[u8], domains: &[Domain]) -> Result<Verified<T>, Refusal> {
    let refusal = |error| match error {
        FormatError::Unsupported { .. } => Refusal::failed(error),
        _ => Refusal::trust(error),
    };
    let signed = Signed::parse(bytes).map_err(refusal)?;
    let domain_of = |key: &_| domains.iter().find(|domain| domain.trusts(key));
    let (document, signer) = signed.verify(|key| domain_of(key).is_some()).map_err(refusal)?;
    let domain = domain_of(&signer).expect("only a trusted key verifies").clone();
    Ok(Verified { signed, document, domain })
}
