//! Tells a restored guest that its streams are gone.
//!
//! Its driver answers by resetting every stream that it has, so no new one may start until then. It
//! shows that it is done by offering the event's buffer again.

use crate::queue::{Broken, Queues};

const QUEUE: usize = 2;
const TRANSPORT_RESET: [u8; 4] = 0_u32.to_le_bytes();

#[derive(Default)]
pub enum Events {
    #[default]
    Quiet,
    ResetOwed,
    ResetSent,
}

impl Events {
    /// Whether the guest may be sent packets.
    pub fn advance(&mut self, queues: &mut Queues) -> Result<bool, Broken> {
        if let Self::ResetOwed = self {
            // A driver that offers no buffer cannot be told.
            *self = Self::Quiet;
            if let Some(first) = queues.take(QUEUE)? {
                // The others stay taken, so that the next one is the driver's answer.
                while queues.take(QUEUE)?.is_some() {}
                queues.answer(QUEUE, first, &TRANSPORT_RESET)?;
                *self = Self::ResetSent;
            }
        }
        if matches!(self, Self::ResetSent) && queues.take(QUEUE)?.is_some() {
            *self = Self::Quiet;
        }
        Ok(!matches!(self, Self::ResetSent))
    }
}
