//! The origins as a source of blocks, for one job.

use std::time::Instant;

use super::block_source::{BlockSource, Supply, WantedBlock};
use crate::repairer::fetcher::{Content, Fetcher, Frame};
use crate::repairer::job::{Job, Role, Waiter};
use crate::repairer::nodes::Nodes;

pub(crate) struct OriginSource<'a> {
    pub(crate) now: Instant,
    pub(crate) job: &'a mut Job,
    pub(crate) fetcher: &'a mut Fetcher<Waiter>,
    pub(crate) nodes: &'a mut Nodes,
}

impl BlockSource for OriginSource<'_> {
    fn supply(&mut self, wanted: &WantedBlock) -> Result<Supply, String> {
        let Some(location) = wanted.location else { return Ok(Supply::Absent) };
        if let Some(dictionary) = self.nodes.missing_dictionary() {
            self.job.want(self.now, self.fetcher, dictionary, Role::Blocked)?;
            return Ok(Supply::NotReady);
        }
        let frame = Frame { location, content: Content::Block(wanted.digest) };
        let role = Role::Block(wanted.place.block.into());
        let queued = self.job.want(self.now, self.fetcher, frame, role);
        Ok(queued.map_or_else(Supply::Unavailable, |()| Supply::Fetching))
    }
}
