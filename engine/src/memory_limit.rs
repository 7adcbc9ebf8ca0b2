//! How much memory this process may use.

use std::fs;
use std::path::Path;

/// The machine's memory, or the tightest limit of a control group that the process is in.
pub(crate) fn of_process() -> u64 {
    let machine = rustix::system::sysinfo();
    let installed = machine.totalram as u64 * u64::from(machine.mem_unit);
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    limits(Path::new("/sys/fs/cgroup"), &membership).into_iter().fold(installed, u64::min)
}

/// The limits of the groups that `membership` lists, and of those above them. A container often
/// sees its own group at the root.
fn limits(root: &Path, membership: &str) -> Vec<u64> {
    let mut limits = Vec::new();
    for line in membership.lines() {
        let (hierarchy, group, file) = match Vec::from_iter(line.splitn(3, ':'))[..] {
            [_, "", group] => ("", group, "memory.max"),
            [_, "memory", group] => ("memory", group, "memory.limit_in_bytes"),
            _ => continue,
        };
        let read = |group| fs::read_to_string(root.join(hierarchy).join(group).join(file)).ok();
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        limits.extend(groups.filter_map(|group| read(group)?.trim().parse::<u64>().ok()));
    }
    limits
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limits_of_a_group_and_of_those_above_it_count_in_both_versions() {
        let root = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("a/b/memory.max", "max\n"),
            ("a/memory.max", "1000\n"),
            ("other/memory.max", "1\n"),
            ("memory/memory.limit_in_bytes", "2000\n"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, limit).unwrap();
        }
        assert_eq!(limits(root.path(), "0::/a/b\n"), [1000]);
        assert_eq!(limits(root.path(), "5:cpu:/other\n4:memory:/docker/x\nnonsense\n"), [2000]);
    }
}
