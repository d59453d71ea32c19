//! Completions, `:doc`, and the errors that say why a variable is gone.

use crate::support::{assert_has, example_trainer, shared_kernel};

/// Each is the start of an expression that goes on with a member's name.
const RECEIVERS: [&str; 22] = [
    "trainer.",
    "params.",
    "test.",
    "tensor.",
    "world().",
    "Trainer::builder(&params).",
    "Loader::new(test.clone()).",
    "AdamW::new(0.1).",
    "Schedule::constant().",
    "LossScale::dynamic().",
    "Table::new(\"a.csv\").",
    "params.builder().",
    "trainer.step()?.",
    "trainer.evaluate(&test)?.",
    "tensor.to_vec1::<f32>()?.",
    "Checkpoints::new(\"a\").",
    "Trainer::",
    "Params::",
    "Dataset::",
    "Tensor::",
    "Precision::",
    "datasets::",
];

#[test]
fn every_completion_is_one_that_a_cell_can_use() {
    let mut kernel = shared_kernel(1);
    kernel.ok(&(example_trainer() + "let tensor = rand_normal(3)?;"));
    let mut uses = String::new();
    for training in [":status", ":train 100000000"] {
        kernel.ok(training);
        assert_eq!(kernel.complete("trainer.")[..2], ["run", "evaluate"]);
        assert!(
            kernel.complete("tensor.").iter().filter(|name| ["relu", "matmul"].contains(&name.as_str())).count() == 2
        );
        for receiver in RECEIVERS {
            let offered = kernel.complete(receiver);
            assert!(!offered.is_empty() || training != ":status", "{receiver}");
            let call = if receiver.ends_with('.') { "()" } else { "" };
            uses.extend(offered.iter().map(|name| format!("let _ = {receiver}{name}{call};\n")));
        }
    }
    kernel.ok(":pause");

    // Each is called with no arguments, so the compiler may ask for those or for types, or say that it is a public field.
    let unexpected = |errors: &str| {
        let causes = [
            "E0061",
            "E0282",
            "E0283",
            "E0284",
            "E0790",
            "E0277",
            " field, not a method",
            "trait bounds were not satisfied",
        ];
        let is_expected = |error: &&str| causes.iter().any(|cause| error.contains(cause)) && !error.contains("private");
        Vec::from_iter(errors.split("\nerror").filter(|error| !is_expected(error)).map(String::from))
    };
    let errors = kernel.error(&format!("if false {{\n{uses}}}"), "CompileError");
    assert!(unexpected(&errors).is_empty() && errors.matches("E0061").count() > 300, "{:#?}", unexpected(&errors));
    assert_eq!(unexpected(&kernel.error("trainer.core();\ntensor.storage();\ntest.rows();", "CompileError")).len(), 3);

    let documented = kernel.ok(":doc Trainer").stdout;
    assert_has(&documented, "\nfn run(&self, steps: u64) -> Result<()>\n    Takes `steps` more steps");
    assert!(!documented.contains("fn core"), "{documented}");
}

#[test]
fn a_variable_that_is_gone_is_explained_and_the_cure_works() {
    let mut kernel = shared_kernel(1);
    let make = "let (train, test) = datasets::digits()?.split_at(1500);";
    kernel.ok(make);
    let number = kernel.ok("Loader::new(train); Loader::new(test);").reply["execution_count"].clone();

    for name in ["train", "test"] {
        let error = kernel.error(&format!("Loader::new({name});"), "CompileError");
        assert_has(
            &error,
            &format!("help: `{name}` is gone, since cell {number} moved it; run the cell that made it again"),
        );
        assert_has(&error, &format!("pass `{name}.clone()`"));
    }
    kernel.ok(make);
    (0..2).for_each(|_| drop(kernel.ok("Loader::new(train.clone());")));
    kernel.ok(":restart");
    assert_has(&kernel.error("train", "CompileError"), "`train` was dropped when the ranks were restarted");
}
