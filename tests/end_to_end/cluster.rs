//! Ranks on two hosts, through a real mpirun. `two_hosts.sh` makes the hosts.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{
    OVER_MPI, RANKBOOK, ROOT, Sandbox, assert_has, parts, printed_accuracy, skips_without, warm_build_folder,
};

const LAUNCH: &str = r#":ranks 2 --launcher "mpirun -np 2 --hostfile hosts""#;

pub fn unshare() -> Command {
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net", "--uts", "--mount"]);
    command
}

fn quickstart_cells() -> Vec<String> {
    let notebook: Value = serde_json::from_str(include_str!("../../notebooks/quickstart.ipynb")).unwrap();
    let code = notebook["cells"].as_array().unwrap().iter().filter(|cell| cell["cell_type"] == "code");
    code.map(|cell| serde_json::from_value::<Vec<String>>(cell["source"].clone()).unwrap().concat()).collect()
}

/// The quickstart as one cell, which takes 300 steps in f32.
fn short_quickstart() -> String {
    let quickstart = quickstart_cells()[1..].join("\n").replace("\nparams\n", "\n");
    quickstart.replace("F16", "F32").replace(":step 8", "trainer.run(8)?;").replace("1992", "292")
}

/// A rankbook whose version differs, made by changing that text in a copy of this one.
fn write_other_version(path: &Path) {
    let (mut program, version) =
        (std::fs::read(RANKBOOK).unwrap(), concat!(env!("CARGO_PKG_VERSION"), " (").as_bytes());
    let places: Vec<usize> =
        program.windows(version.len()).enumerate().filter(|(_, text)| *text == version).map(|(at, _)| at).collect();
    places.into_iter().for_each(|at| program[at] = b'9');
    std::fs::copy(RANKBOOK, path).and_then(|_| std::fs::write(path, program)).unwrap();
}

fn lacks_mpi() -> bool {
    let probe = ["sh", "-c", "ip link set lo up && mpirun --version"];
    skips_without("Open MPI's mpirun, ip, and user namespaces", unshare().args(probe))
}

/// This program runs those tests again, with a network of its own, since mpirun listens on every interface.
#[test]
fn every_failure_and_recovery_is_the_same_over_mpi() {
    if lacks_mpi() {
        return;
    }
    // Builds the runtime while there is a network.
    warm_build_folder();
    let mut tests = unshare();
    tests.args(["sh", "-c", "ip link set lo up && exec \"$@\"", "sh"]).arg(std::env::current_exe().unwrap());
    tests
        .args(["failures::", "recovery::", "soak::", "sharding::a_lost_server", "--test-threads=1"])
        .env(OVER_MPI, "1");
    tests.envs(["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"].map(|name| (name, "1")));
    tests.env("CARGO_NET_OFFLINE", "true");

    let (code, stdout, stderr) = parts(tests.output().unwrap());

    assert!(code == 0 && stdout.contains("soak::"), "{stdout}{stderr}");
}

#[test]
fn training_under_mpich_outlives_a_rank_and_gives_the_weights_of_shared_memory() {
    let mpiexec = std::env::var("RANKBOOK_TEST_MPICH").unwrap_or("mpiexec.hydra".to_owned());
    let isolated = ["sh", "-c", "ip link set lo up && exec \"$@\"", "sh"];
    if skips_without("MPICH, ip, and user namespaces", unshare().args(isolated).args([&mpiexec, "--version"])) {
        return;
    }
    // Builds the runtime while there is a network.
    warm_build_folder();
    let sandbox = Sandbox::new();
    let finish = "trainer.run(50)?; println!(\"weights {} {:?}\", trainer.steps(), params.checksum()?);";
    let cells = [
        &format!(":ranks 2\n{}\n{finish}", short_quickstart()),
        &format!(":ranks 2 --launcher \"'{mpiexec}' -n 2\"\n{}", short_quickstart()),
        "if rank() == 1 { std::process::abort(); }\nworld().barrier()?;",
        &format!(":recover\n{finish}"),
    ];
    sandbox.write_notebook("n.ipynb", &cells);
    let mut command = unshare();
    command.args(isolated).args([RANKBOOK, "run", "n.ipynb", "--allow-errors", "--store", "store"]);
    command.envs([("CARGO_NET_OFFLINE", "true"), ("CUDA_VISIBLE_DEVICES", "")]).current_dir(sandbox.path(""));

    let (_, stdout, stderr) = parts(command.output().unwrap());

    for expected in ["Started 2 ranks on the CPU, over MPI", "was killed by SIGABRT", "rank 0 waited in barrier"] {
        assert_has(&format!("{stdout}{stderr}"), expected);
    }
    let weights: Vec<_> = stdout.lines().filter(|line| line.starts_with("weights 350 ")).collect();
    assert!(weights.len() == 2 && weights[0] == weights[1], "{stdout}{stderr}");
}

