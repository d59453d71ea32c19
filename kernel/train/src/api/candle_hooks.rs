//! Installs the hooks that the patched candle calls before its own code. See `kernel/candle`.

use candle_core::DType;
use candle_core::hooks::{HOOKS, Hooks};

use crate::core::sharded_weights::SHARDS;
use crate::core::{Context, Group, rank};
use crate::core::{
    forward_context, fused, profiler, random, saved_tensors, stock_gradients, user_calls, weight_version,
};
use crate::model::nn;
use crate::recovery::journal;

pub(crate) fn install() {
    HOOKS.get_or_init(|| Hooks {
        cpu_kernel: fused::candle_ops::compute,
        cpu_copy: fused::candle_ops::copy,
        fused_layer: nn::fused_layer,
        record: saved_tensors::drop_unneeded,
        backward: |node, gradient, all| {
            profiler::note_backward(node);
            stock_gradients::backward(node, gradient, all)
        },
        profile_op: profiler::note_op,
        profile_result: profiler::note_result,
        call: user_calls::note_call,
        broadcast: user_calls::note_broadcast,
        #[cfg(feature = "cuda")]
        gpu_indices: crate::core::gpu::indices::check_for_candle,
        #[cfg(not(feature = "cuda"))]
        gpu_indices: |_, _, _| Ok(None),
        #[cfg(feature = "cuda")]
        gpu_arg_reduce: crate::core::gpu::kernels::arg_reduce,
        #[cfg(not(feature = "cuda"))]
        gpu_arg_reduce: |_, _, _| Ok(None),
        #[cfg(feature = "cuda")]
        gpu_keep_nans: crate::core::gpu::kernels::keep_nans,
        #[cfg(not(feature = "cuda"))]
        gpu_keep_nans: |_, _, _| Ok(()),
        dropout: |x, share| nn::apply_dropout(x, share.into()),
        after_matmul: nn::add_lora,
        read: before_read,
        random: |is_normal, shape, dtype| {
            // A cell's own numbers differ each time that it is run, but its replay draws the same ones again.
            let of_cell = || journal::next_draw().map(|(seed, number)| (seed, vec![rank() as u64, number]));
            let key = random::trainer_key_for_candle()?.or_else(of_cell);
            key.map(|(seed, key)| random::draw_for_candle(seed, &key, is_normal, shape, dtype)).transpose()
        },
        staged: forward_context::staged,
        stage: |buffer, value| {
            if forward_context::try_is_training("batch norm")? {
                forward_context::stage(buffer, value.detach().to_dtype(DType::F32)?);
            }
            Ok(())
        },
    });
}

/// The hook cannot return an error, so a failed all-gather is a panic.
fn before_read(storage_address: usize) {
    weight_version::note_read(storage_address);
    profiler::note_read(storage_address);
    let Some(shard) = SHARDS.at_address(storage_address) else { return };
    let context = Context::current();
    let all_gather = || {
        let purpose = format!("gathering the sharded weight {}, which every rank must use", shard.name);
        Group::world_of(&context).with_purpose(purpose).all_gather_padded(&shard.local, shard.padded_length)
    };
    if let Err(error) = context.gathered.ensure(&shard, all_gather) {
        panic!("{error}");
    }
}
