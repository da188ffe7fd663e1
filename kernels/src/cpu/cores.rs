//! How many compute threads pay on this machine.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fs, thread};

/// One thread for each physical core that this process may use, within its control group's quota. A second thread on
/// a core only waits for the same memory and multipliers.
pub fn default_threads() -> usize {
    let cores = allowed_cores(Path::new("/")).or_else(performance_cores).unwrap_or_else(num_cpus::get_physical);
    thread::available_parallelism().map_or(1, usize::from).min(cores)
}

/// On Linux: the distinct cores among the CPUs of the process's affinity, which a cpuset may give in pairs.
fn allowed_cores(root: &Path) -> Option<usize> {
    let status = fs::read_to_string(root.join("proc/self/status")).ok()?;
    let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
    let mut cores = BTreeSet::new();
    for run in list.trim().split(',') {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        // A CPU that is offline has no topology.
        let siblings =
            |cpu| fs::read(root.join(format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))).ok();
        cores.extend((first.parse::<usize>().ok()?..=last.parse().ok()?).filter_map(siblings));
    }
    Some(cores.len()).filter(|cores| *cores > 0)
}

/// On Apple's chips, an efficiency core is so much slower that every operation would wait for its last task.
#[cfg(target_os = "macos")]
fn performance_cores() -> Option<usize> {
    let (mut cores, mut size, name) = (0u32, size_of::<u32>(), c"hw.perflevel0.physicalcpu".as_ptr());
    // SAFETY: the name ends with a zero, and `cores` has the size that is given.
    let status = unsafe { libc::sysctlbyname(name, (&raw mut cores).cast(), &mut size, std::ptr::null_mut(), 0) };
    (status == 0 && cores > 0).then_some(cores as usize)
}

#[cfg(not(target_os = "macos"))]
fn performance_cores() -> Option<usize> {
    None
}

#[test]
fn hyperthreads_of_one_core_count_once() {
    let root = tempfile::tempdir().unwrap();
    let write = |path: String, text: String| {
        fs::create_dir_all(root.path().join(&path).parent().unwrap())
            .and(fs::write(root.path().join(path), text))
            .unwrap()
    };
    assert_eq!(allowed_cores(root.path()), None);
    for cpu in 0..16 {
        write(
            format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"),
            format!("{},{}\n", cpu % 8, cpu % 8 + 8),
        );
    }
    for (list, cores) in [("0-15", 8), ("2-3,10-11", 2), ("0-2,9", 3), ("5", 1), ("0-255", 8)] {
        write("proc/self/status".into(), format!("Name:\tcandor\nCpus_allowed_list:\t{list}\n"));
        assert_eq!(allowed_cores(root.path()), Some(cores), "{list}");
    }
}
