//! An entry of the Boot Loader Specification, as systemd-boot and Fedora's GRUB read them.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

/// Its paths are absolute, from the root of the entry's file system.
#[derive(Default)]
pub(crate) struct LoaderEntry {
    pub kernel: String,
    /// The last one, since those before it are the processor's microcode.
    pub initrd: Option<String>,
    pub options: Option<String>,
}

impl LoaderEntry {
    /// `None` if it names no Linux kernel. Words that are GRUB's variables are left out.
    pub fn parse<'a>(lines: impl Iterator<Item = &'a str>) -> Option<Self> {
        let absolute = |path: &str| format!("/{}", path.trim_start_matches('/'));
        let mut entry = Self::default();
        let mut options = Vec::new();
        for line in lines {
            let mut words = line.split_whitespace().filter(|word| !word.starts_with('$'));
            match words.next() {
                Some("linux") => entry.kernel = absolute(words.next()?),
                Some("initrd") => entry.initrd = words.next_back().map(absolute).or(entry.initrd),
                Some("options") => options.extend(words),
                _ => {}
            }
        }
        entry.options = Some(options.join(" ")).filter(|line| !line.is_empty());
        Some(entry).filter(|entry| !entry.kernel.is_empty())
    }
}
