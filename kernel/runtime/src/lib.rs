//! The one dynamic library that cells link: their prelude, and the loop of a rank process.

pub mod cell;
mod cell_thread;
mod control_loop;
mod entry;
mod failure;
#[cfg(feature = "cuda")]
mod gpu;
mod kernel_link;
mod machine;
mod native;
mod parameter_server;
mod source_map;
pub mod value;

/// What every cell has in scope.
pub mod prelude {
    // evcxr names this trait with no path when it writes down the type of a `VarBuilder` variable.
    #[doc(hidden)]
    pub use candle_nn::var_builder::SimpleBackend;
    pub use rankbook_train::prelude::*;

    pub use crate::cell::{NoErrorToNote as _, OrFailCell as _};
    pub use crate::value::{ShowTensor as _, ShowValue as _};
}
