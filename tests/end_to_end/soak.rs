//! Faults at random moments. `scripts/soak` runs many more of them.
//!
//! The loss reads the next fault from a file, so that most faults need only `:step`, and no compiling.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use rustix::process::Signal;

use crate::failures::trainer_for_any_ranks;
use crate::support::{Kernel, eventually, is_running, ranks_command, signal};

const FAULTS: [&str; 6] = ["interrupt", "panic", "skip", "mismatch", "kill", "kill in recovery"];
const FAULTY_LOSS: &str = r#"
        let planted = std::fs::read_to_string("fault").unwrap_or_default();
        let has = |fault: &str| planted == format!("{fault} {} {}", rank(), batch.step());
        assert!(!has("panic"), "planted");
        if !has("skip") {
            world().all_reduce(&Tensor::zeros(1 + has("mismatch") as usize, DType::F32, &device())?, Reduce::Sum)?;
        }
        let logits"#;

struct Soak {
    kernel: Kernel,
    dice: DefaultHasher,
    pids: BTreeSet<u32>,
    shared_files: BTreeSet<String>,
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

#[test]
fn no_fault_hangs_changes_the_weights_or_leaves_anything_behind() {
    let (faults, mut dice) = (setting("RANKBOOK_SOAK_FAULTS", 12), DefaultHasher::new());
    setting("RANKBOOK_SOAK_SEED", 1).hash(&mut dice);
    let mut soak = Soak { kernel: Kernel::start(), dice, pids: BTreeSet::new(), shared_files: BTreeSet::new() };
    let mut done = BTreeMap::new();
    for ranks in 2..=4 {
        let trainer = trainer_for_any_ranks().replace("let logits", FAULTY_LOSS);
        soak.kernel.ok(&format!("{}\n{trainer}", ranks_command(ranks as usize)));
        for index in (0..faults).filter(|index| index * 3 / faults + 2 == ranks) {
            // Each kind comes once before chance takes over.
            let fault = *FAULTS.get(index as usize).unwrap_or(&FAULTS[soak.roll(FAULTS.len() as u64) as usize]);
            soak.suffer(fault, ranks);
            *done.entry(fault).or_insert(0) += 1;
        }
        let ours = soak.kernel.value("let steps = trainer.steps(); params.checksum()?");
        let undisturbed = soak.kernel.value(&(trainer_for_any_ranks() + "trainer.run(steps)?; params.checksum()?"));
        assert_eq!(ours.parse::<u64>().unwrap().to_string(), undisturbed, "on {ranks} ranks");
    }

    let Soak { kernel, pids, shared_files, .. } = soak;
    drop(kernel);
    eventually("every process is gone", || !pids.iter().copied().any(is_running));
    assert_eq!(shared_files.iter().find(|file| std::fs::exists(file).unwrap()), None);
    println!("{done:?}, with {} processes", pids.len());
}

impl Soak {
    fn roll(&mut self, sides: u64) -> u64 {
        self.dice.write_u8(0);
        self.dice.finish() % sides
    }

    fn suffer(&mut self, fault: &str, ranks: u64) {
        let (rank, pause) = (self.roll(ranks) as usize, Duration::from_micros(self.roll(150_000)));
        let (pids, step) = (self.kernel.rank_pids(), self.steps() + 1 + self.roll(30));
        self.take_stock();
        std::fs::write(self.kernel.sandbox.path("fault"), format!("{fault} {rank} {step}")).unwrap();

        // The first line's output shows that the cell has begun, so that an interrupt is for it.
        let ran = self.kernel.run_with_cue(":status\n:step 1000000000", "memory", |kernel| {
            std::thread::sleep(pause);
            match fault {
                "interrupt" => kernel.interrupt(),
                "kill" | "kill in recovery" => signal(pids[rank], Signal::KILL),
                _ => {}
            }
        });

        std::fs::remove_file(self.kernel.sandbox.path("fault")).unwrap();
        let expected = match fault {
            "interrupt" => "interrupted after step",
            "panic" => "panicked: planted",
            "skip" => "the ranks wait for each other",
            "mismatch" => "the ranks disagree on a collective",
            _ => "was killed by SIGKILL",
        };
        assert!(ran.errors.len() == 1 && ran.errors[0].1.contains(expected), "{fault} on rank {rank}: {ran:#?}");
        if fault == "kill in recovery" {
            let pause = Duration::from_micros(self.roll(20_000));
            self.kernel.run_with_cue(":recover", "Started", |kernel| {
                let victim = descendants(kernel.process.id()).into_iter().rfind(|&pid| is_rank(pid));
                std::thread::sleep(pause);
                victim.into_iter().for_each(|pid| signal(pid, Signal::KILL));
            });
        }
        if fault.starts_with("kill") {
            self.kernel.ok(":recover");
            assert!(!pids.into_iter().any(is_running));
        } else if fault != "interrupt" {
            assert_eq!(self.steps(), step - 1);
        }
        self.kernel.ok(":step");
    }

    fn steps(&mut self) -> u64 {
        let status = self.kernel.ok(":status").stdout;
        let steps = status.lines().skip(1).map(|line| line.split_whitespace().nth_back(1).unwrap().replace(',', ""));
        let steps: BTreeSet<String> = steps.collect();
        assert_eq!(steps.len(), 1, "{status}");
        steps.first().unwrap().parse().unwrap()
    }

    /// Notes every process under the kernel, and every file that one has mapped as shared memory.
    fn take_stock(&mut self) {
        for pid in descendants(self.kernel.process.id()) {
            let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
            let shared = maps.lines().filter(|line| line.contains(" rw-s "));
            self.shared_files.extend(shared.filter_map(|line| Some(line[line.find('/')?..].to_owned())));
            self.pids.insert(pid);
        }
    }
}

fn descendants(pid: u32) -> Vec<u32> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let children: String =
        threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok()).collect();
    let children = children.split_whitespace().map(|child| child.parse().unwrap());
    children.flat_map(|child| [child].into_iter().chain(descendants(child))).collect()
}

fn is_rank(pid: u32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.contains("internal\0rank\0"))
}
