//! The connection between a client and the daemon.

use std::collections::{BTreeMap, VecDeque};

use rekindle_disk::{Answer, Ask, Outgoing, Ticket};

/// What is on its way in each direction, and what has no answer yet.
#[derive(Default)]
pub struct Wire {
    pub up: VecDeque<Outgoing>,
    pub down: VecDeque<(Ticket, Answer)>,
    open: BTreeMap<Ticket, Ask>,
}

impl Wire {
    pub fn send(&mut self, outbox: &mut Vec<Outgoing>) {
        for outgoing in outbox.drain(..) {
            match outgoing {
                Outgoing::Ask(ticket, ask) => assert!(self.open.insert(ticket, ask).is_none()),
                Outgoing::Cancel(ticket) => drop(self.open.remove(&ticket)),
            }
            self.up.push_back(outgoing);
        }
    }

    pub fn receive(&mut self) -> Option<(Ticket, Answer)> {
        let (ticket, answer) =
            self.down.pop_front().filter(|(ticket, _)| self.open.contains_key(ticket))?;
        if answer.is_final() {
            self.open.remove(&ticket);
        }
        Some((ticket, answer))
    }

    pub fn reconnect(&mut self) {
        self.down.clear();
        self.up = self.open.iter().map(|(&ticket, &ask)| Outgoing::Ask(ticket, ask)).collect();
    }
}
