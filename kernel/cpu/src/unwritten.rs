#![allow(unsafe_code)]

/// Whatever the allocator's memory held.
pub(crate) fn any_values<T: bytemuck::Pod>(length: usize) -> Vec<T> {
    let mut values = Vec::<T>::with_capacity(length);
    // SAFETY: the compiler must assume that the block, which is given the pointer, has written every element. Any bits
    // are a valid `Pod`.
    unsafe {
        std::arch::asm!("/* {} */", in(reg) values.as_mut_ptr(), options(nostack, preserves_flags));
        values.set_len(length);
    }
    values
}
