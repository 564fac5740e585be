//! Names what went wrong with an exchange, and decides whether waiting may help.

use std::error::Error;
use std::{io, iter};

use super::timeouts::{READ_TIMEOUT, timed_out};
use super::tls;
use crate::FetchError;

pub(super) fn classify(error: reqwest::Error) -> FetchError {
    let error = error.without_url();
    if let Some(tls) = causes(&error).find_map(|cause| cause.downcast_ref()) {
        FetchError::lacks(tls::explain(tls))
    } else if error.is_timeout() {
        timed_out(READ_TIMEOUT)
    } else if error.is_connect() {
        FetchError::away(format!("cannot connect: {}", root_cause(&error)))
    } else if error.is_builder() {
        FetchError::lacks(format!("cannot make the request: {}", root_cause(&error)))
    } else if causes(&error).any(|cause| cause.downcast_ref().is_some_and(hyper::Error::is_parse)) {
        FetchError::lacks(format!("the reply is not HTTP: {}", root_cause(&error)))
    } else {
        FetchError::away(format!("the connection was cut: {}", root_cause(&error)))
    }
}

pub(crate) fn causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    iter::successors(Some(error), |&cause| {
        // The source of an `io::Error` skips the error that it wraps.
        match cause.downcast_ref::<io::Error>() {
            Some(wrapper) => wrapper.get_ref().map(|inner| inner as _),
            None => cause.source(),
        }
    })
}

pub(super) fn root_cause(error: &reqwest::Error) -> String {
    causes(error).last().map(ToString::to_string).unwrap_or_default()
}
