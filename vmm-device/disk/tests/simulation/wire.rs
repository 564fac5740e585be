//! The connection between a client and the daemon.

use std::collections::{BTreeMap, VecDeque};

use rekindle_disk::protocol::{ClientMessage, Request, RequestId, Response};

/// What is on its way in each direction, and what has no answer yet.
#[derive(Default)]
pub struct Wire {
    pub up: VecDeque<ClientMessage>,
    pub down: VecDeque<(RequestId, Response)>,
    open: BTreeMap<RequestId, Request>,
}

impl Wire {
    pub fn send(&mut self, outbox: &mut Vec<ClientMessage>) {
        for outgoing in outbox.drain(..) {
            match outgoing {
                ClientMessage::Request(request_id, repair_request) => {
                    assert!(self.open.insert(request_id, repair_request).is_none())
                }
                ClientMessage::Cancel(request_id) => drop(self.open.remove(&request_id)),
            }
            self.up.push_back(outgoing);
        }
    }

    pub fn receive(&mut self) -> Option<(RequestId, Response)> {
        let (request_id, response) =
            self.down.pop_front().filter(|(request_id, _)| self.open.contains_key(request_id))?;
        if response.is_final() {
            self.open.remove(&request_id);
        }
        Some((request_id, response))
    }

    pub fn reconnect(&mut self) {
        self.down.clear();
        self.up = self
            .open
            .iter()
            .map(|(&request_id, &repair_request)| {
                ClientMessage::Request(request_id, repair_request)
            })
            .collect();
    }
}
