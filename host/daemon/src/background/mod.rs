//! The work that no client waits for: following channels, and healing releases ahead of their use.

mod retention;
mod staging;
mod watchlist;

pub(crate) use self::retention::Retention;
pub(crate) use self::staging::Staging;
pub(crate) use self::watchlist::Watchlist;
