//! The messaging protocol, as Jupyter's own Python libraries see it.

use crate::support::{ROOT, Sandbox, assert_has, parts, python_with};

#[test]
fn jupyter_kernel_test_and_the_protocols_corners_pass() {
    let sandbox = Sandbox::new();
    let Some(mut python) = python_with("jupyter_kernel_test", &sandbox) else { return };

    let (code, stdout, stderr) =
        parts(python.arg(format!("{ROOT}/tests/jupyter/protocol.py")).arg("-v").output().unwrap());

    assert_eq!(code, 0, "{stdout}{stderr}");
    // The kernel has no pager, and never clears a cell's output.
    assert_has(&stderr, "OK (skipped=2)");
}
