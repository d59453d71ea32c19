//! Finds how much more host memory this process may use.

use std::fs;
use std::path::Path;

/// A host seldom has more ranks than this.
const USUAL_RANKS_PER_HOST: usize = 8;

/// Returns whether each of a host's ranks can take this many bytes, and half of the free memory would still be free.
pub(crate) fn has_room_for(bytes: usize, ranks: usize) -> bool {
    (2 * bytes * ranks.min(USUAL_RANKS_PER_HOST)) as u64 <= free_bytes()
}

/// Returns the least of what the machine has available and what each enclosing cgroup, such as a Slurm job's, allows.
pub fn free_bytes() -> u64 {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let groups = groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
    let limits = groups.flat_map(|(controller, group)| {
        let root = Path::new("/sys/fs/cgroup").join(controller);
        Path::new(group).ancestors().filter_map(move |group| room_in(&root.join(group)))
    });
    limits.fold(field(Path::new("/proc/meminfo"), "MemAvailable:").unwrap_or(0) << 10, u64::min)
}

/// The page cache is not counted, since the system gives it up on demand. Each pair is of cgroup version 2 and 1.
fn room_in(group: &Path) -> Option<u64> {
    let limit = ["memory.max", "memory.limit_in_bytes"].iter().find_map(|file| field(&group.join(file), ""))?;
    let used = ["anon ", "total_rss "].iter().find_map(|name| field(&group.join("memory.stat"), name))?;
    Some(limit.saturating_sub(used))
}

fn field(file: &Path, name: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}
