//! Runs the code of the manual's guides, and compares what it shows with what they print.
//!
//! Each `rust` block of a page is a cell, and they run in order. One marked `rust,compile_fail` or `rust,should_panic`
//! must fail. If a `text` block comes next, the cell must show each of its lines, apart from their numbers and any `…`.

use crate::support::{ROOT, shared_kernel};

/// Returns the language and the text of each fenced block.
fn blocks(page: &str) -> Vec<(String, String)> {
    let text = std::fs::read_to_string(format!("{ROOT}/docs/{page}.md")).unwrap();
    let fenced = text.split("\n```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap());
    fenced.map(|(language, text)| (language.to_owned(), text.to_owned())).collect()
}

/// Leaves out what differs between two runs: numbers, ids, plots and the widths of columns.
fn words(text: &str) -> String {
    let is_kept = |word: &&str| word.is_ascii() && !word.contains(|symbol: char| symbol.is_ascii_digit());
    Vec::from_iter(text.split_whitespace().filter(is_kept)).join(" ")
}

/// `files` has the name and the text of each file that the page reads.
fn follow(page: &str, files: &[(&str, String)]) {
    let (mut kernel, blocks) = (shared_kernel(2), blocks(page));
    files.iter().for_each(|(name, text)| std::fs::write(kernel.sandbox.path(name), text).unwrap());
    kernel.ok(":clear");
    assert!(blocks.iter().any(|(language, _)| language == "rust"));
    for (index, (language, code)) in blocks.iter().enumerate().filter(|(_, (language, _))| language.starts_with("rust"))
    {
        let ran = kernel.run(code);
        assert_eq!(ran.errors.is_empty(), language == "rust", "{code}\n{ran:#?}");
        let errors = String::from_iter(ran.errors.iter().map(|(_, text)| text.replace("cell N,", "cell 1,")));
        let shown = [ran.displayed(), ran.stdout, ran.stderr, ran.value.unwrap_or_default(), errors].join("\n");
        let printed = blocks.get(index + 1).filter(|(language, _)| language == "text").map_or("", |(_, text)| text);
        for part in printed.split(['\n', '…']) {
            assert!(words(&shown).contains(&words(part)), "{code}\ndoes not show {part:?}, but:\n{shown}");
        }
    }
    // Other tests share the kernel and its folder.
    kernel.ok(":clear");
    files.iter().for_each(|(name, _)| std::fs::remove_file(kernel.sandbox.path(name)).unwrap());
}

#[test]
fn the_tutorial_shows_what_it_says() {
    follow("tutorial", &[]);
}

#[test]
fn the_guide_for_pytorch_users_shows_what_it_says() {
    follow("from-pytorch", &[]);
}

#[test]
fn the_how_to_guides_show_what_they_say() {
    follow("how-to", &[]);
}

#[test]
fn the_guide_to_tables_runs_on_files_in_the_form_of_the_census() {
    let row = |row: usize, end: &str| {
        let (age, sex, income) = (20 + row % 50, ["Male", "Female"][row % 2], ["<=50K", ">50K"][row % 50 / 25]);
        format!(
            "{age}, Private, {row}, HS-grad, 9, Divorced, ?, Unmarried, White, {sex}, 0, 0, 40, Peru, {income}{end}\n"
        )
    };
    let train = String::from_iter((0..600).map(|it| row(it, ""))) + "\n";
    let test = "|1x3 Cross validator\n".to_owned() + &String::from_iter((0..100).map(|it| row(it, ".")));
    follow("tables", &[("adult.data", train), ("adult.test", test)]);
}
