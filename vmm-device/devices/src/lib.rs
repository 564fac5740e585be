//! Virtio devices and their transports. Nothing here knows KVM, and nothing trusts the guest.

pub mod virtio;
