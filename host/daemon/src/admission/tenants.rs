//! The trust domains of the configuration, each with the origins and credentials that go with it.

use std::sync::Arc;

use rekindle_crypto::Identities;
use rekindle_disk::config::text_file;
use rekindle_disk::protocol::{Grant, KeyStatus, OriginStatus, Refusal};
use rekindle_format::PublicKey;
use rekindle_repo::OriginOptions;
use rekindle_trust::{Domain, Policy, TrustedKey};

use super::origins::{OriginClient, OriginPool};
use crate::{Config, KeyConfig, read_identities};

/// One named domain, or all the keys that are in none.
pub(crate) struct Tenant {
    pub(crate) name: Option<String>,
    pub(crate) policy: Policy,
    pub(crate) identities: Identities,
    /// The other domains whose blocks it may use.
    pub(crate) public: Vec<Domain>,
    addresses: Vec<String>,
    pool: Arc<OriginPool>,
}

impl Tenant {
    /// The tenant's own origins, unless `addresses` names others.
    pub(crate) fn origins(&self, addresses: &[String]) -> Result<Vec<OriginClient>, Refusal> {
        self.pool.get(if addresses.is_empty() { &self.addresses } else { addresses })
    }

    fn domain(&self, name: &str) -> Option<&Domain> {
        self.policy.domains.iter().find(|domain| domain.name() == name)
    }
}

#[derive(Default)]
pub(crate) struct Tenants(Vec<Arc<Tenant>>);

impl Tenants {
    /// Reads the keys. A tenant of `before` keeps its connections if they would be made alike.
    pub(crate) fn new(config: &Config, before: &Self) -> Result<Self, Refusal> {
        let mut tenants = Vec::new();
        let mut add = |name: Option<&String>, policy, addresses: &[String], options, identities| {
            let same = before.0.iter().find(|old| {
                old.name.as_ref() == name
                    && old.addresses == addresses
                    && old.pool.options == options
            });
            let pool = same.map_or_else(|| OriginPool::new(options).into(), |old| old.pool.clone());
            let public =
                config.domains.iter().filter(|(other, it)| it.public && Some(*other) != name);
            let public = public.filter_map(|(other, _)| Domain::former(other)).collect();
            let name = name.cloned();
            let addresses = addresses.to_vec();
            tenants.push(Arc::new(Tenant { name, policy, identities, public, addresses, pool }));
        };
        if let Some(trust) = &config.trust {
            let domains = read_keys(trust)?.into_iter().map(Domain::of_key).collect();
            let options = OriginOptions { ca_certs: config.ca_certs.clone(), credentials: None };
            let policy = Policy { domains, deny: config.deny.clone() };
            add(None, policy, &config.origins, options, read_identities(&config.decrypt_with)?);
        }
        for (name, domain) in &config.domains {
            let named = Domain::named(name, read_keys(&domain.trust)?).map_err(Refusal::failed)?;
            let deny = [&config.deny[..], &domain.deny].concat();
            let ca_certs = domain.ca_certs.clone();
            let credentials = Some(domain.credentials.clone());
            let options = OriginOptions { ca_certs, credentials };
            let policy = Policy { domains: vec![named], deny };
            add(
                Some(name),
                policy,
                &domain.origins,
                options,
                read_identities(&domain.decrypt_with)?,
            );
        }
        if tenants.is_empty() {
            let advice = "name a public key with --trust, or with `trust` in the configuration";
            return Err(Refusal::failed(format!("no key is trusted; {advice}")));
        }
        tenants.iter().try_for_each(|tenant| tenant.origins(&[]).map(drop))?;
        Ok(Self(tenants))
    }

    pub(crate) fn all(&self) -> &[Arc<Tenant>] {
        &self.0
    }

    pub(crate) fn domains(&self) -> impl Iterator<Item = &Domain> {
        self.0.iter().flat_map(|tenant| &tenant.policy.domains)
    }

