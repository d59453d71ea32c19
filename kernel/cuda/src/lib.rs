//! CUDA kernels, collectives through NCCL, and a GPU's sensors, all on plain device memory.
//!
//! No tensors here, so the crate builds with no CUDA toolkit, and its tests run on a double of NVIDIA's libraries.

mod kernels;
pub mod nccl;
mod sensors;

use cudarc::driver::DriverError;
use rankbook_collective::Error;

pub use cudarc::driver;
pub use kernels::{Kernels, Weights};
pub use sensors::Sensors;

fn cuda_error(error: DriverError) -> Error {
    let text = error.error_string().map(|text| text.to_string_lossy().into_owned()).unwrap_or_default();
    Error::Backend(format!("CUDA failed with {:?}: {text}", error.0))
}
