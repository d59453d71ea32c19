//! What happens to a notebook over a day: cells that change, new crates, and a toolchain that is missing or upgraded.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::failures::{assert_model_is_whole, trainer_for_any_ranks, training};
use crate::support::{Kernel, Sandbox, assert_has, shared_kernel, warm_build_folder};

fn write_script(path: &Path, script: &str) {
    std::fs::write(path, format!("#!/bin/sh\n{script}\n")).unwrap();
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o755)).unwrap();
}

#[test]
fn a_cell_run_twice_and_a_changed_function_or_model_take_effect() {
    let mut kernel = shared_kernel(2);
    let model = |layers: &str, forward: &str| {
        format!(
            "struct Net {{ layers: {layers} }}
impl Module for Net {{ fn forward(&self, x: &Tensor) -> Result<Tensor> {{ {forward} }} }}
let params = Params::new(Precision::F32, 1);
let net = Net {{ layers: Mlp::new(&[1, 1], params.builder())?.into() }};
net.forward(&Tensor::new(&[[3_f32]], &device())?)?.sum_all()?.to_scalar::<f32>()?"
        )
    };
    let squares = model("Box<Mlp>", "x.sqr()");
    assert_eq!([kernel.value(&squares), kernel.value(&squares)], ["9.0", "9.0"]);
    assert_eq!(kernel.value(&model("Box<Mlp>", "x.neg()")), "-3.0");
    assert_eq!(kernel.value(&model("Option<Mlp>", "x + 1.0")), "4.0");

    kernel.ok("fn rate() -> u8 { 1 }\nfn twice() -> u8 { 2 * rate() }");
    assert_eq!(kernel.value("fn rate() -> u8 { 5 }\ntwice()"), "10");
    kernel.ok(":clear");
}

#[test]
fn a_redefined_type_drops_its_variables_and_crashes_nothing() {
    let mut kernel = shared_kernel(2);
    let first =
        "struct Inner { field: u32 }\nstruct Outer(Inner);\nlet old = Outer(Inner { field: 1 });\nlet other = 2;";
    kernel.ok(first);
    assert_eq!(kernel.ok(first).stderr, "");
    kernel.error("struct Inner { field: Absent }", "CompileError");
    assert_eq!(kernel.value("old.0.field"), "1");

    let ran = kernel.ok("struct Inner { field: String }");

    assert_eq!(ran.stderr, "This cell redefines their types, so these variables were dropped: old\n");
    assert_eq!(kernel.ok(":vars").stdout, "other: i32\n");
    kernel.ok("mod inside { pub struct Rate(pub u64); }\nlet rate = inside::Rate(3);");
    assert_has(&kernel.ok("mod inside { pub struct Rate(pub f64); }").stderr, "were dropped: rate");
}

#[test]
fn a_dependency_on_candle_reaches_the_runtimes_own_copy() {
    let mut kernel = shared_kernel(2);
    kernel.ok("let x = candle_core::Var::new(2_f32, &device())?;");
    kernel
        .ok(":dep own = { package = \"candle-core\", version = \"0.11\" }\nlet y = own::Var::new(5_f32, &device())?;");
    assert_eq!(kernel.value("x.mul(&y)?.backward()?.get(&x).unwrap().to_scalar::<f32>()?"), "5.0");
    assert_has(&kernel.ok(":clear").stdout, "Dropped: x, y.");
    assert_has(&kernel.error("own::DType::F32", "CompileError"), "`own`");
}

#[test]
fn beside_a_model_a_crate_is_added_unless_it_would_change_the_runtime() {
    let mut kernel = training(2);
    let folder = kernel.sandbox.path("my layers");
    std::fs::create_dir_all(folder.join("src")).unwrap();
    let manifest =
        "[package]\nname = \"layers\"\nedition = \"2024\"\n[dependencies]\ncandle-core = \"0.11\"\n[workspace]\n";
    std::fs::write(folder.join("Cargo.toml"), manifest).unwrap();
    let code = "use candle_core::*; pub fn square(x: &Tensor) -> Result<Tensor> { x.sqr() }";
    std::fs::write(folder.join("src/lib.rs"), code).unwrap();
    let pids = kernel.rank_pids();

    let refused = kernel.error(":dep serde_json = { version = \"1\", features = [\"raw_value\"] }", "CommandError");
    kernel.error(":dep absent = { path = \"absent\" }", "CommandError");
    kernel.ok(":dep layers = { path = \"my layers\" }\nlet x = candle_core::Var::new(3_f32, &device())?;");

    assert_has(&refused, "that crate changes a part of the ranks' runtime, and they hold a model");
    assert_eq!(kernel.value("layers::square(&x)?.backward()?.get(&x).unwrap().to_scalar::<f32>()?"), "6.0");
    assert_eq!(kernel.rank_pids(), pids);
    kernel.ok(":recover");
    assert_model_is_whole(&mut kernel);
    kernel.ok(":clear");
}

