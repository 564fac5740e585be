//! One module for each target. `./dev fuzz` takes their names from the files here.

mod agent;
mod api;
mod attest;
mod boot;
mod container;
mod devices;
mod disk_image;
mod ext4;
mod http;
mod memory;
mod origin;
mod overlay;
mod patch;
mod pci;
mod protocol;
mod release;
mod settings;
mod tree;
mod virtio;

use crate::Target;

pub const TARGETS: &[Target] = &[
    Target { name: "agent", parsers: agent::PARSERS },
    Target { name: "api", parsers: api::PARSERS },
    Target { name: "attest", parsers: attest::PARSERS },
    Target { name: "boot", parsers: boot::PARSERS },
    Target { name: "container", parsers: container::PARSERS },
    Target { name: "devices", parsers: devices::PARSERS },
    Target { name: "disk_image", parsers: disk_image::PARSERS },
    Target { name: "ext4", parsers: ext4::PARSERS },
    Target { name: "http", parsers: http::PARSERS },
    Target { name: "memory", parsers: memory::PARSERS },
    Target { name: "origin", parsers: origin::PARSERS },
    Target { name: "overlay", parsers: overlay::PARSERS },
    Target { name: "patch", parsers: patch::PARSERS },
    Target { name: "pci", parsers: pci::PARSERS },
    Target { name: "protocol", parsers: protocol::PARSERS },
    Target { name: "release", parsers: release::PARSERS },
    Target { name: "settings", parsers: settings::PARSERS },
    Target { name: "tree", parsers: tree::PARSERS },
    Target { name: "virtio", parsers: virtio::PARSERS },
];
