//! What a rank can tell of the machine that it runs on.

use rankbook_events::Placement;
use rankbook_train::prelude::Device;

pub(crate) fn placement(device: &Device) -> Placement {
    Placement {
        host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        device: format!("{:?}", device.location()).to_lowercase(),
    }
}

pub(crate) fn resident_bytes() -> u64 {
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    let pages: u64 = statm.split(' ').nth(1).and_then(|pages| pages.parse().ok()).unwrap_or(0);
    pages * rustix::param::page_size() as u64
}
