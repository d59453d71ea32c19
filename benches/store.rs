//! Records large runs, and times the real dashboard on them in a pseudo-terminal. `docs/performance.md` has the method.

use std::io::{Read, Write};
use std::process::Command;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use portable_pty::{CommandBuilder, PtySize, native_pty_system};
use rankbook_events::{Event, RunId};
use rankbook_runs::fixture::Fixture;
use rankbook_runs::{State, Store, Writer};
use serde_json::{Value, json};

const RANKBOOK: &str = env!("CARGO_BIN_EXE_rankbook");
const POINTS: u64 = 100_000_000;
/// A rank's loss, step time, five phases, collective and logged value.
const POINTS_OF_A_RANK: u64 = 9;
/// As many steps as a rank sends at once, at about a thousand steps a second.
const STEPS_IN_A_MESSAGE: usize = 50;
/// Every screen, moves, zooms, sorts and overlays.
const KEYS: &str = "hH+++++hH0gnGsmMyjeeee2jSSSSSSS:r1\rH+0eee3HjS4Hjeee5f\r?1i1G";

fn main() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let store = Store::at(Some(folder.path().to_owned())).unwrap();
    // Each run has a process of its own, so that its memory is its own.
    let Some(ranks) = std::env::args().find_map(|argument| argument.parse().ok()) else {
        for ranks in ["8", "1024"] {
            assert!(Command::new(std::env::current_exe().unwrap()).arg(ranks).status().unwrap().success());
        }
        return println!("{:#}", json!([diff(&store), list(&store)]));
    };
    let (mut writer, recorded) = record(&store, ranks);
    let (live, began) = (view(&store), Instant::now());
    let path = writer.seal(State::Finished, None).unwrap();
    let (seal_ms, bytes) = (began.elapsed().as_millis(), path.metadata().unwrap().len());
    let size = json!({ "seal_ms": seal_ms, "bytes_a_point": bytes as f64 / POINTS as f64 });
    println!("{:#}", json!({ "ranks": ranks, "writer": recorded, "file": size, "live": live, "sealed": view(&store) }));
}

/// From 0 to 1, so that no figure compresses well.
fn noise(step: u64, rank: usize, figure: u64) -> f32 {
    let mixed = (step << 20 ^ (rank as u64) << 4 ^ figure).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as f32 / (1 << 24) as f32
}

fn record(store: &Store, ranks: u32) -> (Writer, Value) {
    let steps = POINTS.div_ceil(u64::from(ranks) * POINTS_OF_A_RANK);
    let noisy = Fixture::healthy(ranks, steps).edit(|step, rank, events| {
        for event in events {
            match event {
                Event::Logged { value, .. } => *value = noise(step, rank, 0),
                Event::Collective(call) => call.duration_ns += (noise(step, rank, 1) * 3e4) as u64,
                Event::Step(own) => {
                    own.loss *= 1.0 + noise(step, rank, 2) / 4.0;
                    own.duration_us += (noise(step, rank, 3) * 500.0) as u64;
                    (4..)
                        .zip(&mut own.phases.wall)
                        .for_each(|(figure, ms)| *ms *= 1.0 + noise(step, rank, figure) / 4.0);
                }
                _ => {}
            }
        }
    });
    let fixture = noisy.loss_at(steps / 3, 5, 900.0);
    let mut writer = Writer::create(store, RunId::random(), fixture.setup.clone()).unwrap();
    let (mut events, mut spent) = (fixture.events().peekable(), Duration::ZERO);
    while events.peek().is_some() {
        let mut messages = vec![Vec::new(); ranks as usize];
        let round = events.by_ref().take(ranks as usize * STEPS_IN_A_MESSAGE);
        round.for_each(|(rank, events)| messages[rank as usize].extend(events));
        let began = Instant::now();
        (0..).zip(messages).for_each(|(rank, events)| writer.append(rank, events).unwrap());
        spent += began.elapsed();
    }
    let peak_mb = peak_megabytes(std::process::id());
    (
        writer,
        json!({ "steps": steps, "points_a_second": (POINTS as f64 / spent.as_secs_f64()) as u64, "peak_mb": peak_mb }),
    )
}

