//! One module for each target. `./dev fuzz` takes their names from the files here.

mod overlay;
mod release;
mod tree;
mod virtio;

use crate::Target;

pub const TARGETS: &[Target] = &[
    Target { name: "overlay", parsers: overlay::PARSERS },
    Target { name: "release", parsers: release::PARSERS },
    Target { name: "tree", parsers: tree::PARSERS },
    Target { name: "virtio", parsers: virtio::PARSERS },
];
