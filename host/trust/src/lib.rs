//! What a host trusts: keys, grouped in domains, and floors below which it does not go.

mod domain;
mod floors;

pub use domain::Domain;
pub use floors::{Floors, FloorsError, Subject};
