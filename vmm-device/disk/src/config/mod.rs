//! What operators say about a verified drive, and the units and files that they say it in.

pub mod text_file;

mod image_spec;
mod paths;
mod state_dir;
mod units;

pub use image_spec::{HealMode, ImageSpec};
pub use paths::{absolute_origin, resolve_origin, resolve_path};
pub use state_dir::{SOCKET_NAME, default_socket, default_state_dir};
pub use units::{ByteSize, Period};