fn view(store: &Store) -> Value {
    let pair = native_pty_system().openpty(PtySize { rows: 48, cols: 160, ..PtySize::default() }).unwrap();
    let mut command = CommandBuilder::new(RANKBOOK);
    command.args(["watch".as_ref(), "latest".as_ref(), "--store".as_ref(), store.path().as_os_str()]);
    command.env("LC_ALL", "C.UTF-8");
    let (mut output, mut keyboard) = (pair.master.try_clone_reader().unwrap(), pair.master.take_writer().unwrap());
    let ((sender, written), mut terminal) = (channel(), vt100::Parser::new(48, 160, 0));
    std::thread::spawn(move || {
        let mut bytes = [0; 1 << 16];
        while let Ok(count @ 1..) = output.read(&mut bytes) {
            let _ = sender.send((Instant::now(), bytes[..count].to_vec()));
        }
    });

    let (began, mut first_frame_ms) = (Instant::now(), 0.0);
    let mut child = pair.slave.spawn_command(command).unwrap();
    while !terminal.screen().contents().contains("q quit") || !terminal.screen().contents().contains("loss scale") {
        first_frame_ms = until_quiet(&written, &mut terminal, began);
    }
    let shows_the_spike = terminal.screen().contents().contains("900.0 ┤");
    let mut press = |key: char| {
        let began = Instant::now();
        keyboard.write_all(&[key as u8]).unwrap();
        (until_quiet(&written, &mut terminal, began), key)
    };
    let (slowest_key_ms, slowest_key) = KEYS.chars().map(&mut press).max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();

    let (pid, rest) = (child.process_id().unwrap(), Duration::from_secs(5));
    let before = cpu_seconds(pid);
    std::thread::sleep(rest);
    let figures = json!({
        "first_frame_ms": first_frame_ms, "shows_the_spike": shows_the_spike,
        "slowest_key": slowest_key, "slowest_key_ms": slowest_key_ms, "peak_mb": peak_megabytes(pid),
        "idle_percent": (cpu_seconds(pid) - before) / rest.as_secs_f64() * 100.0, "idle_writes": written.try_iter().count(),
    });
    press('q');
    child.wait().unwrap();
    figures
}

/// Milliseconds from `began` to the last byte of the answer.
fn until_quiet(written: &Receiver<(Instant, Vec<u8>)>, terminal: &mut vt100::Parser, began: Instant) -> f64 {
    let pieces =
        written.recv().into_iter().chain(std::iter::from_fn(|| written.recv_timeout(Duration::from_millis(100)).ok()));
    let (last, _) = pieces.inspect(|(_, bytes)| terminal.process(bytes)).last().unwrap();
    (last - began).as_secs_f64() * 1e3
}

fn peak_megabytes(pid: u32) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6
}

fn cpu_seconds(pid: u32) -> f64 {
    let of_thread = |task: std::io::Result<std::fs::DirEntry>| {
        std::fs::read_to_string(task.ok()?.path().join("schedstat")).ok()?.split(' ').next()?.parse::<f64>().ok()
    };
    std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().filter_map(of_thread).sum::<f64>() / 1e9
}

/// The two runs agree, so every step is compared.
fn diff(store: &Store) -> Value {
    let files = [(); 2].map(|()| record(store, 8).0.seal(State::Finished, None).unwrap());
    let began = Instant::now();
    let compared = Command::new(RANKBOOK).args(["diff", "--json"]).args(&files).output().unwrap();
    let diff_ms = began.elapsed().as_millis();
    assert!(compared.status.success(), "{}", String::from_utf8_lossy(&compared.stderr));
    files.iter().for_each(|file| std::fs::remove_file(file).unwrap());
    json!({ "diff_ms": diff_ms, "steps": serde_json::from_slice::<Value>(&compared.stdout).unwrap()["steps"] })
}

fn list(store: &Store) -> Value {
    let fixture = Fixture::healthy(4, 200);
    for _ in 0..1000 {
        let mut writer = Writer::create(store, RunId::random(), fixture.setup.clone()).unwrap();
        fixture.events().for_each(|(rank, events)| writer.append(rank, events).unwrap());
        writer.seal(State::Finished, None).unwrap();
    }
    let began = Instant::now();
    let listed = Command::new(RANKBOOK).arg("runs").arg("--store").arg(store.path()).output().unwrap().stdout;
    json!({ "list_ms": began.elapsed().as_millis(), "runs": listed.split(|byte| *byte == b'\n').count() - 2 })
}