    /// The domains that a request means, and their tenant. A name is never looked for in more than
    /// one tenant, or one could stand in for another's image.
    pub(crate) fn find(&self, domain: Option<&str>) -> Result<(Arc<Tenant>, Vec<Domain>), Refusal> {
        let Some(name) = domain else {
            let only = self.0.first().filter(|first| first.name.is_none() || self.0.len() == 1);
            let why = "the host has several trust domains; name one with --domain, or `domain` in the drive";
            return only
                .map(|tenant| (tenant.clone(), tenant.policy.domains.clone()))
                .ok_or_else(|| Refusal::failed(why));
        };
        let within =
            |tenant: &Arc<Tenant>| Some((tenant.clone(), vec![tenant.domain(name)?.clone()]));
        let unknown = || Refusal::trust(format!("the host has no trust domain {name:?}"));
        self.0.iter().find_map(within).ok_or_else(unknown)
    }

    /// Like [`Tenants::find`], for a release that is running: its domain may have been given up.
    pub(crate) fn find_or_former(&self, name: &str) -> Result<(Arc<Tenant>, Vec<Domain>), Refusal> {
        self.find(Some(name)).or_else(|refusal| {
            let top =
                self.0.first().filter(|top| top.name.is_none() && Domain::is_of_one_key(name));
            let tenant = top.cloned().unwrap_or_else(|| {
                let options =
                    OriginOptions { ca_certs: Vec::new(), credentials: Some(Default::default()) };
                let pool = OriginPool::new(options).into();
                Arc::new(Tenant {
                    name: None,
                    policy: Policy::default(),
                    identities: Identities::default(),
                    public: Vec::new(),
                    addresses: Vec::new(),
                    pool,
                })
            });
            Ok((tenant, vec![Domain::former(name).ok_or(refusal)?]))
        })
    }

    /// Whether `grant` reaches into the domain called `name`.
    pub(crate) fn is_granted(&self, grant: &Grant, name: &str) -> bool {
        match &grant.domain {
            Some(granted) => granted == name,
            None => {
                Domain::is_of_one_key(name)
                    || self.find(None).is_ok_and(|(tenant, _)| tenant.domain(name).is_some())
            }
        }
    }

    pub(crate) fn key_status(&self, warn_until: u64) -> Vec<KeyStatus> {
        let of = |domain: &Domain| {
            Vec::from_iter(domain.keys().iter().map(|key| KeyStatus {
                domain: domain.name().to_owned(),
                key: key.key.to_string(),
                images:
                    (key.images.as_ref()).map(|images| {
                        images.iter().map(|image| image.as_str().to_owned()).collect()
                    }),
                expires: key.expires,
                expiring: key.has_expired(warn_until),
            }))
        };
        self.domains().flat_map(of).collect()
    }

    pub(crate) fn origin_status(&self) -> Vec<OriginStatus> {
        let of = |tenant: &Arc<Tenant>| {
            let domain = tenant.name.clone();
            let all = tenant.pool.status().into_iter();
            all.map(move |status| OriginStatus { domain: domain.clone(), ..status })
        };
        self.0.iter().flat_map(of).collect()
    }
}

fn read_keys(entries: &[KeyConfig]) -> Result<Vec<TrustedKey>, Refusal> {
    let mut keys = Vec::<TrustedKey>::new();
    for KeyConfig { key: path, images, expires } in entries {
        let refuse = |why| Refusal::failed(format!("cannot use the key {path:?}: {why}"));
        let text = text_file::read(path).map_err(refuse)?;
        let key = PublicKey::from_pem(text.as_bytes()).map_err(|why| refuse(why.to_string()))?;
        let trusted = TrustedKey { key, images: images.clone(), expires: *expires };
        match keys.iter().find(|other| other.key == key) {
            None => keys.push(trusted),
            Some(same) if *same == trusted => {}
            Some(_) => return Err(refuse("it is named twice, with different limits".to_owned())),
        }
    }
    Ok(keys)
}
