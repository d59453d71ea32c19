//! Tables through a `Preprocessor`, and predictions back into one. The expected values come from arithmetic.

use super::*;

/// The ages have the mean 30 and the standard deviation 10, and the incomes that are there have 2 and 1.
const TRAIN: &str = "age,income,city,id,bought\n20,1,Oslo,10,no\n40,3,Bern,9,Yes\n20,,oslo,10,no\n40,?,Bern,9,yes\n";

struct Files(tempfile::TempDir);

impl Files {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn table(&self, name: &str, text: &str) -> Table {
        std::fs::write(self.0.path().join(name), text).unwrap();
        Table::new(self.0.path().join(name))
    }

    fn predictions(
        &self,
        preprocessor: &Preprocessor,
        table: &Table,
        outputs: impl candle_core::NdArray,
    ) -> Result<String> {
        let path = self.0.path().join("out.csv");
        preprocessor.write_predictions(table, &Tensor::new(outputs, &device())?, &path)?;
        Ok(std::fs::read_to_string(path)?)
    }
}

fn inputs() -> PreprocessorBuilder {
    Preprocessor::builder().standardize(["age", "income"]).one_hot(["city"]).embed(["id", "age"])
}

#[test]
fn a_second_file_is_transformed_with_the_first_ones_statistics_after_a_save_too() {
    on_ranks(1, |_| {
        let files = Files::new();
        let fitted = inputs().classes("bought").fit(&files.table("train.csv", TRAIN))?;
        let params = Params::new(Precision::F32, 7);
        Mlp::new(&[fitted.features(), 2], params.builder())?;
        fitted.save(&params, files.0.path().join("model"))?;
        params.load(files.0.path().join("model/model.safetensors"))?;

        let clean = "age,income,city,id,bought\n50,2.5,Bern,9,yes\n30,,Rome,11,no\n";
        let as_saved = "Sales\n\nBOUGHT;City;ID;Income;Age\nYES.;bern ;9.0;2,5;50\n;;;;\nNo;Rome;11;NA;30\n";
        for (preprocessor, text) in [(fitted, clean), (Preprocessor::load(files.0.path().join("model"))?, as_saved)] {
            let rows = preprocessor.transform(&files.table("test.csv", text))?;
            assert_eq!(rows["x"].to_vec2::<f32>()?, [[2.0, 0.5, 0.0, 1.0, 0.0], [0.0, 0.0, 1.0, 0.0, 0.0]]);
            assert_eq!(rows["ids"].to_vec2::<u32>()?, [[0, 5], [2, 5]]);
            assert_eq!(rows["y"].to_vec1::<u32>()?, [1, 0]);
            assert_eq!((preprocessor.features(), preprocessor.vocabulary_size()), (5, 6));
            assert_eq!(preprocessor.class_names(), ["no", "Yes"]);
        }
        Ok(())
    });
}

#[test]
fn predictions_stand_beside_their_rows_as_text_and_in_the_targets_unit() {
    on_ranks(1, |_| {
        let files = Files::new();
        let train = files.table("train.csv", TRAIN);
        let classifier = Preprocessor::builder().one_hot(["city"]).classes("bought").fit(&train)?;
        let unlabelled = files.table("new.csv", "city,note\nOslo,=1+1\nBern,-2\n");
        assert_eq!(classifier.transform(&unlabelled)?.columns().len(), 1);

        let expected =
            "city,note,prediction,probability of no,probability of Yes\nOslo,'=1+1,Yes,0.25,0.75\nBern,-2,no,0.5,0.5\n";
        assert_eq!(files.predictions(&classifier, &unlabelled, &[3_f32.ln(), 0.0])?, expected);
        assert_eq!(files.predictions(&classifier, &unlabelled, &[[0.0, 3_f32.ln()], [7.0, 7.0]])?, expected);

        let regression = Preprocessor::builder().standardize(["income"]).target("age").fit(&train)?;
        assert_eq!(regression.transform(&train)?["y"].to_vec2::<f32>()?, [[-1.0], [1.0], [-1.0], [1.0]]);
        let european = files.table("new.csv", "name;income\nZoë;2,5\n");
        assert_eq!(
            files.predictions(&regression, &european, &[[0.25_f32]])?,
            "\u{feff}name;income;prediction\nZoë;2,5;32,5\n"
        );
        Ok(())
    });
}

#[test]
fn mistakes_are_refused_with_their_cause() {
    on_ranks(1, |_| {
        let files = Files::new();
        let train = files.table("train.csv", TRAIN);
        let fitted = inputs().classes("bought").fit(&train)?;
        let by_number = Preprocessor::builder().standardize([0]).one_hot([2]).classes(4).fit(&train)?;
        let transform = |with: &Preprocessor, text: &str| with.transform(&files.table("test.csv", text)).map(drop);
        let many = String::from_iter((0..1001).map(|id| format!("{id},a\n")));
        let many = files.table("many.csv", &format!("id,b\n{many}"));
        let header = "age,income,city,id,bought\n";
        for (outcome, cause) in [
            (inputs().classes("city").fit(&train).map(drop), "city is both an input and the target"),
            (
                Preprocessor::builder().standardize(["city"]).fit(&train).map(drop),
                "line 2: field city is \"Oslo\", which is no plain number",
            ),
            (inputs().fit(&train.clone().missing(0.0)).map(drop), "fills in missing numbers itself"),
            (Preprocessor::builder().one_hot(["id"]).fit(&many).map(drop), "has 1001 different values"),
            (
                transform(&fitted, &format!("{header}1,1,Oslo,9,maybe\n")),
                "\"maybe\", but the training file's classes are no, Yes",
            ),
            (
                transform(&fitted, &format!("{header}1,1,Oslo,9,no\n1,1,Oslo,9,\n")),
                "line 3: field bought is \"\", but the other rows have a target",
            ),
            (
                transform(&fitted, &(header.to_owned() + &"1,1,0150,9,no\n".repeat(20))),
                "no row has any of the training file's values",
            ),
            (transform(&fitted, "age,city,id\n1,Oslo,9\n"), "has no field \"income\""),
            (transform(&fitted, header), "no rows"),
            (transform(&by_number, "age,city,id\n1,Oslo,9\n"), "has 3 fields, but the training file had 5"),
            (files.predictions(&fitted, &train, &[0_f32; 3]).map(drop), "the table has 4 rows"),
            (files.predictions(&fitted, &train, &[0_u32; 4]).map(drop), "before any argmax"),
            (
                files.predictions(&fitted, &train, &[0.0, f32::NAN, 0.0, 0.0]).map(drop),
                "line 3 of the table is not finite",
            ),
            (fitted.write_predictions(&train, &rand_normal(4)?, train.path()), "is the table itself"),
        ] {
            let error = outcome.expect_err(cause).to_string();
            assert!(error.contains(cause), "{error}");
        }
        transform(&by_number, "age,income,city,id\n1,1,Oslo,9\n")
    });
}
