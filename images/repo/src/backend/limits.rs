//! The most that is read from a server at once.

use rekindle_format::MAX_SIGNED_SIZE;

/// Of any file but a pack. One more than a valid one has, so that its parser names the fault.
pub(crate) const MAX_FILE_SIZE: u64 = MAX_SIGNED_SIZE as u64 + 1;
pub(crate) const MAX_PAGE_SIZE: u64 = 8 << 20;

/// A part of a server's listing.
#[derive(Default)]
pub(crate) struct ListingPage {
    pub names: Vec<String>,
    /// What to ask for next, unless this is the last page.
    pub next: Option<String>,
}
