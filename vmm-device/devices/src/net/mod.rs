//! The network device: moves frames between the guest and a tap, with checksum and segmentation
//! offloads both ways.
//!
//! A frame is copied out of the guest's reach before it is looked at, so one that is addressed to
//! the metadata service can never reach the tap.

mod socket;
mod tap;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use serde_json::{Value, json};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;

pub use socket::PacketSocket;
pub use tap::Tap;

use crate::counters::Latency;
use crate::limiter::{Limiter, Limits};
use crate::mmds::Endpoint;
use crate::queue::{Broken, Buffer, Queues};
use crate::service::{NextTurn, Service, TURN, sooner};
use crate::virtio::has_feature;

const RX: usize = 0;
const TX: usize = 1;
pub const HEADER_BYTES: usize = 12;
const BUFFER_COUNT_AT: usize = 10;
const ETHERNET_BYTES: usize = 14;
/// The largest IP packet, behind an Ethernet header with a VLAN tag.
pub const MAX_FRAME_BYTES: usize = HEADER_BYTES + ETHERNET_BYTES + 4 + 65_535;
const FULL_WIRE_RETRY: Duration = Duration::from_millis(1);

crate::counters!(Counters {
    cfg_fails,
    mac_address_updates,
    no_rx_avail_buffer,
    rx_rate_limiter_throttled,
    rx_bytes_count,
    rx_packets_count,
    rx_count,
    /// Frames too large for the guest's buffers.
    rx_fails,
    tap_read_fails,
    tap_write_fails,
    tap_write_agg: Latency,
    tx_bytes_count,
    tx_packets_count,
    tx_count,
    tx_malformed_frames,
    tx_rate_limiter_throttled,
    tx_spoofed_mac_count,
});

/// A descriptor that does not block, and reads and writes one frame at a time, header first.
pub trait Wire: AsFd + Send + Sync {
    /// Lets frames through that only a driver with these features understands.
    fn set_offloads(&self, features: u64) -> io::Result<()>;

    /// Whether the guest waits while it is full. If not, the frame is lost, as on a real wire.
    fn is_lossless(&self) -> bool {
        false
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    pub mac: Option<[u8; 6]>,
    pub mtu: Option<u16>,
    pub rx_limits: Option<Limits>,
    pub tx_limits: Option<Limits>,
}

pub struct Net {
    wire: Arc<dyn Wire>,
    settings: Settings,
    /// One that the guest has written, as only legacy drivers do. Firecracker takes it from any.
    own_mac: Option<[u8; 6]>,
    metadata: Option<Endpoint>,
    merges_buffers: bool,
    /// Its first `waiting` bytes are a frame that the guest has had no room for.
    incoming: Vec<u8>,
    waiting: usize,
    /// Taken for that frame, and too few so far.
    lent: VecDeque<Buffer>,
    /// Its first `unsent` bytes are a frame that the wire has had no room for.
    outgoing: Vec<u8>,
    unsent: usize,
    pub rx_limiter: Limiter,
    pub tx_limiter: Limiter,
    pub counters: Arc<Counters>,
}

impl Net {
    pub fn new(wire: Arc<dyn Wire>, settings: Settings, metadata: Option<Endpoint>) -> Self {
        Self {
            wire,
            settings,
            own_mac: None,
            metadata,
            merges_buffers: false,
            incoming: vec![0; MAX_FRAME_BYTES],
            waiting: 0,
            lent: VecDeque::new(),
            outgoing: vec![0; MAX_FRAME_BYTES],
            unsent: 0,
            rx_limiter: Limiter::new(settings.rx_limits),
            tx_limiter: Limiter::new(settings.tx_limits),
            counters: Arc::default(),
        }
    }

    fn mac(&self) -> Option<[u8; 6]> {
        self.own_mac.or(self.settings.mac)
    }

    fn transmit(&mut self, queues: &mut Queues, now: Instant) -> Result<NextTurn, Broken> {
        for _ in 0..TURN {
            if self.unsent > 0 && !self.write_wire() {
                return Ok(Some(now + FULL_WIRE_RETRY));
            }
            if let Some(later) = self.tx_limiter.blocked_until(now) {
                self.counters.tx_rate_limiter_throttled.add(1);
                return Ok(Some(later));
            }
            let Some(buffer) = queues.take(TX)? else { return Ok(None) };
            let len = buffer.given();
            if (HEADER_BYTES + ETHERNET_BYTES..=MAX_FRAME_BYTES).contains(&len) {
                queues.read(&buffer, 0, &mut self.outgoing[..len])?;
                self.send(len, now);
            } else {
                self.counters.tx_malformed_frames.add(1);
            }
            queues.answer(TX, buffer, &[])?;
        }
        Ok(Some(now))
    }

    fn send(&mut self, len: usize, now: Instant) {
        let frame = &self.outgoing[HEADER_BYTES..len];
        if self.metadata.as_mut().is_some_and(|metadata| metadata.intercept(frame, now)) {
            return;
        }
        if self.mac().is_some_and(|mac| frame[6..12] != mac) {
            self.counters.tx_spoofed_mac_count.add(1);
        }
        self.tx_limiter.charge(len as u64);
        self.unsent = len;
        self.write_wire();
    }

    /// False if the frame has to wait.
    fn write_wire(&mut self) -> bool {
        let began = Instant::now();
        match rustix::io::write(&self.wire, &self.outgoing[..self.unsent]) {
            Err(Errno::AGAIN) if self.wire.is_lossless() => return false,
            Err(_) => self.counters.tap_write_fails.add(1),
            Ok(_) => {
                self.counters.tap_write_agg.record(began.elapsed());
                self.counters.tx_bytes_count.add(self.unsent as u64);
                self.counters.tx_packets_count.add(1);
                self.counters.tx_count.add(1);
            }
        }
        self.unsent = 0;
        true
    }

