//! The switches that the kernel adds to candle when it builds the runtime. Without them, as in this crate's own tests,
//! a graph is always recorded.

/// The earlier setting comes back when it is dropped.
pub(crate) struct Graph(bool);

impl Graph {
    pub(crate) fn recorded(is_recorded: bool) -> Self {
        Self(set_recording(is_recorded))
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        set_recording(self.0);
    }
}

#[cfg(feature = "mended-candle")]
fn set_recording(is_recorded: bool) -> bool {
    candle_core::RECORDS_GRAPH.replace(is_recorded)
}

#[cfg(not(feature = "mended-candle"))]
fn set_recording(_is_recorded: bool) -> bool {
    true
}

pub(crate) fn install_hooks() {
    #[cfg(feature = "mended-candle")]
    {
        candle_nn::SEEDED_DROPOUT.get_or_init(|| |x, share| crate::nn::drop_out(x, share.into()));
        candle_core::FASTER.get_or_init(|| crate::fused::stock::compute);
        candle_core::GELU_SLOPE.get_or_init(|| crate::fused::stock::gelu_slope);
    }
}
