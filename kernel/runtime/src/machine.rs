//! Measures the machine that a rank runs on: its host name, device and memory.

use rankbook_events::{Placement, series};
use rankbook_train::prelude::Device;
use rankbook_train::prelude::candle_core::DeviceLocation;

const MIB: f32 = 1024.0 * 1024.0;

pub(crate) fn placement(device: &Device) -> Placement {
    Placement {
        host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        device: match device.location() {
            DeviceLocation::Cuda { gpu_id } => format!("cuda:{gpu_id}"),
            _ => "cpu".to_owned(),
        },
    }
}

/// Returns the name of each gauge's series, with its current value.
pub(crate) fn gauges() -> Vec<(&'static str, f32)> {
    let [resident, shared] = resident_and_shared_bytes();
    let bytes = [
        (series::MEMORY_MIB, resident),
        (series::PRIVATE_MEMORY_MIB, resident.saturating_sub(shared)),
        (series::FREE_MEMORY_MIB, rankbook_train::rank::free_bytes()),
    ];
    let gauges = bytes.into_iter().map(|(name, bytes)| (name, bytes as f32 / MIB));
    #[cfg(feature = "cuda")]
    let gauges = gauges.chain(rankbook_train::rank::gpu::read_sensors());
    gauges.collect()
}

pub(crate) fn gpu_bytes() -> Option<u64> {
    gauges().into_iter().find(|(name, _)| *name == series::GPU_MEMORY_MIB).map(|(_, mib)| (mib * MIB) as u64)
}

pub(crate) fn resident_bytes() -> u64 {
    resident_and_shared_bytes()[0]
}

fn resident_and_shared_bytes() -> [u64; 2] {
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    let pages = |field| statm.split(' ').nth(field).and_then(|pages| pages.parse().ok()).unwrap_or(0);
    [1, 2].map(|field| pages(field) * rustix::param::page_size() as u64)
}

pub(crate) fn status(device: &Device) -> rankbook_wire::Status {
    let Placement { host, device } = placement(device);
    let pid = std::process::id();
    let resident_bytes = resident_bytes();
    let gpu_bytes = gpu_bytes();
    rankbook_wire::Status { host, pid, device, resident_bytes, gpu_bytes, steps: None, collective: None }
}
