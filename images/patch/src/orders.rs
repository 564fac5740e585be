//! What the monitor and the guest's agent tell each other, through the guest's module.
//!
//! Orders say how things should be and not what to do, so an agent may start or restart at any time.

use serde::{Deserialize, Serialize};

use crate::{Error, Patch};

const MAGIC: &[u8] = b"rekindle-orders\x01";
/// The most that a report's message keeps.
pub const MAX_MESSAGE: usize = 400;

/// An agent below this knows neither [`Order::replaces`] nor indirect functions.
pub const REVISION: u32 = 1;

/// The SHA-256 of a patch's file.
pub type PatchId = [u8; 32];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Order {
    pub id: PatchId,
    /// Rises whenever this order changes.
    pub generation: u64,
    /// Otherwise it is to be taken out.
    pub is_wanted: bool,
    pub patch: Patch,
    /// The version before it, which goes in the same step.
    #[serde(default)]
    pub replaces: Option<(PatchId, Patch)>,
    /// The module patches each new process, so the agent need not watch for them.
    #[serde(default)]
    pub is_preloaded: bool,
}

/// Sent when an order has been carried out, and whenever the outcome changes later.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub id: PatchId,
    pub generation: u64,
    /// Those that have the patch now.
    pub processes: u32,
    pub error: Option<String>,
    /// Of the agent, which is part of an image and so may be older than the monitor.
    #[serde(default)]
    pub revision: u32,
}

pub fn encode(orders: &[Order]) -> Vec<u8> {
    [MAGIC, &serde_json::to_vec(orders).expect("it has no map")].concat()
}

pub fn decode(bytes: &[u8]) -> Result<Vec<Order>, Error> {
    let unknown = || Error::Malformed("the orders are of an unknown version".to_owned());
    let json = bytes.strip_prefix(MAGIC).ok_or_else(unknown)?;
    serde_json::from_slice(json).map_err(|why| Error::Malformed(why.to_string()))
}

impl Report {
    /// An agent's first. It answers no order.
    pub fn greeting() -> Self {
        Self { id: [0; 32], generation: 0, processes: 0, error: None, revision: REVISION }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(&self.clone().tidy()).expect("it has no map")
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok().map(Self::tidy)
    }

    /// The message goes from a guest to an operator's terminal.
    fn tidy(self) -> Self {
        let plain = |c: char| if c.is_ascii_graphic() { c } else { ' ' };
        let error = self.error.map(|text| text.chars().take(MAX_MESSAGE).map(plain).collect());
        Self { error, ..self }
    }
}
