//! Temporary keys, as STS, the SSO portal and a `credential_process` write them.

use object_store::aws::AwsCredential;
use serde::Deserialize;

pub(super) const MAX_ANSWER: u64 = 64 << 10;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct IssuedKeys {
    #[serde(alias = "accessKeyId")]
    access_key_id: String,
    #[serde(alias = "secretAccessKey")]
    secret_access_key: String,
    #[serde(alias = "sessionToken")]
    session_token: Option<String>,
}

impl From<IssuedKeys> for AwsCredential {
    fn from(keys: IssuedKeys) -> Self {
        let token = keys.session_token.filter(|token| !token.is_empty());
        Self { key_id: keys.access_key_id, secret_key: keys.secret_access_key, token }
    }
}
