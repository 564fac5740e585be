//! How much memory this process may still take: the host's, or its cgroup's if that is less.

use std::fs;
use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    pub total: u64,
    /// What is free, or held by the page cache.
    pub available: u64,
}

/// Where a version of cgroups keeps its figures.
struct Hierarchy {
    controller: &'static str,
    root: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    page_cache: [&'static str; 2],
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        controller: "",
        root: "sys/fs/cgroup",
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        page_cache: ["active_file", "inactive_file"],
    },
    Hierarchy {
        controller: "memory",
        root: "sys/fs/cgroup/memory",
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        page_cache: ["total_active_file", "total_inactive_file"],
    },
];

impl Memory {
    /// A host that gives no figures has none.
    pub fn measure() -> Self {
        Self::under(Path::new("/"))
    }

    fn under(root: &Path) -> Self {
        let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
        let host = read(&root.join("proc/meminfo"));
        let [total, available] = ["MemTotal:", "MemAvailable:"].map(|it| field(&host, it) << 10);
        let mut memory = Self { total, available };
        for line in read(&root.join("proc/self/cgroup")).lines() {
            let [_, controllers, own] = Vec::from_iter(line.splitn(3, ':'))[..] else { continue };
            let is_it = |it: &&Hierarchy| controllers.split(',').any(|name| name == it.controller);
            let Some(hierarchy) = HIERARCHIES.iter().find(is_it) else { continue };
            for group in Path::new(own.trim_start_matches('/')).ancestors() {
                let folder = root.join(hierarchy.root).join(group);
                let number = |name: &&str| read(&folder.join(name)).trim().parse::<u64>().ok();
                let limit = hierarchy.limits.iter().filter_map(number).min();
                let Some(limit) = limit.filter(|limit| *limit < total) else { continue };
                let stat = read(&folder.join("memory.stat"));
                let cached = hierarchy.page_cache.iter().map(|name| field(&stat, name)).sum();
                let taken = number(&hierarchy.usage).unwrap_or(0).saturating_sub(cached);
                memory.total = memory.total.min(limit);
                memory.available = memory.available.min(limit.saturating_sub(taken));
            }
        }
        memory
    }
}

/// The number that follows `name`.
fn field(text: &str, name: &str) -> u64 {
    let mut words = text.split_whitespace().skip_while(|word| *word != name);
    words.nth(1).and_then(|number| number.parse().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_of_the_host_and_the_cgroups_counts() {
        let root = tempfile::tempdir().unwrap();
        let with = |files: &[(&str, &str)]| {
            for (path, text) in files {
                let path = root.path().join(path);
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, text).unwrap();
            }
            let Memory { total, available } = Memory::under(root.path());
            [total, available]
        };
        assert_eq!(with(&[]), [0, 0]);
        let host = "MemTotal: 8 kB\nMemFree: 1 kB\nMemAvailable: 4 kB\n";
        assert_eq!(with(&[("proc/meminfo", host)]), [8192, 4096]);
        let second = [
            ("proc/self/cgroup", "4:memory:/old\n0::/slice/unit\n"),
            ("sys/fs/cgroup/slice/unit/memory.max", "max\n"),
            ("sys/fs/cgroup/slice/memory.high", "5000\n"),
            ("sys/fs/cgroup/slice/memory.current", "4000\n"),
            ("sys/fs/cgroup/slice/memory.stat", "inactive_file 200\nactive_file 100\n"),
        ];
        assert_eq!(with(&second), [5000, 1300]);
        let first = [
            ("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "900\n"),
            ("sys/fs/cgroup/memory/old/memory.usage_in_bytes", "800\n"),
        ];
        assert_eq!(with(&first), [900, 100]);
        let real = Memory::measure();
        assert!(0 < real.available && real.available <= real.total);
    }
}
