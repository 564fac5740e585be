//! Finds where a channel points, and decides when the host follows it there.
//!
//! A channel is stored only after its release, so what the host last knew is always enough to
//! start from.

use std::time::{Duration, Instant};

use rekindle_disk::protocol::{OpenRequest, Purpose, Refusal};
use rekindle_format::{Channel, ChannelName, Digest, Manifest, layout};
use rekindle_trust::{Subject, Table, Verified};
use tokio::task::block_in_place;

use super::fetch;
use super::lookup::{Lookup, Release, SHORT_WAIT};

/// How long a start waits for the other origins, once one has answered. Less than [`SHORT_WAIT`].
const START_GRACE: Duration = Duration::from_secs(1);
/// The same where no VM waits, so that an origin that is always slow is heard in the end.
const UPDATE_GRACE: Duration = Duration::from_secs(5);

impl Lookup {
    /// What the origins say now, if the host may use it. The channel is not followed yet.
    pub(crate) async fn newest(
        &self,
        channel: &ChannelName,
        request: &OpenRequest,
    ) -> Result<(Verified<Channel>, Release), Refusal> {
        let (found, release) = self.resolve(channel, request.timeout.0, UPDATE_GRACE).await?;
        self.check_usable(&release)?;
        Ok((found, self.open(release, request)?))
    }

    /// The release that a VM would start from without an origin being asked.
    pub(crate) fn current(
        &self,
        channel: &ChannelName,
    ) -> Result<Option<Verified<Manifest>>, Refusal> {
        Ok(self.known(channel)?.filter(|release| self.check_usable(release).is_ok()))
    }

    /// Makes `found` the channel that VMs start from. False if the host has seen a later one.
    pub(crate) fn remember(&self, found: &Verified<Channel>) -> Result<bool, Refusal> {
        let Channel { channel, sequence, .. } = &found.document;
        // Another lookup may have found a newer channel meanwhile, which this must not overwrite.
        let _lock = block_in_place(|| self.state_of(&found.domain).lock());
        if *sequence < self.floor(self.subject(channel))? {
            return Ok(false);
        }
        self.store(found, &layout::channel(&self.name, channel));
        self.raise(self.subject(channel), *sequence).map(|_| true)
    }

    /// [`Lookup::remember`], for a channel that was checked long ago.
    pub(crate) fn follow_staged(&self, found: &Verified<Channel>) -> Result<bool, Refusal> {
        let found = self.verify(found.signed.as_bytes(), &self.domains)?;
        let gone = || Refusal::failed("its release has been removed, or is no longer trusted");
        self.check_usable(&self.stored_release(&found).ok_or_else(gone)?)?;
        self.remember(&found)
    }

    /// The release that the host starts `channel` from, as far as `floors` tell.
    pub(crate) fn followed(&self, channel: &ChannelName, floors: &Table) -> Option<Digest> {
        let release = self.known_above(channel, floors.get(self.subject(channel)))?;
        Some(release.signed.id())
    }

    pub(super) async fn follow(
        &self,
        channel: &ChannelName,
        request: &OpenRequest,
    ) -> Result<Verified<Manifest>, Refusal> {
        let refresh = async |timeout| {
            let (found, release) = self.resolve(channel, timeout, START_GRACE).await?;
            if request.purpose != Purpose::Check {
                self.remember(&found)?;
            }
            Ok(release)
        };
        let Some(known) = self.known(channel)? else { return refresh(request.timeout.0).await };
        // One that would be refused is worth a wait, in case the channel has moved on.
        if !request.fresh && self.check_usable(&known).is_ok() {
            return Ok(known);
        }
        let late = |_| Err(Refusal::failed(format!("no origin answered in {SHORT_WAIT:?}")));
        let outcome = tokio::time::timeout(SHORT_WAIT, refresh(Duration::ZERO)).await;
        outcome.unwrap_or_else(late).or_else(|refusal| {
            let image = &request.image;
            let version = known.document.version;
            if !self.origins.is_empty() && self.check_usable(&known).is_ok() {
                tracing::warn!("{image}: using version {version}, the last one known: {refusal}");
            }
            Ok(known)
        })
    }