/// A second kernel beside the shared one, with spaces in its cache's path. Its cargo and rustc are scripts.
#[test]
fn a_first_build_that_is_cut_short_goes_on_and_an_upgrade_of_rust_keeps_the_model() {
    let sandbox = Sandbox::new();
    let (tools, cut) = (sandbox.path("bin"), sandbox.path("cut"));
    std::fs::create_dir(&tools).unwrap();
    let real = |tool: &str| Path::new(env!("CARGO")).with_file_name(tool);
    write_script(&tools.join("rustup"), &format!("echo {tools:?}/$2"));
    write_script(&tools.join("cargo"), &format!("exec {:?} \"$@\"", real("cargo")));
    // It kills the first cargo that comes to the runtime.
    let rustc = format!(
        "case \"$*\" in *'--crate-name rankbook_runtime'*) mkdir {cut:?} 2> /dev/null && kill -KILL $PPID;; esac\nexec {:?} \"$@\"",
        real("rustc")
    );
    write_script(&tools.join("rustc"), &rustc);
    let path = std::env::join_paths(
        [tools.clone()].into_iter().chain(std::env::split_paths(&std::env::var_os("PATH").unwrap())),
    );
    let (warm, cache) = (warm_build_folder(), sandbox.path("a cache"));
    let pool = cache.join(warm.parent().unwrap().file_name().unwrap());
    std::fs::create_dir_all(&pool).unwrap();
    // It fails if another test's kernel removes a file of its cell meanwhile, which does no harm.
    std::process::Command::new("cp").arg("-a").arg(warm).arg(pool.join("0")).output().unwrap();
    std::fs::write(pool.join("0/kernel/runtime/src/lib.rs"), "// stale, so it is built again").unwrap();
    std::fs::write(pool.join("0/kernel/train/src/group.rs"), "// another release's, which would clash").unwrap();
    let mut kernel = Kernel::start_with(sandbox, &[("PATH", &path.unwrap()), ("RANKBOOK_CACHE", cache.as_os_str())]);

    assert_has(&kernel.error("1", "KernelError"), "it goes on from here when you try again");
    kernel.ok(&format!("fn own() -> u8 {{ 2 }}\n{}trainer.run(5)?;", trainer_for_any_ranks()));
    assert_eq!(shared_kernel(1).value("fn own() -> u8 { 1 }\nown()"), "1");

    write_script(&tools.join("rustc"), &rustc);

    assert_has(&kernel.error("1", "CompileError"), "Rust has been upgraded since the ranks started");
    kernel.ok(":step");
    assert_has(&kernel.ok(":recover").stdout, "digits goes on after step 6.");
    assert_eq!(kernel.value("own()"), "2");
    assert_model_is_whole(&mut kernel);
}

#[test]
fn a_missing_part_of_the_toolchain_is_named_with_its_cure() {
    let sandbox = Sandbox::new();
    let tools = sandbox.path("bin");
    std::fs::create_dir(&tools).unwrap();
    let mut kernel = Kernel::start_with(
        sandbox,
        &[("PATH", tools.as_os_str()), ("CARGO_HOME", tools.as_os_str()), ("RUST_SRC_PATH", "".as_ref())],
    );
    let add = |name: &str, script: &str| write_script(&tools.join(name), script);
    let rustc =
        |release: &str| format!("case $1 in -vV) printf 'host: h\\nrelease: {release}\\n';; *) echo /absent;; esac");

    assert_has(
        &kernel.error("1", "KernelError"),
        "cargo is not on the PATH, and rankbook needs it to compile cells\nhelp: install Rust",
    );
    add("cargo", "");
    add("rustc", &rustc("1.80.0"));
    assert_has(
        &kernel.error("1", "KernelError"),
        "rustc is version 1.80.0, but rankbook needs 1.95 or newer\nhelp: run `rustup update stable`",
    );
    add("rustc", &rustc("1.100.0"));
    assert_has(&kernel.error("1", "KernelError"), "there is no `cc` on the PATH");
    add("cc", "");
    assert_has(&kernel.error("1", "KernelError"), "help: run `rustup component add rust-src`");
}
