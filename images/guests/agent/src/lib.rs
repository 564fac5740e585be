//! The guest agent's parts: what it and the host tell each other, and the server that runs further
//! processes and copies files. The host uses [`job`], [`protocol`], [`pack`] and [`unpack`]; an attested
//! guest's witness uses [`server`].

pub mod context;
pub mod job;
pub mod pack;
pub mod process;
pub mod protocol;
pub mod relay;
pub mod server;
pub mod system;
pub mod unpack;
pub mod user;
