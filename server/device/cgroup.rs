//! How much more memory the cgroups that this process is in allow it.
//!
//! Page cache counts as free: the kernel reclaims it, and where it holds the model file the plan charges for those
//! bytes as weights. (sysinfo's cgroup figures count it as used, which is why the files are read here.)

use std::collections::VecDeque;
use std::fs;
use std::path::{Component, Path, PathBuf};

use procfs_core::process::{MountInfo, MountInfos};
use procfs_core::{FromRead, ProcessCGroups};

/// How many cgroups are looked through for this process.
const MAX_SEARCHED: usize = 20_000;

/// The process is in a memory cgroup that its mounts do not show.
#[derive(Debug, PartialEq)]
pub(super) struct HiddenCgroup;

/// The names that one version of cgroups uses.
struct Controller {
    limits: &'static [&'static str],
    usage: &'static str,
    page_cache: [&'static str; 2],
}

const V1: Controller = Controller {
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    page_cache: ["total_inactive_file", "total_active_file"],
};

const V2: Controller = Controller {
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    page_cache: ["inactive_file", "active_file"],
};

impl Controller {
    /// None if this cgroup has no limit.
    fn headroom(&self, folder: &Path) -> Option<u64> {
        let number = |name: &str| fs::read_to_string(folder.join(name)).ok()?.trim().parse::<u64>().ok();
        let stats = fs::read_to_string(folder.join("memory.stat")).unwrap_or_default();
        let stat = |key: &str| stats.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok());
        // Version 1 also reports the limits of parents that a container cannot see.
        let limit =
            self.limits.iter().filter_map(|name| number(name)).chain(stat("hierarchical_memory_limit")).min()?;
        let reclaimable = self.page_cache.into_iter().filter_map(stat).sum();
        Some(limit.saturating_sub(number(self.usage).unwrap_or(0).saturating_sub(reclaimable)))
    }
}

/// The least headroom of this process's memory cgroup and its parents, in the file system under `root`.
pub(super) fn headroom(root: &Path) -> Result<Option<u64>, HiddenCgroup> {
    let (Ok(ProcessCGroups(cgroups)), Ok(mounts)) = (
        ProcessCGroups::from_file(root.join("proc/self/cgroup")),
        MountInfos::from_file(root.join("proc/self/mountinfo")),
    ) else {
        return Ok(None);
    };
    let in_mount = |mount: MountInfo| {
        let (controller, cgroup) = match mount.fs_type.as_str() {
            "cgroup2" => (V2, cgroups.iter().find(|cgroup| cgroup.hierarchy == 0)?),
            "cgroup" if mount.super_options.contains_key("memory") => {
                (V1, cgroups.iter().find(|cgroup| cgroup.controllers.iter().any(|name| name == "memory"))?)
            }
            _ => return None,
        };
        let mount_point = root.join(mount.mount_point.strip_prefix("/").ok()?);
        // A container's mount may show only its own part of the hierarchy.
        let named = Path::new(&cgroup.pathname).strip_prefix(&mount.root).ok();
        let named = named.filter(|path| path.components().all(|part| part != Component::ParentDir));
        let folder = named.map(|path| mount_point.join(path)).or_else(|| search(&mount_point));
        Some(folder.ok_or(HiddenCgroup).map(|folder| {
            let levels = folder.ancestors().take_while(|level| level.starts_with(&mount_point));
            levels.filter_map(|level| controller.headroom(level)).min()
        }))
    };
    let readings: Vec<_> = mounts.into_iter().filter_map(in_mount).collect();
    match readings.iter().flatten().flatten().min() {
        None if readings.contains(&Err(HiddenCgroup)) => Err(HiddenCgroup),
        least => Ok(least.copied()),
    }
}

