//! Kernels on plain slices of f32, f16 or bf16. They compute in f32, with the widest instructions that the processor has.
//!
//! Invariant: a result does not depend on the number of threads. Outside a matrix product, it does not depend on the
//! instructions either, so replicas on unlike hosts stay equal.

#[cfg(target_arch = "x86_64")]
mod amx;
pub mod attention;
pub mod elementwise;
mod floats;
mod isa;
mod math;
mod matmul;
pub mod rows;
#[cfg(test)]
mod tests;
mod tile;
mod unwritten;

pub use floats::{Floats, Kind, Source, Target};
pub use isa::vectorised;
pub use matmul::{Matrix, Start, matmul};
