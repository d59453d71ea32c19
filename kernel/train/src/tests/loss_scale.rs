//! The worked cases of `reference/loss-scale.json`, through a real trainer.

use serde_json::{Value, json};

use super::*;

fn cases(key: &str) -> Vec<Value> {
    let all: Value = serde_json::from_str(include_str!("../../reference/loss-scale.json")).unwrap();
    all[key].as_array().unwrap().clone()
}

fn scale_of(case: &Value) -> LossScale {
    case["settings"].as_object().unwrap().iter().fold(LossScale::dynamic(), |scale, (name, value)| {
        let value = value.as_f64().unwrap();
        match name.as_str() {
            "scale" => LossScale::fixed(value),
            "initial" => scale.initial(value),
            "growth_factor" => scale.growth_factor(value),
            "backoff_factor" => scale.backoff_factor(value),
            "growth_interval" => scale.growth_interval(value as u64),
            "min" => scale.min(value),
            other => panic!("unknown setting {other}"),
        }
    })
}

#[test]
fn the_scale_follows_each_worked_case() {
    for case in cases("cases") {
        on_ranks(1, move |tape| {
            let overflow = std::rc::Rc::new(std::cell::Cell::new(false));
            let planted = overflow.clone();
            let loss = move |w: &Tensor, _: &Batch| w * if planted.get() { f64::NAN } else { 1e-3 };
            let trainer = scalar_trainer(&Params::new(Precision::F32, 0), loss)?.loss_scale(scale_of(&case)).build()?;
            for (entry, expected) in
                case["script"].as_array().unwrap().iter().zip(case["scale_after"].as_array().unwrap())
            {
                overflow.set(entry[0] == "overflow");
                trainer.run(entry[1].as_u64().unwrap() - 1)?;
                assert_eq!(
                    trainer.step()?.next_loss_scale as f32,
                    expected.as_f64().unwrap() as f32,
                    "{}",
                    case["name"]
                );
            }
            let changes = tape.pick(|event| if let Event::ScaleChange(change) = event { Some(change) } else { None });
            assert_eq!(changes, serde_json::from_value::<Vec<_>>(case["changes"].clone()).unwrap());
            assert_eq!(json!([trainer.steps(), trainer.updates()]), json!([case["steps"], case["updates"]]));
            Ok(())
        });
    }
}

#[test]
fn invalid_settings_are_named() {
    on_ranks(1, |_| {
        for case in cases("invalid") {
            let builder = scalar_trainer(&Params::new(Precision::F32, 0), |w, _| w.sqr())?.loss_scale(scale_of(&case));
            assert_refused(builder.build(), &format!("LossScale: {} is ", case["names"].as_str().unwrap()));
        }
        Ok(())
    });
}
