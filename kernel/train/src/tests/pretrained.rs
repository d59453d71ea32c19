//! Weights from a folder.

use std::collections::HashMap;

use super::*;

#[test]
fn shards_fill_a_model_as_it_is_built_and_the_rest_is_listed() {
    on_ranks(1, |tape| {
        let folder = tempfile::tempdir()?;
        let (source, filled) = (folder.path().to_str().unwrap(), |value: f32| Tensor::new(&[value; 2], &device()));
        let open = || Params::from_pretrained(Precision::F16, 0, source);
        assert_refused(open(), "has neither model.safetensors nor model.safetensors.index.json");
        let first = HashMap::from([("base.a.LayerNorm.gamma", filled(1.0001)?), ("lm.bias", filled(3.0)?)]);
        candle_core::safetensors::save(&first, folder.path().join("1.safetensors"))?;
        let index =
            r#"{"weight_map": {"base.a.LayerNorm.gamma": "1.safetensors", "base.a.LayerNorm.beta": "2.safetensors"}}"#;
        std::fs::write(folder.path().join("model.safetensors.index.json"), index)?;
        assert_refused(open(), "has no 2.safetensors");
        std::fs::write(folder.path().join("2.safetensors"), "cut")?;
        assert_refused(open(), "2.safetensors is not a whole safetensors file");
        filled(2.0)?
            .to_dtype(DType::BF16)?
            .save_safetensors("base.a.LayerNorm.beta", folder.path().join("2.safetensors"))?;

        let params = open()?;
        assert_refused(params.builder().get(3, "lm.bias"), "lm.bias has the shape [2] in ");
        LayerNorm::new(2, params.builder().pp("a.LayerNorm"))?;
        scalar_trainer(&params, |w, _| Ok(w.clone()))?.build()?;

        assert_eq!(
            ["weight", "bias"].map(|it| values(&params.get(&format!("a.LayerNorm.{it}")).unwrap())),
            [[1.0001; 2], [2.0; 2]]
        );
        assert_eq!([params.missing(), params.unused()], [["w"], ["lm.bias"]]);
        assert_eq!(
            *tape.notices.lock().unwrap(),
            [format!("2 tensors are from {source}.\nMissing, and so new: w\nUnused: lm.bias")]
        );
        assert_refused(
            Params::from_pretrained(Precision::F16, 0, "./absent"),
            "./absent is no folder, and no name on the hub",
        );
        Ok(())
    });
}
