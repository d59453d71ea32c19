//! The same rows in each format, as `reference/files.py` has written them.

use super::*;

const COLUMNS: [(&str, &[usize]); 3] = [("ids", &[2]), ("weights", &[2]), ("label", &[1])];

fn file(name: &str) -> String {
    format!("{REFERENCE}/files/{name}")
}

#[test]
fn every_format_gives_the_same_rows() -> Result<()> {
    let table = Table::new(file("clicks.csv")).integers("ids", 0..2).floats("weights", 2..4).integers("label", [4]);
    let mindrecord = Records::mindrecord([file("clicks.mindrecord"), file("clicks.mindrecord.db")], &COLUMNS)?;
    for records in [table.records()?, Records::tfrecord([file("clicks.tfrecord")], &COLUMNS)?, mindrecord] {
        let rows = records.read()?;
        assert_eq!(rows["ids"].to_vec2::<i64>()?, [[0, -1], [300, -70_000], [1 << 40, 127], [-129, 5]]);
        assert_eq!(rows["weights"].to_vec2::<f32>()?, [[0.5, 1.0], [1.5, 2.0], [2.5, 3.0], [3.5, 4.0]]);
        assert_eq!(rows["label"].to_vec2::<i64>()?, [[0], [1], [1], [0]]);
    }
    Ok(())
}

#[test]
fn a_mindrecord_that_is_cut_or_misread_is_an_error_with_its_place() -> Result<()> {
    let (folder, whole) = (tempfile::tempdir()?, std::fs::read(file("clicks.mindrecord"))?);
    let read = |bytes: &[u8], columns: &[(&str, &[usize])]| {
        std::fs::write(folder.path().join("own"), bytes)?;
        Records::mindrecord([folder.path().join("own")], columns)?.read()
    };
    for length in [0, 5, 100, whole.len() / 2, whole.len() - 1] {
        assert_refused(read(&whole[..length], &COLUMNS), "own, at byte ");
    }
    assert_refused(read(&std::fs::read(file("clicks.csv"))?, &COLUMNS), "no MindRecord");
    assert_refused(read(&whole, &[("id", &[2])]), "a record has no \"id\"; it has ids, label, weights");
    assert_refused(read(&whole, &[("ids", &[3])]), "\"ids\" has 2 i64, where 1 × i64 [3] are due");
    Ok(())
}
