//! Origins behind links of a given rate, which their connections share in turns.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rekindle_disk::congestion::OriginLink;
use rekindle_disk::repairer::{Fetch, FetchFailure, FetchId};

use super::node::Node;

const PIECE: u64 = 1400;
/// As the HTTP client has it.
const SILENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manner {
    Sound,
    Down,
    /// 401, 403 or 404.
    Refusing,
    /// It answers everything with a page of its own.
    Portal,
    /// Each connection is cut after so many bytes.
    Cutting(u64),
}

struct Reply {
    node: usize,
    fetch: Fetch,
    /// When its first byte can come.
    ready_at: Instant,
    last_heard: Instant,
    sent: u64,
}

pub struct Origin {
    pub link: OriginLink,
    pub manner: Manner,
    /// In bytes a second.
    pub rate: u64,
    pub round_trip: Duration,
    pub requests: u64,
    pub sent: u64,
    replies: VecDeque<Reply>,
    /// In millionths of a byte.
    credit: u64,
}

impl Origin {
    pub fn new(rate: u64, round_trip: Duration) -> Self {
        Self {
            link: OriginLink::default(),
            manner: Manner::Sound,
            rate,
            round_trip,
            requests: 0,
            sent: 0,
            replies: VecDeque::new(),
            credit: 0,
        }
    }

    pub fn request(&mut self, now: Instant, node: usize, fetch: Fetch) {
        self.requests += 1;
        let ready_at = now + self.round_trip;
        self.replies.push_back(Reply { node, fetch, ready_at, last_heard: now, sent: 0 });
    }

    pub fn cancel(&mut self, node: usize, id: FetchId) {
        self.replies.retain(|reply| (reply.node, reply.fetch.id) != (node, id));
    }

    /// Lets `time` pass.
    pub fn carry(&mut self, now: Instant, time: Duration, nodes: &mut [Node]) {
        let earned = self.rate * time.as_micros() as u64;
        self.credit = (self.credit + earned).min(earned + PIECE * 1_000_000);
        let mut waiting = VecDeque::new();
        let mut passed_over = VecDeque::new();
        while let Some(mut reply) = self.replies.pop_front() {
            let node = &mut nodes[reply.node];
            let range = &reply.fetch.range;
            let start = range.start + reply.sent;
            let size = PIECE.min(range.end - start).min(self.rate);
            let away = |why: &str| {
                Err(FetchFailure::Unreachable { reason: why.to_owned(), retry_after: None })
            };
            let outcome = match self.manner {
                _ if now < reply.ready_at => {
                    waiting.push_back(reply);
                    continue;
                }
                _ if now > reply.last_heard + SILENCE => away("no answer"),
                Manner::Down => away("cannot connect"),
                Manner::Cutting(most) if reply.sent >= most => away("the connection was cut"),
                Manner::Refusing if reply.sent == 0 => {
                    Err(FetchFailure::Refused { reason: "403".to_owned() })
                }
                Manner::Portal if reply.sent == 0 => {
                    node.receive(
                        now,
                        reply.fetch.id,
                        &vec![b'<'; (range.end - start).min(5000) as usize],
                    );
                    Ok(())
                }
                _ if self.credit < size * 1_000_000 => {
                    passed_over.push_back(reply);
                    continue;
                }
                _ => {
                    let pack = &node.release.files[&reply.fetch.pack];
                    node.receive(now, reply.fetch.id, &pack[start as usize..][..size as usize]);
                    self.credit -= size * 1_000_000;
                    self.sent += size;
                    reply.sent += size;
                    reply.last_heard = now;
                    if start + size < range.end {
                        self.replies.push_back(reply);
                        continue;
                    }
                    Ok(())
                }
            };
            node.end(now, reply.fetch.id, outcome);
        }
        self.replies = passed_over.into_iter().chain(waiting).collect();
    }
}
