use serde_json::{Value, json};

use crate::support::{Sandbox, assert_has, parts};

#[test]
fn run_stops_at_the_first_failing_cell_and_still_writes_its_output() {
    let sandbox = Sandbox::new();
    sandbox.write_notebook(
        "a b.ipynb",
        &[":ranks 2\nprintln!(\"{}\", world_size()); 6 * 7", "", "assert!(rank() < 2);", "println!(\"never\");"],
    );

    let (code, stdout, stderr) = sandbox.run(&["run", "a b.ipynb", "--ranks", "3", "--watch", "--output", "a b.ipynb"]);

    assert_eq!(code, 1);
    assert!(
        stdout.ends_with("--ranks 3 overrides `:ranks 2`.\nStarted 3 ranks on the CPU, over shared memory. No GPU was found.\n3\n42\n"),
        "{stdout}"
    );
    assert_has(&stderr, "rank 2 panicked: assertion failed: rank() < 2\n --> cell 2, line 1\n");
    assert!(stderr.ends_with("error: cell 2 of a b.ipynb failed\n"), "{stderr}");
    let written: Value = serde_json::from_slice(&std::fs::read(sandbox.path("a b.ipynb")).unwrap()).unwrap();
    let last_output =
        |cell: usize| written["cells"][cell]["outputs"].as_array().unwrap().last().cloned().unwrap_or_default();
    assert_eq!(
        last_output(0),
        json!({ "output_type": "execute_result", "execution_count": 1, "data": { "text/plain": "42" }, "metadata": {} })
    );
    assert_eq!(
        json!([last_output(2)["ename"], last_output(3), written["metadata"]]),
        json!(["Panic", null, { "own": 1 }])
    );
}

#[test]
fn allow_errors_goes_on_and_a_store_that_cannot_be_written_stops_nothing() {
    let sandbox = Sandbox::new();
    std::fs::write(sandbox.path("store"), "a file in the way").unwrap();
    sandbox.write_notebook("n.ipynb", &["absent", &crate::support::example().concat(), "world_size()"]);

    let (code, stdout, stderr) =
        parts(sandbox.command(&["run", "n.ipynb", "--allow-errors"]).env("RANKBOOK_RANKS", "4").output().unwrap());

    assert_eq!(code, 0, "{stderr}");
    assert_has(&stdout, "[####################] step 300/300  ");
    assert!(stdout.ends_with("\n4\n") && crate::support::printed_accuracy(&stdout) > 0.88, "{stdout}");
    assert_has(&stderr, "warning: this run is not recorded: cannot record a run in ");
}

#[test]
fn bad_input_is_named_before_any_kernel_starts() {
    let sandbox = Sandbox::new();
    sandbox.stdout(&["new", "q.ipynb"]);
    let quickstart = std::fs::read_to_string(sandbox.path("q.ipynb")).unwrap();
    for (name, contents) in [
        ("cut", &quickstart[..100]),
        ("list", "[]"),
        ("old", r#"{"nbformat": 3}"#),
        ("python", &quickstart.replace("\"rust\"", "\"python\"")),
    ] {
        std::fs::write(sandbox.path(name), contents).unwrap();
    }
    for (arguments, code, expected) in [
        (&["new", "q.ipynb"][..], 1, "q.ipynb already exists"),
        (&["new", "r.ipynb", "--from", "other"], 2, "possible values: quickstart"),
        (&["run", "absent"], 1, "cannot read absent: No such file"),
        (&["run", "cut"], 1, "cut is not a Jupyter notebook: EOF"),
        (&["run", "list"], 1, "list is not a Jupyter notebook"),
        (&["run", "old"], 1, "old has version 3 of the notebook format"),
        (&["run", "python"], 1, "python is a python notebook"),
        (&["run", "q.ipynb", "--output", "absent/out.ipynb"], 1, "cannot write absent/out.ipynb"),
        (&["run", "q.ipynb", "--ranks", "0"], 2, "0 is not in 1..=256"),
        (&["kernel", "list"], 1, "cannot read the connection file list"),
        (&["report", "latest"], 1, "there are no runs in"),
        (&["report", "q.ipynb"], 1, "q.ipynb is not a rankbook run"),
        (&["watch"], 2, "the dashboard needs a terminal\nhelp: `rankbook report RUN`"),
    ] {
        let (actual, _, stderr) = sandbox.run(arguments);
        assert_has(&stderr, expected);
        assert_eq!(actual, code, "{arguments:?}");
    }
    assert_eq!(sandbox.stdout(&["runs", "--json"]), "[]\n");
}

#[test]
fn doctor_names_each_missing_part_with_its_cure() {
    let sandbox = Sandbox::new();
    sandbox.stdout(&["install", "--prefix", "prefix"]);
    assert_has(&sandbox.stdout(&["doctor"]), "ok      toolchain  rustc 1.");

    std::fs::write(sandbox.path("file"), "").unwrap();
    let mut doctor = sandbox.command(&["doctor", "--store", "file/store"]);
    let (code, stdout, stderr) =
        parts(doctor.env("PATH", "").env("CARGO_HOME", "file").env("RANKBOOK_CACHE", "file/cache").output().unwrap());

    assert_eq!((code, stderr.as_str()), (1, "error: 3 of the checks failed\n"));
    for cure in ["with --store or RANKBOOK_STORE", "install Rust from", "set RANKBOOK_CACHE", "install Open MPI"] {
        assert_has(&stdout, cure);
    }
}
