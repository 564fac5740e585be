//! The trust domains of the configuration, each with the origins and credentials that go with it.

use std::path::PathBuf;

use rekindle_format::PublicKey;
use rekindle_proto::{OriginStatus, Refusal, text_file};
use rekindle_repo::OriginOptions;
use rekindle_trust::Domain;

use crate::Config;
use crate::origins::{Origins, Source};

/// One named domain, or all the keys that are in none.
pub(crate) struct Tenant {
    pub(crate) name: Option<String>,
    pub(crate) domains: Vec<Domain>,
    addresses: Vec<String>,
    origins: Origins,
}

impl Tenant {
    /// The tenant's own origins, unless `addresses` names others.
    pub(crate) fn sources(&self, addresses: &[String]) -> Result<Vec<Source>, Refusal> {
        self.origins.get(if addresses.is_empty() { &self.addresses } else { addresses })
    }
}

pub(crate) struct Tenants(Vec<Tenant>);

impl Tenants {
    pub(crate) fn new(config: &Config) -> Result<Self, Refusal> {
        let mut tenants = Vec::new();
        if !config.trust.is_empty() {
            tenants.push(Tenant {
                name: None,
                domains: read_keys(&config.trust)?.into_iter().map(Domain::of_key).collect(),
                addresses: config.origins.clone(),
                origins: Origins::new(OriginOptions {
                    ca_certs: config.ca_certs.clone(),
                    credentials: None,
                }),
            });
        }
        for (name, domain) in &config.domains {
            let credentials = Some(domain.credentials.clone());
            tenants.push(Tenant {
                name: Some(name.clone()),
                domains: vec![
                    Domain::named(name, read_keys(&domain.trust)?).map_err(Refusal::failed)?,
                ],
                addresses: domain.origins.clone(),
                origins: Origins::new(OriginOptions {
                    ca_certs: domain.ca_certs.clone(),
                    credentials,
                }),
            });
        }
        if tenants.is_empty() {
            let advice = "name a public key with --trust, or with `trust` in the configuration";
            return Err(Refusal::failed(format!("no key is trusted; {advice}")));
        }
        tenants.iter().try_for_each(|tenant| tenant.sources(&[]).map(drop))?;
        Ok(Self(tenants))
    }

    pub(crate) fn all(&self) -> &[Tenant] {
        &self.0
    }

    /// The domains that a request means, and their tenant. A name is never looked for in more than
    /// one tenant, or one could stand in for another's image.
    pub(crate) fn find(&self, domain: Option<&str>) -> Result<(&Tenant, Vec<Domain>), Refusal> {
        let Some(name) = domain else {
            let only = self.0.first().filter(|first| first.name.is_none() || self.0.len() == 1);
            let why = "the host has several trust domains; name one with --domain, or `domain` in the drive";
            return only
                .map(|tenant| (tenant, tenant.domains.clone()))
                .ok_or_else(|| Refusal::failed(why));
        };
        let found = self.0.iter().find_map(|tenant| {
            Some((
                tenant,
                vec![tenant.domains.iter().find(|domain| domain.name() == name)?.clone()],
            ))
        });
        found.ok_or_else(|| Refusal::trust(format!("the host has no trust domain {name:?}")))
    }

    pub(crate) fn origin_status(&self) -> Vec<OriginStatus> {
        let of = |tenant: &Tenant| {
            let domain = tenant.name.clone();
            tenant
                .origins
                .status()
                .into_iter()
                .map(move |status| OriginStatus { domain: domain.clone(), ..status })
        };
        self.0.iter().flat_map(of).collect()
    }
}

fn read_keys(paths: &[PathBuf]) -> Result<Vec<PublicKey>, Refusal> {
    let read = |path: &PathBuf| {
        text_file::read(path)
            .and_then(|text| PublicKey::from_pem(text.as_bytes()).map_err(|why| why.to_string()))
            .map_err(|why| Refusal::failed(format!("cannot use the key {path:?}: {why}")))
    };
    paths.iter().map(read).collect()
}