    /// Finds the newest `channel` among the origins whose release can be had, and stores that.
    async fn resolve(
        &self,
        channel: &ChannelName,
        timeout: Duration,
        grace: Duration,
    ) -> Result<(Verified<Channel>, Verified<Manifest>), Refusal> {
        let path = layout::channel(&self.name, channel);
        let deadline = Instant::now() + timeout;
        let floor = self.floor(self.subject(channel))?;
        let known = self.stored_channel(channel, floor);
        let accept = |bytes: &[u8]| {
            let found = self.verify(bytes, &self.domains)?;
            self.check_channel(&found, channel, floor)?;
            let is_rival = |known: &Verified<Channel>| {
                (&known.domain, known.document.sequence) == (&found.domain, found.document.sequence)
                    && known.document != found.document
            };
            match known.as_ref().is_some_and(is_rival) {
                true => {
                    Err(Refusal::trust("the host knows another channel of this sequence number"))
                }
                false => Ok(found),
            }
        };
        let mut all = fetch::signed_from_all(&self.origins, &path, timeout, grace, accept).await?;
        all.sort_by_key(|found| std::cmp::Reverse(found.document.sequence));
        all.dedup_by_key(|found| found.document.sequence);
        let mut refusal = None;
        for found in all {
            match self.release_of(&found, deadline).await {
                Ok(release) => {
                    if let Some(why) = refusal {
                        tracing::warn!(
                            "{}:{channel}: a newer release cannot be had: {why}",
                            self.name
                        );
                    }
                    return Ok((found, release));
                }
                Err(why) => refusal = refusal.or(Some(why)),
            }
        }
        Err(refusal.unwrap_or_else(|| Refusal::failed("no origin has the channel")))
    }

    async fn release_of(
        &self,
        found: &Verified<Channel>,
        deadline: Instant,
    ) -> Result<Verified<Manifest>, Refusal> {
        let Channel { version, release: id, .. } = found.document;
        let domain = [found.domain.clone()];
        let left = deadline.saturating_duration_since(Instant::now());
        let mut release = self.release(&domain, version, Some(id), left).await?;
        self.store(&release, &layout::release(&self.name, version));
        // A key is being rotated. With both signatures, dropping the old one needs no origin.
        let signers = release.signed.signers();
        let trusted = found.domain.keys().iter().map(|trusted| trusted.key);
        let lacking: Vec<_> = trusted.filter(|key| !signers.contains(key)).collect();
        if !lacking.is_empty() && found.signed.signers().iter().any(|key| lacking.contains(key)) {
            release = self.renew(&domain, version, id).await.unwrap_or(release);
        }
        Ok(release)
    }

    fn known(&self, channel: &ChannelName) -> Result<Option<Verified<Manifest>>, Refusal> {
        Ok(self.known_above(channel, self.floor(self.subject(channel))?))
    }

    fn known_above(&self, channel: &ChannelName, floor: u64) -> Option<Verified<Manifest>> {
        self.stored_release(&self.stored_channel(channel, floor)?)
    }

    fn subject<'a>(&'a self, channel: &'a ChannelName) -> Subject<'a> {
        Subject::Channel(&self.tenant.policy.domains, &self.name, channel)
    }

    fn check_channel(
        &self,
        found: &Verified<Channel>,
        channel: &ChannelName,
        floor: u64,
    ) -> Result<(), Refusal> {
        let Channel { name, channel: named, sequence, .. } = &found.document;
        if (name, named) != (&self.name, channel) {
            return Err(Refusal::trust(format!("the channel was signed as {name}:{named}")));
        }
        if *sequence < floor {
            let why = format!(
                "the channel is an old one: number {sequence}, and this host has seen {floor}"
            );
            return Err(Refusal::trust(why));
        }
        Ok(())
    }

    fn stored_channel(&self, channel: &ChannelName, floor: u64) -> Option<Verified<Channel>> {
        let path = layout::channel(&self.name, channel);
        self.stored(&self.domains, &path, |found| self.check_channel(found, channel, floor))
    }

    fn stored_release(&self, channel: &Verified<Channel>) -> Option<Verified<Manifest>> {
        let Channel { version, release, .. } = channel.document;
        let path = layout::release(&self.name, version);
        let check = |found: &_| self.check_release(found, version, Some(release));
        self.stored(std::slice::from_ref(&channel.domain), &path, check)
    }
}