/// One kernel serves every scenario, in this order.
#[test]
fn ranks_on_two_hosts() {
    if lacks_mpi() {
        return;
    }
    // Builds the runtime while there is a network, and tells where the cache is.
    let build_folder = warm_build_folder();
    // Open MPI cannot take a space in the path of its ssh.
    let sandbox = Sandbox::named("cluster");
    write_other_version(&sandbox.path("other-version"));
    std::fs::write(sandbox.path("as-other"), "shift\nexec ./other-version \"$@\"\n").unwrap();

    let in_f32 = short_quickstart() + "\nparams.checksum()?";
    let mut cells = vec![format!(":ranks 2\n{in_f32}"), format!("{LAUNCH}\n{in_f32}")];
    cells.extend(quickstart_cells().into_iter().skip(1));
    let first_fault = cells.len();
    cells.extend(
        [
            "assert!(rank() == 0, \"far away\");\nworld().barrier()?;",
            "let view = Tensor::new(&[[1_u8, 2], [3, 4]], \
             &device())?.t()?;\nworld().all_to_all(&view)?.to_vec2::<u8>()?",
            "!ip link set a0 down\ntrainer.run(10)?;",
            "!ip link set a0 up\n:recover\n(trainer.steps(), world().barrier().is_ok())",
            r#":ranks 2 --launcher "mpirun -np 2 --hostfile hosts env OMPI_RANKBOOK_SECRET=$(printf %064d 0)""#,
            r#":ranks 2 --launcher "cd . && NP=1 && mpirun -np $NP --hostfile hosts""#,
            r#":ranks 2 --launcher "mpirun -np 3 --hostfile hosts""#,
            r#":ranks 2 --launcher "absent-launcher""#,
            r#":ranks 1 --launcher "mpirun -np 1 --host 10.77.0.2 sh as-other""#,
            &format!("{LAUNCH}\nif rank() == 1 {{ std::process::abort(); }}\nworld().barrier()?;"),
            // Each host has a rank and a server.
            r#":restart
            :ranks 2 --servers 2 --launcher "mpirun -np 4 --oversubscribe --map-by node --hostfile hosts"
            let [far, near] = [Embedding::builder(9, 2).on_servers(), Embedding::builder(9, 2)].map(|table| {
                let table = table.build(Params::new(Precision::F32, 7).builder()).unwrap();
                table.forward(&Tensor::arange(0_u32, 9, &device()).unwrap()).unwrap().to_vec2::<f32>().unwrap()
            });
            far == near"#,
            "std::env::var(\"RANKBOOK_MPI_LIBRARY\").as_deref() == Ok(\"libmpi.so.40\")",
        ]
        .map(String::from),
    );
    sandbox.write_notebook("n.ipynb", &cells.iter().map(String::as_str).collect::<Vec<_>>());

    let mut command = unshare();
    command.args(["sh", &format!("{ROOT}/tests/end_to_end/two_hosts.sh"), RANKBOOK]);
    command.args(["run", "n.ipynb", "--allow-errors", "--output", "n.ipynb", "--store", "store"]);
    command
        .env("HIDDEN", build_folder.parent().unwrap())
        .envs([("CARGO_NET_OFFLINE", "true"), ("CUDA_VISIBLE_DEVICES", "")])
        .env("RANKBOOK_MPI_LIBRARY", "libmpi.so.40")
        .current_dir(sandbox.path(""));
    let (code, stdout, stderr) = parts(command.output().unwrap());

    assert!(code == 0 && !stderr.contains("left behind"), "{stdout}{stderr}");
    let notebook: Value = serde_json::from_slice(&std::fs::read(sandbox.path("n.ipynb")).unwrap()).unwrap();
    let last = |cell: usize| notebook["cells"][cell]["outputs"].as_array().unwrap().last().unwrap().clone();
    let value =
        |cell| last(cell)["data"]["text/plain"].as_str().unwrap_or_else(|| panic!("{stdout}{stderr}")).to_owned();
    let error = |fault: usize| {
        serde_json::from_value::<Vec<String>>(last(first_fault + fault)["traceback"].clone()).unwrap().join("\n")
    };

    assert_has(&stdout, "Started 2 ranks on the CPU, over MPI: rank 0 on alpha; rank 1 on beta.");
    assert_eq!(
        value(0).parse::<u64>().unwrap(),
        value(1).parse::<u64>().unwrap(),
        "MPI and shared memory give other weights"
    );
    assert!(printed_accuracy(&stdout) >= 0.88);
    let report = sandbox.report(sandbox.report("latest")["parent"].as_str().unwrap());
    assert_eq!(
        json!([report["backend"], report["steps"], report["placement"][1]["host"]]),
        json!(["mpi", 2000, "beta"])
    );
    assert!(report["placement"][1]["peak_memory_mib"].as_f64().unwrap() > 1.0);

    assert_has(&error(0), "rank 1 panicked: far away\n --> cell 9, line 1\n");
    assert_eq!(value(first_fault + 1), "[rank 0] [[1, 3], [1, 3]]\n[rank 1] [[2, 4], [2, 4]]");
    assert_has(&error(2), "rank 1 on beta is lost: its host has been silent for 15 s");
    assert_eq!(value(first_fault + 3), "(2000, true)");
    assert_has(&error(4), "it does not share this rank's secret");
    assert_has(&error(5), "the launcher started a job of 1, but 2 ranks are wanted");
    assert_has(&error(6), "the launcher exited with status 1 before ranks 0-1 had joined\nthe launcher's last output:");
    assert_has(&error(7), "absent-launcher: not found");
    assert_has(&error(8), "beta has rankbook 9");
    assert_has(&error(8), "The earlier ranks were started again, and have their model.");
    assert!(error(9).starts_with("rank 1 on beta was killed by SIGABRT\n"));
    assert_has(&error(9), "\nrank 0 waited in barrier");
    assert_eq!(value(first_fault + 10), "true");
    assert_eq!(value(first_fault + 11), "true", "the other host was not told which library to load");

    let remote_commands = std::fs::read_to_string(sandbox.path("remote-commands")).unwrap();
    assert!(remote_commands.contains("orted") && !remote_commands.contains("SECRET"), "{remote_commands}");
    let left_on_beta: Vec<_> =
        std::fs::read_dir(sandbox.path("beta-tmp")).unwrap().map(|file| file.unwrap().file_name()).collect();
    assert!(!left_on_beta.iter().any(|name| name.to_string_lossy().starts_with("rankbook")), "{left_on_beta:?}");
}
