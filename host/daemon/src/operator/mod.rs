//! The commands that go straight to the state folder, and so work without a daemon.

pub mod doctor;
pub mod floors;
