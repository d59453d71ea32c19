//! What must change in candle for any model to train, and to do so quickly. `docs/layers.md` says why.
//!
//! Each piece of text that is looked for must occur in the release that the workspace pins, and unless the mend is
//! for every place, exactly once.

pub(super) struct Mend {
    pub(super) file: &'static str,
    pub(super) find: &'static str,
    /// `@@` stands for the text that was found.
    pub(super) put: &'static str,
    pub(super) is_everywhere: bool,
}

const fn mend(file: &'static str, find: &'static str, put: &'static str) -> Mend {
    Mend { file, find, put, is_everywhere: false }
}

const TENSOR: &str = "candle-core/src/tensor.rs";
const BACKPROP: &str = "candle-core/src/backprop.rs";
const STORAGE: &str = "candle-core/src/storage.rs";
const OPS: &str = "candle-nn/src/ops.rs";
const ROTARY: &str = "candle-nn/src/rotary_emb.rs";

/// A rotation's adjoint is the rotation back.
const ROTATE_BACK: &str = "@@
    fn bwd(&self, _: &Tensor, cos: &Tensor, sin: &Tensor, _: &Tensor, grad: &Tensor)
        -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        if cos.track_op() || sin.track_op() { candle::bail!(\"rope passes no gradient to cos and sin\") }
        Ok((Some(grad.contiguous()?.apply_op3_no_bwd(cos, &sin.neg()?, self)?), None, None))
    }";

const ONLY_THE_NEEDED: &str =
    "Op::Matmul(lhs, rhs) if crate::RECORDS_GRAPH.get() && lhs.track_op() != rhs.track_op() => {
        let (arg, own) = if lhs.track_op() { (lhs, grad.matmul(&rhs.t()?)?) } else { (rhs, lhs.t()?.matmul(&grad)?) };
        let sum_grad = grads.or_insert(arg)?;
        *sum_grad = sum_grad.add(&own)?;
    }
    @@";

