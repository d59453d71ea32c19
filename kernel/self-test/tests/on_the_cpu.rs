//! The self-test's own logic, so that a rare hour on a GPU is not spent on its bugs.

use std::process::Command;

fn run(arguments: &[&str]) -> (bool, String) {
    let program = std::env::current_exe().unwrap().with_file_name("../examples/rankbook-self-test");
    let output =
        Command::new(program).args(arguments).output().expect("`cargo test` with no --test builds the program");
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn every_check_passes_on_three_ranks() {
    let (passed, said) = run(&["--cpu", "--ranks", "3", "--mib", "1"]);
    assert!(passed && said.lines().filter(|line| line.starts_with("ok ")).count() == 9, "{said}");
    assert!(said.contains("an infinity on rank 2") && said.ends_with("Every check passed on 3 ranks.\n"), "{said}");
}

#[test]
#[cfg(not(feature = "cuda"))]
fn a_build_without_cuda_never_passes_for_a_gpu() {
    let (passed, said) = run(&[]);
    assert!(!passed && said.starts_with("FAILED  this program was built without CUDA"), "{said}");
}