/// The cgroup that lists this process. A mount that is older than the cgroup namespace has a root such as `/../..`,
/// which does not say what the folders between are called.
fn search(mount_point: &Path) -> Option<PathBuf> {
    let (process, mut pending) = (std::process::id().to_string(), VecDeque::from([mount_point.to_owned()]));
    for _ in 0..MAX_SEARCHED {
        let folder = pending.pop_front()?;
        if fs::read_to_string(folder.join("cgroup.procs")).is_ok_and(|listed| listed.lines().any(|id| id == process)) {
            return Some(folder);
        }
        let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        pending.extend(entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|dir| dir.path()));
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const V2_MOUNT: &str = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";

    fn headroom(memberships: &str, mounts: &str, files: &[(&str, &str)]) -> Option<u64> {
        reading(memberships, mounts, files).unwrap()
    }

    /// The headroom in MiB, from files under /sys/fs/cgroup whose numbers are given in MiB. `self` is this process.
    fn reading(memberships: &str, mounts: &str, files: &[(&str, &str)]) -> Result<Option<u64>, HiddenCgroup> {
        let root = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        write("proc/self/cgroup", memberships);
        write("proc/self/mountinfo", mounts);
        for (name, text) in files {
            let word = |word: &str| word.parse::<u64>().map_or(format!("{word} "), |mib| format!("{}\n", mib * MIB));
            let text = text.split(' ').map(word).collect::<String>();
            write(&format!("sys/fs/cgroup/{name}"), &text.replace("self ", &std::process::id().to_string()));
        }
        Ok(super::headroom(root.path())?.map(|bytes| bytes / MIB))
    }

    #[test]
    fn a_mount_that_is_older_than_the_namespace_is_searched() {
        let mount = V2_MOUNT.replace("0:26 / ", "0:26 /../.. ");
        let files = [("a/b/memory.max", "100"), ("c/memory.max", "700"), ("c/d/cgroup.procs", "9 self")];
        assert_eq!(headroom("0::/\n", &mount, &files), Some(700));
        assert_eq!(reading("0::/\n", &mount, &files[..2]), Err(HiddenCgroup));
        assert_eq!(reading("0::/../c\n", V2_MOUNT, &files[..2]), Err(HiddenCgroup));
    }

    #[test]
    fn page_cache_is_not_used_memory() {
        let with_stats = |stats| {
            let files = [("memory.max", "2048"), ("memory.current", "1946"), ("memory.stat", stats)];
            headroom("0::/\n", V2_MOUNT, &files)
        };
        assert_eq!(with_stats("anon 410 file 1536 inactive_file 1536 active_file 0"), Some(1638));
        // Weights that were read twice are active, and must not be charged twice. Shared memory cannot be reclaimed.
        assert_eq!(with_stats("anon 310 file 1636 shmem 100 inactive_file 36 active_file 1500"), Some(1638));
    }

    #[test]
    fn a_tighter_parent_wins_and_its_other_children_count() {
        let files = [
            ("pods/memory.max", "8192"),
            ("pods/memory.current", "7168"),
            ("pods/memory.stat", "inactive_file 512"),
            ("pods/web/memory.max", "max"),
            ("pods/web/app/memory.max", "4096"),
            ("pods/web/app/memory.current", "10"),
        ];
        assert_eq!(headroom("0::/pods/web/app\n", V2_MOUNT, &files), Some(1536));
    }

    #[test]
    fn the_throttling_limit_counts_and_an_overdraft_leaves_nothing() {
        let using = |current| [("a/memory.max", "max"), ("a/memory.high", "1000"), ("a/memory.current", current)];
        assert_eq!(headroom("0::/a\n", V2_MOUNT, &using("100")), Some(900));
        assert_eq!(headroom("0::/a\n", V2_MOUNT, &using("1100")), Some(0));
    }

    #[test]
    fn version_1_in_a_container_with_a_hidden_parent() {
        let mounts = "37 36 0:33 /docker/c1 /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n\
                      40 36 0:36 /docker/c1 /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n\
                      46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n";
        let files = [
            ("memory/memory.limit_in_bytes", "8796093022207"),
            ("memory/memory.usage_in_bytes", "900"),
            ("memory/memory.stat", "inactive_file 1 hierarchical_memory_limit 2048 total_inactive_file 800"),
        ];
        assert_eq!(headroom("4:memory:/docker/c1\n1:cpu,cpuacct:/docker/c1\n0::/\n", mounts, &files), Some(1948));
    }

    #[test]
    fn without_a_limit_there_is_no_reading() {
        assert_eq!(headroom("0::/a\n", V2_MOUNT, &[("a/memory.max", "max"), ("a/memory.current", "5")]), None);
        assert_eq!(headroom("", "", &[]), None);
    }
}