pub(super) const MENDS: &[Mend] = &[
    mend(
        "candle-core/src/lib.rs",
        "pub mod backprop;",
        "@@\nthread_local! { pub static RECORDS_GRAPH: std::cell::Cell<bool> = const { std::cell::Cell::new(true) }; }",
    ),
    mend(TENSOR, "self.is_variable || self.op.is_some()", "(@@) && crate::RECORDS_GRAPH.get()"),
    mend(
        TENSOR,
        "let sum_dims = sum_dims.to_indexes(self.shape(), \"sum\")?;",
        "@@
        if matches!(self.dtype(), DType::F16 | DType::BF16) {
            return self.to_dtype(DType::F32)?.sum_impl(sum_dims, keepdim)?.to_dtype(self.dtype());
        }",
    ),
    mend(TENSOR, "self.sum_impl(mean_dims, true)? * scale", "self.in_f32(|x| x.sum_impl(mean_dims, true)? * scale)"),
    mend(TENSOR, "self.sum_impl(mean_dims, false)? * scale", "self.in_f32(|x| x.sum_impl(mean_dims, false)? * scale)"),
    mend(
        TENSOR,
        "self.sum_all()? / self.elem_count() as f64",
        "self.in_f32(|x| x.sum_all()? / x.elem_count() as f64)
    }

    #[doc(hidden)]
    pub fn in_f32(&self, work: impl FnOnce(&Self) -> Result<Self>) -> Result<Self> {
        match self.dtype() {
            DType::F16 | DType::BF16 => work(&self.to_dtype(DType::F32)?)?.to_dtype(self.dtype()),
            _ => work(self),
        }",
    ),
    mend(
        TENSOR,
        "pub fn to_dtype(&self, dtype: DType) -> Result<Self> {",
        "@@
        if self.rank() == 0 && self.dtype() == DType::F32 && self.op.is_none() && !self.is_variable {
            match dtype {
                DType::F16 if self.to_scalar::<f32>()? == f32::MIN => return Self::new(half::f16::MIN, self.device()),
                DType::BF16 if self.to_scalar::<f32>()? == f32::MIN => return Self::new(half::bf16::MIN, self.device()),
                _ => {}
            }
        }",
    ),
    mend(
        BACKPROP,
        "*sum_grad = sum_grad.index_add(&indexes, &grad, *dim)?;",
        "*sum_grad = sum_grad.contiguous()?.in_f32(|sum| sum.index_add(&indexes, &grad.to_dtype(sum.dtype())?, *dim))?;",
    ),
    mend(BACKPROP, ".conv1d(&grad.transpose(0, 1)?,", ".conv1d(&grad.transpose(0, 1)?.contiguous()?,"),
    Mend { is_everywhere: true, ..mend(BACKPROP, "*sum_grad = conv_sum;", "*sum_grad = sum_grad.add(&conv_sum)?;") },
    // Each of these two has the other's gradient.
    mend(BACKPROP, "Op::Scatter(init, indexes, src, dim) => {", "Op::ScatterAdd(init, indexes, src, dim)  => {"),
    mend(BACKPROP, "Op::ScatterAdd(init, indexes, src, dim) => {", "Op::Scatter(init, indexes, src, dim) => {"),
    mend(BACKPROP, "mask.scatter(indexes, &mask.zeros_like()?,", "mask.scatter(indexes, &src.zeros_like()?,"),
    mend(BACKPROP, "(grad * avg)?", "(grad / (avg * (kernel_size.0 * kernel_size.1) as f64)?)?"),
    mend(BACKPROP, "let relu_grad = arg.ge(", "let relu_grad = arg.gt("),
    mend(BACKPROP, "let cube = arg.powf(3.)?;", "let arg = &arg.clamp(-10f64, 10f64)?; @@"),
    mend(
        "candle-core/src/lib.rs",
        "pub mod backend;",
        "@@
pub static FASTER: std::sync::OnceLock<fn(&str, &[(&CpuStorage, &Layout)], DType) -> Option<CpuStorage>> = std::sync::OnceLock::new();
pub static GELU_SLOPE: std::sync::OnceLock<fn(&Tensor, &Tensor) -> Result<Tensor>> = std::sync::OnceLock::new();",
    ),
    mend(
        STORAGE,
        "pub(crate) fn to_dtype(&self, layout: &Layout, dtype: DType) -> Result<Self> {",
        "fn faster(operation: &str, inputs: &[(&Self, &Layout)], dtype: DType) -> Option<Self> {
        let inputs = inputs.iter().map(|(it, layout)| if let Self::Cpu(it) = it { Some((it, *layout)) } else { None });
        crate::FASTER.get()?(operation, &inputs.collect::<Option<Vec<_>>>()?, dtype).map(Self::Cpu)
    }

    @@
        if let Some(done) = Self::faster(\"to_dtype\", &[(self, layout)], dtype) { return Ok(done); }",
    ),
    mend(
        STORAGE,
        "pub(crate) fn unary_impl<B: op::UnaryOpT>(&self, layout: &Layout) -> Result<Self> {",
        "@@ if let Some(done) = Self::faster(B::NAME, &[(self, layout)], self.dtype()) { return Ok(done); }",
    ),
    mend(
        STORAGE,
        "self.same_dtype(rhs, B::NAME)?;",
        "@@ if let Some(done) = Self::faster(B::NAME, &[(self, lhs_layout), (rhs, rhs_layout)], self.dtype()) { return Ok(done); }",
    ),
    mend(
        STORAGE,
        "self.same_dtype(rhs, \"matmul\")?;",
        "@@ if let Some(done) = Self::faster(\"matmul\", &[(self, lhs_layout), (rhs, rhs_layout)], self.dtype()) { return Ok(done); }",
    ),
    mend(
        BACKPROP,
        "Op::Unary(arg, UnaryOp::GeluErf) => {",
        "Op::Unary(arg, UnaryOp::GeluErf)
            if crate::GELU_SLOPE.get().is_some() && arg.device().is_cpu()
                && matches!(arg.dtype(), crate::DType::F32 | crate::DType::F16 | crate::DType::BF16) => {
            let sum_grad = grads.or_insert(arg)?;
            *sum_grad = sum_grad.add(&crate::GELU_SLOPE.get().unwrap()(arg, &grad)?)?;
        }
        @@",
    ),
    // A gradient that nothing needs, such as the data's, is not computed.
    mend(BACKPROP, "Op::Matmul(lhs, rhs) => {", ONLY_THE_NEEDED),
    // A node's first gradient is kept as it is, and not added to zeros. A variable's is the user's to change, so it
    // must share no storage.
    mend(
        BACKPROP,
        "let grad = tensor.zeros_like()?;",
        "let grad = Tensor::zeros((), tensor.dtype(), tensor.device())?.broadcast_as(tensor.shape())?;
        BLANK.set(Some(grad.id()).filter(|_| !tensor.is_variable()));",
    ),
    mend(
        BACKPROP,
        "impl GradStore {",
        "thread_local! { static BLANK: std::cell::Cell<Option<TensorId>> = const { std::cell::Cell::new(None) }; }
impl Tensor {
    fn plus(&self, other: &Self) -> Result<Self> {
        let is_first = BLANK.get() == Some(self.id()) && self.shape() == other.shape() && self.dtype() == other.dtype();
        if is_first { other.contiguous() } else { self.add(other) }
    }
}
@@",
    ),
    mend(BACKPROP, "sum_grad.scatter_add(", "sum_grad.contiguous()?.scatter_add("),
    Mend { is_everywhere: true, ..mend(BACKPROP, "sum_grad.add(", "sum_grad.plus(") },
    mend(
        "candle-nn/src/lib.rs",
        "pub mod ops;",
        "@@\npub static SEEDED_DROPOUT: std::sync::OnceLock<fn(&candle::Tensor, f32) -> candle::Result<candle::Tensor>>
            = std::sync::OnceLock::new();",
    ),
    mend(
        OPS,
        "let rand = Tensor::rand(0f32, 1f32, xs.shape(), xs.device())?;",
        "if let Some(seeded) = crate::SEEDED_DROPOUT.get() { return seeded(xs, drop_p); }\n@@",
    ),
    mend(OPS, "xs.apply_op1_no_bwd(&SoftmaxLastDim)", "xs.in_f32(|xs| xs.apply_op1(SoftmaxLastDim))"),
    mend(
        OPS,
        "impl candle::CustomOp1 for SoftmaxLastDim {",
        "@@
    fn bwd(&self, _: &Tensor, shares: &Tensor, grad: &Tensor) -> Result<Option<Tensor>> {
        let (shares, weighted) = (shares.detach(), (grad * shares.detach())?);
        Ok(Some((&weighted - shares.broadcast_mul(&weighted.sum_keepdim(D::Minus1)?)?)?))
    }",
    ),
    mend(
        OPS,
        "xs.apply_op2_no_bwd(alpha, &RmsNorm { eps })",
        "if xs.track_op() || alpha.track_op() { return rms_norm_slow(xs, alpha, eps); }\n@@",
    ),
    mend(
        OPS,
        "xs.apply_op3_no_bwd(alpha, beta, &LayerNorm { eps })",
        "if xs.track_op() || alpha.track_op() || beta.track_op() { return layer_norm_slow(xs, alpha, beta, eps); }\n@@",
    ),
    mend(ROTARY, "xs.apply_op3_no_bwd(cos, sin, &RotaryEmb)", "xs.apply_op3(cos, sin, RotaryEmb)"),
    mend(ROTARY, "xs.apply_op3_no_bwd(cos, sin, &RotaryEmbI)", "xs.apply_op3(cos, sin, RotaryEmbI)"),
    mend(ROTARY, "xs.apply_op3_no_bwd(cos, sin, &RotaryEmbThd)", "xs.apply_op3(cos, sin, RotaryEmbThd)"),
    mend(ROTARY, "impl candle::CustomOp3 for RotaryEmb {", ROTATE_BACK),
    mend(ROTARY, "impl candle::CustomOp3 for RotaryEmbI {", ROTATE_BACK),
    mend(ROTARY, "impl candle::CustomOp3 for RotaryEmbThd {", ROTATE_BACK),
];
