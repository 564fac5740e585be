//! Why bytes or names were refused.

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error("malformed {what}: {why}")]
    Malformed { what: &'static str, why: String },
    #[error("this {what} needs a newer Rekindle: it uses {feature}")]
    Unsupported { what: &'static str, feature: String },
    #[error("{text:?} is not a valid {what}: {rule}")]
    Name { what: &'static str, text: String, rule: &'static str },
    #[error("an image holds from 1 byte to 1 TiB, and this one has {0} bytes")]
    Size(u64),
    #[error("the {0} does not match its signed digest")]
    Mismatch(&'static str),
    #[error("the {what} is not signed by a trusted key (it names {signers})")]
    Untrusted { what: &'static str, signers: String },
    #[error("the signature of the {0} does not match: it was changed after it was signed")]
    BadSignature(&'static str),
}

impl FormatError {
    pub fn malformed(what: &'static str, why: impl ToString) -> Self {
        Self::Malformed { what, why: why.to_string() }
    }
}
