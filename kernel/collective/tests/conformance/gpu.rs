//! Arrays on the device of cuda-on-host, and the failures that only NCCL has.
#![allow(unsafe_code)]

use std::sync::Arc;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use rankbook_collective::{Buffer, Departure, DeviceSpan, Element, Error, Memory, Op, Reduce, Result};
use rankbook_cuda::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};
use rankbook_cuda_on_host::{Fault, HostDevice};

use crate::suite::Rank;

pub fn stream_of(rank: usize) -> Option<Arc<CudaStream>> {
    let context = CudaContext::new(rank).unwrap();
    // SAFETY: the backend orders its streams itself, which is what is being tested.
    unsafe { context.disable_event_tracking() };
    Some(context.new_stream().unwrap())
}

pub struct Array<T> {
    host: Vec<T>,
    device: Option<CudaSlice<u8>>,
}

impl<T: Pod> Array<T> {
    pub fn new(host: Vec<T>, gpu: Option<&Arc<CudaStream>>) -> Self {
        Self { device: gpu.map(|stream| stream.clone_htod(cast_slice::<T, u8>(&host)).unwrap()), host }
    }

    pub fn values(mut self) -> Vec<T> {
        if let Some(device) = &self.device {
            device.stream().memcpy_dtoh(device, cast_slice_mut::<T, u8>(&mut self.host)).unwrap();
        }
        self.host
    }
}

impl<T: Pod + Send> Buffer for Array<T> {
    fn lend(&mut self, user: &mut dyn FnMut(Memory<'_>) -> Result<()>) -> Result<()> {
        let Some(device) = &self.device else { return self.host.lend(user) };
        // SAFETY: the memory is freed on the stream that the backend makes wait for its calls.
        user(Memory::Device(unsafe { DeviceSpan::new(device.device_ptr(device.stream()).0, device.len()) }))
    }
}

impl Rank<'_> {
    pub fn an_asynchronous_error_is_reported(&self, device: &HostDevice, fault: Fault) {
        if self.is_last() {
            device.plant(fault, 0);
        }
        let queued = self.start_bucket(self.bucket(1.0)).wait();
        assert_eq!(queued.is_err(), self.is_last() && fault == Fault::FailAtOnce);
        if self.is_last() {
            assert_eq!(
                self.comm.wait_for_device().unwrap_err().to_string(),
                "NCCL failed with ncclRemoteError: a fault was planted\n\
                 help: start the kernel with NCCL_DEBUG=INFO to see NCCL's own log"
            );
        } else {
            self.comm.monitor().note_departure(self.size() - 1, Departure::Failed);
            assert!(matches!(self.comm.wait_for_device(), Err(Error::PeerLeft { departure: Departure::Failed, .. })));
        }
        assert!(self.comm.monitor().is_broken());
        self.assert_works_after_reset(&format!("{fault:?}"));
    }

    pub fn a_hang_is_shown_and_can_be_aborted(&self, device: &HostDevice) {
        if self.is_last() {
            device.plant(Fault::Hang, 0);
        }
        let (_array, _) = self.start_bucket(self.bucket(1.0)).wait().unwrap();
        assert_eq!(self.comm.monitor().open_call().unwrap().to_string(), "all_reduce(Sum) f32 [100000] on the GPU");
        self.meet("hanging");

        self.comm.monitor().abort();

        assert!(matches!(self.comm.wait_for_device(), Err(Error::Aborted)));
        self.assert_works_after_reset("hang");
    }

    /// The lost rank stays lost, so this comes last.
    pub fn the_watchdog_frees_a_thread_that_is_blocked_behind_a_lost_rank(&self, device: &HostDevice) {
        let (survivors, _) = self.comm.split(self.comm.world(), self.is_last().into()).unwrap();
        if self.is_last() {
            device.plant(Fault::Hang, 0);
        }
        let (array, _) = self.start_bucket(self.bucket(1.0)).wait().unwrap();
        self.meet("losing");
        self.comm.monitor().note_departure(self.size() - 1, Departure::Lost);

        array.values();

        assert_eq!(
            self.comm.wait_for_device().unwrap_err().to_string(),
            "waited in all_reduce(Sum) f32 [100000] on the GPU for rank 2, which is lost"
        );
        self.regroup("loss");
        let sum = Op::AllReduce(Reduce::Sum);
        assert_eq!(self.call(&survivors, sum, Element::F32, vec![1_f32]).unwrap(), [survivors.size() as f32]);
    }
}
