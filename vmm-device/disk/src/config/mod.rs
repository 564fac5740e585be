//! What operators say about a verified drive, and the units and files that they say it in.

pub mod text_file;

mod image_spec;
mod state_dir;
mod units;

pub use image_spec::{HealMode, ImageSpec, absolute_origin};
pub use state_dir::{SOCKET_NAME, default_socket, default_state_dir};
pub use units::{ByteSize, Period};
