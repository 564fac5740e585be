//! What a guest is told of its processor: KVM's CPUID, changed by a template and then normalized.
//!
//! Only [`host_leaves`] asks the machine. The rest is data in and data out, so that it can be tested
//! on the tables of processors that are not at hand.

mod features;
mod flags;
mod host;
mod leaves;
mod normalize;
mod template;
#[cfg(test)]
mod tests;

pub use features::Features;
pub use host::{allow_extended_state, host_leaves, without_apic};
pub use normalize::for_vcpu;
pub use template::Template;
