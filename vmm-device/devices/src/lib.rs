//! Virtio devices and their transports. Nothing here knows KVM, and nothing trusts the guest.

pub mod block;
pub mod mmio;
pub mod vhost_user;
pub mod virtio;
