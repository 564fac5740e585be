//! Works out where keys come from, and which roles are then assumed with them. It reads files, and
//! asks no service and runs no program.
//!
//! A tenant's chain starts at keys that its own file holds. Any other start would use what is the
//! host's: its programs, its files or its identity.

use object_store::aws::AwsCredential;

use super::profiles::{Profiles, Settings};
use super::services::KeyService;
use super::sso::SsoRole;
use super::sts::Role;
use crate::Credentials;
use crate::credentials::variable;

/// It also ends profiles that name each other.
const MAX_ROLES: usize = 8;
const HOST_ONLY: [&str; 5] = [
    "credential_process",
    "credential_source",
    "sso_session",
    "sso_start_url",
    "web_identity_token_file",
];

pub(super) enum Source {
    Stored(AwsCredential),
    /// A command line.
    Process(String),
    Sso(SsoRole),
    Service(KeyService),
}

pub(super) struct Chain {
    pub source: Source,
    /// In the order in which they are assumed.
    pub roles: Vec<Role>,
}

impl Chain {
    /// `None` if requests go unsigned. Blocks.
    pub fn find(tenant: Option<&Credentials>) -> Result<Option<Self>, String> {
        let Some(tenant) = tenant else { return Self::own() };
        let Some(path) = &tenant.aws_credentials else { return Ok(None) };
        let name = tenant.aws_profile.as_deref().unwrap_or("default");
        let chain = Self::of_profile(&Profiles::in_file(path)?, name, true)?;
        chain.map(Some).ok_or_else(|| format!("{path:?} has no keys under [{name}]; add them"))
    }

    fn own() -> Result<Option<Self>, String> {
        let direct = |source| Self { source, roles: Vec::new() };
        let first = keys_in_variables()?.or(KeyService::web_identity().map(Source::Service));
        if let Some(source) = first {
            return Ok(Some(direct(source)));
        }
        let profiles = Profiles::own()?;
        let named = variable("AWS_PROFILE");
        if let Some(name) = named.as_ref().filter(|name| profiles.get(name).is_none()) {
            return Err(format!("there is no AWS profile {name:?}; correct AWS_PROFILE"));
        }
        let chain = Self::of_profile(&profiles, named.as_deref().unwrap_or("default"), false)?;
        let last = || KeyService::container().or_else(KeyService::instance).map(Source::Service);
        Ok(chain.or_else(|| last().map(direct)))
    }

    fn of_profile<'a>(
        profiles: &'a Profiles,
        mut name: &'a str,
        is_tenant: bool,
    ) -> Result<Option<Self>, String> {
        let mut roles = Vec::new();
        let source = loop {
            let refuse = |why: &str| format!("the AWS profile {name:?} {why}");
            let Some(profile) = profiles.get(name) else { break None };
            if let Some(key) = HOST_ONLY.iter().find(|key| is_tenant && profile.contains_key(**key))
            {
                return Err(refuse(&format!("uses {key}, which a tenant may not; give it keys")));
            }
            let stored = || keys_from(|key| profile.get(key).cloned());
            // A profile that is another's source gives its keys, even if it names a role too.
            if !roles.is_empty()
                && let Some(keys) = stored()?
            {
                break Some(keys);
            }
            let Some(role) = Role::of(profile).map_err(refuse)? else {
                let sso = SsoRole::of(profile, profiles).map_err(|why| refuse(&why))?;
                let process = profile.get("credential_process").cloned().map(Source::Process);
                break sso.map(Source::Sso).or(stored()?).or(process);
            };
            if let Some(token_file) = profile.get("web_identity_token_file").cloned() {
                break Some(Source::Service(KeyService::WebIdentity { token_file, role }));
            }
            if roles.len() == MAX_ROLES {
                return Err(refuse("is in a circle of source_profile, or more than 8 deep"));
            }
            roles.insert(0, role);
            match profile.get("source_profile") {
                Some(source) => name = source,
                None => break Some(credential_source(profile).map_err(|why| refuse(&why))?),
            }
        };
        match source {
            None if !roles.is_empty() => {
                Err(format!("the AWS profile {name:?} is a source_profile, and has no keys"))
            }
            source => Ok(source.map(|source| Self { source, roles })),
        }
    }
}

fn credential_source(profile: &Settings) -> Result<Source, String> {
    let name = profile.get("credential_source");
    let name = name.ok_or("has role_arn; add source_profile or credential_source")?;
    let source = match name.to_ascii_lowercase().as_str() {
        "environment" => keys_in_variables()?,
        "ecscontainer" => KeyService::container().map(Source::Service),
        "ec2instancemetadata" => KeyService::instance().map(Source::Service),
        _ => None,
    };
    source.ok_or_else(|| "has a credential_source that gives no keys here".to_owned())
}

fn keys_in_variables() -> Result<Option<Source>, String> {
    keys_from(|key| variable(&key.to_uppercase()))
}

fn keys_from(get: impl Fn(&str) -> Option<String>) -> Result<Option<Source>, String> {
    match (get("aws_access_key_id"), get("aws_secret_access_key")) {
        (Some(key_id), Some(secret_key)) => {
            let token = get("aws_session_token");
            Ok(Some(Source::Stored(AwsCredential { key_id, secret_key, token })))
        }
        (None, None) => Ok(None),
        _ => Err("an AWS access key needs both its id and its secret; give the other".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "
        [keys]\naws_access_key_id = A\naws_secret_access_key = a
        [half]\naws_access_key_id = B
        [first]\nrole_arn = 1\nsource_profile = keys
        [second]\nrole_arn = 2\nsource_profile = first
        [own]\nrole_arn = 3\nsource_profile = own\naws_access_key_id = C\naws_secret_access_key = c
        [circle]\nrole_arn = 4\nsource_profile = circle
        [orphan]\nrole_arn = 5\nsource_profile = absent
        [alone]\nrole_arn = 6
        [program]\ncredential_process = run
        [by-program]\nrole_arn = 7\nsource_profile = program
        [by-host]\nrole_arn = 8\ncredential_source = Environment
        [by-file]\nrole_arn = 9\nweb_identity_token_file = token
        [by-login]\nsso_session = corp";

    fn describe(name: &str, is_tenant: bool) -> Result<String, String> {
        let mut profiles = Profiles::default();
        profiles.add(FILE);
        let Chain { source, roles } = Chain::of_profile(&profiles, name, is_tenant)?.unwrap();
        let (Source::Stored(AwsCredential { key_id: start, .. }) | Source::Process(start)) = source
        else {
            panic!("{name} starts at a service");
        };
        Ok(roles.iter().fold(start, |text, role| format!("{text} {}", role.arn)))
    }

    #[test]
    fn roles_are_assumed_from_the_source_outwards() {
        for (name, chain) in
            [("keys", "A"), ("second", "A 1 2"), ("own", "C 3"), ("by-program", "run 7")]
        {
            assert_eq!(describe(name, false).as_deref(), Ok(chain));
        }
        for (name, words) in
            [("half", "both"), ("circle", "circle"), ("orphan", "no keys"), ("alone", "add source")]
        {
            assert!(describe(name, false).unwrap_err().contains(words), "{name}");
        }
    }

    #[test]
    fn a_tenant_gets_nothing_that_is_the_host_s() {
        assert_eq!(describe("second", true).as_deref(), Ok("A 1 2"));
        for name in ["program", "by-program", "by-host", "by-file", "by-login"] {
            assert!(describe(name, true).unwrap_err().contains("a tenant may not"), "{name}");
        }
    }
}
