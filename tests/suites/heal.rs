//! The healing engine under every fault, with the real binaries and no guest. A `blkio` client on
//! `rekindle blk` stands in for one.

#[path = "heal/bad_sectors.rs"]
mod bad_sectors;
#[path = "heal/disk_file.rs"]
mod disk_file;
#[path = "heal/fixture.rs"]
mod fixture;
#[path = "heal/frugality.rs"]
mod frugality;
#[path = "heal/healer.rs"]
mod healer;
#[path = "heal/kills.rs"]
mod kills;
#[path = "heal/mounts.rs"]
mod mounts;
#[path = "heal/no_room.rs"]
mod no_room;
#[path = "heal/origin.rs"]
mod origin;
#[path = "heal/overlay.rs"]
mod overlay;
#[path = "heal/overlay_damage.rs"]
mod overlay_damage;
#[path = "heal/overlay_release.rs"]
mod overlay_release;
#[path = "heal/ownership.rs"]
mod ownership;
#[path = "heal/profile.rs"]
mod profile;
#[path = "heal/retention.rs"]
mod retention;
#[path = "heal/sizes.rs"]
mod sizes;
#[path = "heal/state_folder.rs"]
mod state_folder;
#[path = "heal/stopped.rs"]
mod stopped;
