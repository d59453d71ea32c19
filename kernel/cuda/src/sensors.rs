//! Reads a GPU's memory use, utilisation, power and temperature through NVML.

use cudarc::driver::CudaContext;
use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use rankbook_events::series;

pub struct Sensors {
    nvml: Nvml,
    /// The GPU is found by UUID, because NVML numbers the GPUs in its own way and ignores `CUDA_VISIBLE_DEVICES`.
    uuid: String,
}

impl Sensors {
    /// Returns `None` where NVML is missing, as it is in some containers.
    pub fn of(context: &CudaContext) -> Option<Self> {
        let hex = context.uuid().ok()?.bytes.map(|byte| format!("{byte:02x}"));
        let groups = [0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hex[group].concat());
        Some(Self { nvml: Nvml::init().ok()?, uuid: format!("GPU-{}", groups.join("-")) })
    }

    /// Returns the name and value of each series. What this GPU cannot measure is left out.
    pub fn read(&self) -> Vec<(&'static str, f32)> {
        let Ok(gpu) = self.nvml.device_by_uuid(self.uuid.as_str()) else { return Vec::new() };
        let readings = [
            (series::GPU_MEMORY_MIB, gpu.memory_info().map(|memory| memory.used as f32 / (1 << 20) as f32)),
            (series::GPU_FREE_MEMORY_MIB, gpu.memory_info().map(|memory| memory.free as f32 / (1 << 20) as f32)),
            (series::GPU_BUSY_PERCENT, gpu.utilization_rates().map(|rates| rates.gpu as f32)),
            (series::GPU_WATTS, gpu.power_usage().map(|milliwatts| milliwatts as f32 / 1000.0)),
            (series::GPU_CELSIUS, gpu.temperature(TemperatureSensor::Gpu).map(|degrees| degrees as f32)),
        ];
        readings.into_iter().filter_map(|(name, value)| Some((name, value.ok()?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readings_are_those_of_this_very_gpu_in_the_units_of_their_names() {
        let Some(_device) = rankbook_cuda_on_host::HostDevice::find() else { return };
        let readings = Sensors::of(&CudaContext::new(1).unwrap()).unwrap().read();
        // In cuda-on-host, GPU n uses n of 80 GiB, is n% busy, draws n + 0.5 W and has no thermometer.
        let memory = [("sys/gpu_memory_mib", 1024.0), ("sys/gpu_free_memory_mib", 79.0 * 1024.0)];
        assert_eq!(readings, [memory, [("sys/gpu_busy_percent", 1.0), ("sys/gpu_watts", 1.5)]].concat());
    }
}