    fn receive(&mut self, queues: &mut Queues, now: Instant) -> Result<NextTurn, Broken> {
        for _ in 0..TURN {
            if self.waiting == 0 {
                if let Some(frame) = self.metadata.as_mut().and_then(|m| m.next_frame(now)) {
                    self.waiting = HEADER_BYTES + frame.len();
                    self.incoming[..HEADER_BYTES].fill(0);
                    self.incoming[HEADER_BYTES..self.waiting].copy_from_slice(&frame);
                } else {
                    let timer = self.metadata.as_mut().and_then(|metadata| metadata.wake(now));
                    if let Some(later) = self.rx_limiter.blocked_until(now) {
                        self.counters.rx_rate_limiter_throttled.add(1);
                        return Ok(sooner(timer, Some(later)));
                    }
                    if !self.read_wire() {
                        return Ok(timer);
                    }
                }
            }
            if !self.deliver(queues)? {
                self.counters.no_rx_avail_buffer.add(1);
                return Ok(None);
            }
        }
        Ok(Some(now))
    }

    fn read_wire(&mut self) -> bool {
        match rustix::io::read(&self.wire, &mut self.incoming[..]) {
            // A tap gives the length of the whole frame, even if it has cut it.
            Ok(len @ HEADER_BYTES..) => self.waiting = len.min(MAX_FRAME_BYTES),
            Err(Errno::AGAIN) => return false,
            _ => {
                self.counters.tap_read_fails.add(1);
                return false;
            }
        }
        self.rx_limiter.charge(self.waiting as u64);
        true
    }

    /// False if the frame has to wait for more buffers.
    fn deliver(&mut self, queues: &mut Queues) -> Result<bool, Broken> {
        let most = if self.merges_buffers { queues.size(RX).max(1) } else { 1 };
        let mut count = 0;
        let mut room = 0;
        while room < self.waiting {
            if count == most {
                self.counters.rx_fails.add(1);
                self.waiting = 0;
                return Ok(true);
            }
            if count == self.lent.len() {
                let Some(buffer) = queues.take(RX)? else { return Ok(false) };
                self.lent.push_back(buffer);
            }
            room += self.lent[count].room();
            count += 1;
        }
        let frame = &mut self.incoming[..std::mem::take(&mut self.waiting)];
        frame[BUFFER_COUNT_AT..HEADER_BYTES].copy_from_slice(&(count as u16).to_le_bytes());
        queues.scatter(RX, self.lent.drain(..count), frame)?;
        self.counters.rx_bytes_count.add(frame.len() as u64);
        self.counters.rx_packets_count.add(1);
        self.counters.rx_count.add(1);
        Ok(true)
    }
}

impl Service for Net {
    fn device_type(&self) -> u32 {
        VIRTIO_ID_NET
    }

    fn features(&self) -> u64 {
        let always = [
            VIRTIO_NET_F_CSUM,
            VIRTIO_NET_F_GUEST_CSUM,
            VIRTIO_NET_F_GUEST_TSO4,
            VIRTIO_NET_F_GUEST_TSO6,
            VIRTIO_NET_F_GUEST_UFO,
            VIRTIO_NET_F_HOST_TSO4,
            VIRTIO_NET_F_HOST_TSO6,
            VIRTIO_NET_F_HOST_UFO,
            VIRTIO_NET_F_MRG_RXBUF,
        ];
        let mac = self.settings.mac.map(|_| VIRTIO_NET_F_MAC);
        let mtu = self.settings.mtu.map(|_| VIRTIO_NET_F_MTU);
        always.into_iter().chain(mac).chain(mtu).fold(0, |features, bit| features | 1 << bit)
    }

    fn queue_sizes(&self) -> Vec<u16> {
        vec![256; 2]
    }

    /// Between the two lie a link status and a count of queues, which are not on offer.
    fn config_space(&self) -> Vec<u8> {
        let mac = self.mac().unwrap_or_default();
        let mtu = self.settings.mtu.unwrap_or(0);
        [&mac[..], &[0; 4], &mtu.to_le_bytes()].concat()
    }

    fn write_config(&mut self, offset: u64, data: &[u8]) {
        let mut mac = self.mac().unwrap_or_default();
        let part = mac.get_mut(offset as usize..).and_then(|rest| rest.get_mut(..data.len()));
        let Some(part) = part else { return self.counters.cfg_fails.add(1) };
        part.copy_from_slice(data);
        self.own_mac = Some(mac);
        self.counters.mac_address_updates.add(1);
    }

    fn save(&self) -> Value {
        json!(self.own_mac)
    }

    fn restore(&mut self, saved: Value) -> serde_json::Result<()> {
        serde_json::from_value(saved).map(|mac| self.own_mac = mac)
    }

    fn wake_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.wire.as_fd())
    }

    fn start(&mut self, features: u64) {
        self.merges_buffers = has_feature(features, VIRTIO_NET_F_MRG_RXBUF);
        if self.wire.set_offloads(features).is_err() {
            self.counters.cfg_fails.add(1);
        }
    }

    fn reset(&mut self) {
        self.waiting = 0;
        self.unsent = 0;
        self.lent.clear();
    }

    fn serve(&mut self, queues: &mut Queues, now: Instant) -> Result<NextTurn, Broken> {
        Ok(sooner(self.transmit(queues, now)?, self.receive(queues, now)?))
    }
}
