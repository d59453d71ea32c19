//! The tensor side of collectives. `rankbook-collective` tests the transport and the arithmetic.

use super::*;

#[test]
fn views_are_read_by_their_strides_and_left_unchanged() {
    on_ranks(2, |tape| {
        let base = Tensor::arange(0_i64, 6, &device())?.affine(1.0, 10.0 * rank() as f64)?.reshape((3, 2))?;
        // [[2, 4], [3, 5]] on rank 0, and 10 more on rank 1.
        let view = base.narrow(0, 1, 2)?.t()?;
        let rows = |tensor: Result<Tensor>| tensor?.to_vec2::<i64>();
        assert_eq!(rows(world().all_reduce(&view, Reduce::Sum))?, [[14, 18], [16, 20]]);
        assert_eq!(rows(world().broadcast(&view, 1))?, [[12, 14], [13, 15]]);
        assert_eq!(rows(world().all_gather(&view))?, [[2, 4], [3, 5], [12, 14], [13, 15]]);
        assert_eq!(rows(world().reduce_scatter(&view, Reduce::Max))?, [[[12, 14]], [[13, 15]]][rank()]);
        assert_eq!(rows(world().all_to_all(&view))?, [[[2, 4], [12, 14]], [[3, 5], [13, 15]]][rank()]);
        assert_eq!(rows(world().all_reduce(&base.narrow(0, 2, 1)?, Reduce::Min))?, [[4, 5]]);
        assert_eq!(base.sum_all()?.to_scalar::<i64>()?, 15 + 60 * rank() as i64);
        assert!(tape.pick(Some).is_empty(), "there is no run to record into");
        Ok(())
    });
}

#[test]
fn scalars_empty_tensors_and_groups() {
    for ranks in [1, 3] {
        on_ranks(ranks, move |_| {
            let (one, empty) = (Tensor::new(1_f32, &device())?, Tensor::zeros((0, 4), DType::F16, &device())?);
            assert_eq!(world().all_reduce(&one, Reduce::Sum)?.to_scalar::<f32>()?, ranks as f32);
            assert_refused(world().all_gather(&one), "all_gather: the tensor is a scalar");
            for result in
                [world().all_gather(&empty), world().reduce_scatter(&empty, Reduce::Sum), world().all_to_all(&empty)]
            {
                assert_eq!(result?.dims(), [0, 4]);
            }
            let group = world().split(rank() % 2)?;
            let last = group.broadcast(&Tensor::new(rank() as u32, &device())?, group.size() - 1)?;
            assert_eq!(last.to_scalar::<u32>()?, if ranks == 1 { 0 } else { [2, 1, 2][rank()] });
            world().barrier()
        });
    }
}
