//! Virtio devices and their transports. Nothing here knows KVM, and nothing trusts the guest.

pub mod balloon;
pub mod block;
pub mod counters;
pub mod entropy;
pub mod keyboard;
pub mod limiter;
pub mod memory;
pub mod memory_hotplug;
pub mod mmds;
pub mod net;
pub mod pmem;
pub mod queue;
pub mod service;
pub mod tpm;
pub mod transport;
pub mod vhost_user;
pub mod virtio;
pub mod vsock;
pub mod written;

use rekindle_disk::lock;
