//! What a way of moving bytes must provide, and how it borrows them.

use crate::{Call, DeviceSpan, Group, Monitor, Result};

/// One rank's end of one lane.
pub trait Backend: Send {
    fn name(&self) -> &'static str;

    /// Makes `call` with the other members of `group`, which has two or more. The arguments have been checked.
    ///
    /// No data may be mixed unless every member gave the same call, and no wait may outlast a failure of
    /// [`Monitor::check`]. With no bytes, the members only meet and compare their calls.
    fn run(&mut self, group: &Group, call: &Call, bytes: &mut [u8], monitor: &Monitor) -> Result<()>;

    /// Forgets all unfinished calls. No rank makes a call until every rank has done this.
    fn reset(&mut self) -> Result<()>;
}

/// Borrowed memory, aligned for the call's element type.
pub enum Memory<'a> {
    Host(&'a mut [u8]),
    Device(DeviceSpan),
}

/// The owner of a call's memory. It can go to another thread, so that the call runs while its caller goes on.
pub trait Buffer: Send {
    fn lend(&mut self, user: &mut dyn FnMut(Memory<'_>) -> Result<()>) -> Result<()>;
}

impl<T: bytemuck::Pod + Send> Buffer for Vec<T> {
    fn lend(&mut self, user: &mut dyn FnMut(Memory<'_>) -> Result<()>) -> Result<()> {
        user(Memory::Host(bytemuck::cast_slice_mut(self)))
    }
}
