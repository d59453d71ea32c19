//! The names of the series that every run has.

pub const LOSS: &str = "loss";
pub const LOSS_SCALE: &str = "loss_scale";
pub const LR: &str = "lr";
pub const GRAD_NORM: &str = "grad_norm";
pub const STEP_MS: &str = "step_ms";
/// A run on text has these two, unless its loss logs a series of that name.
pub const PERPLEXITY: &str = "perplexity";
pub const TOKENS_PER_SECOND: &str = "tokens_per_second";
/// The prefix of every gauge's name.
pub const GAUGES: &str = "sys/";
/// The prefix of every result of `evaluate`.
pub const EVALUATIONS: &str = "eval/";
pub const MEMORY_MIB: &str = "sys/memory_mib";
pub const GPU_MEMORY_MIB: &str = "sys/gpu_memory_mib";
/// The resident memory that no file backs, and so the part that a leak would grow.
pub const PRIVATE_MEMORY_MIB: &str = "sys/private_memory_mib";
/// The memory that the rank's host and cgroup have left.
pub const FREE_MEMORY_MIB: &str = "sys/free_memory_mib";
pub const GPU_FREE_MEMORY_MIB: &str = "sys/gpu_free_memory_mib";
pub const GPU_BUSY_PERCENT: &str = "sys/gpu_busy_percent";
pub const GPU_WATTS: &str = "sys/gpu_watts";
pub const GPU_CELSIUS: &str = "sys/gpu_celsius";
pub const SNAPSHOT_MS: &str = "sys/snapshot_ms";
pub const SNAPSHOTS_MIB: &str = "sys/snapshots_mib";
pub const CACHE_HIT_RATE: &str = "sys/cache_hit_rate";
pub const CACHE_EVICTIONS: &str = "sys/cache_evictions";
/// The prefix of an operation's costs in a step. The operation's name follows, and then one of `COSTS`.
pub const OPERATIONS: &str = "sys/operations/";
pub const COSTS: [&str; 3] = ["/calls", "/bytes", "/ms"];
pub const BUILT_IN: [&str; 5] = [LOSS, LOSS_SCALE, LR, GRAD_NORM, STEP_MS];

/// How many names the loss of one run may log.
pub const MAX_LOGGED_NAMES: usize = 5000;
const MAX_NAME_BYTES: usize = 500;

/// Checks the name of a series, whether it is logged or imported.
pub fn check_name(name: &str) -> Result<(), String> {
    if name.trim().is_empty() {
        Err("the name of a series must not be empty".to_owned())
    } else if name.len() > MAX_NAME_BYTES {
        Err(format!("the name of a series has {} bytes, but the limit is {MAX_NAME_BYTES}", name.len()))
    } else {
        Ok(())
    }
}
