//! The address of an origin or a repository: a folder, or a URL.

/// In lower case. `None` for a folder.
pub(crate) fn scheme(address: &str) -> Option<String> {
    let (scheme, _) = address.split_once("://")?;
    let valid = scheme.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-".contains(&byte));
    valid.then(|| scheme.to_ascii_lowercase())
}

/// Drops whatever may be a credential from a URL that need not be valid.
pub(crate) fn redact(address: &str) -> String {
    let Some((scheme, rest)) = address.split_once("://") else { return address.to_owned() };
    let query = rest.find('?').unwrap_or(rest.len());
    let host = rest.rfind('@').map_or(0, |at| at + 1);
    format!("{scheme}://{}", rest.get(host..query).unwrap_or("..."))
}
