//! Writers that are killed or hidden, and folders of an earlier version, with file locks and without.
//!
//! These are apart from the other tests, since a process that starts children briefly shares its locks with them.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rankbook_events::RunId;
use rankbook_runs::fixture::Fixture;
use rankbook_runs::{Error, Run, RunReader, State, Store, StreamItem, Writer, export};
use rustix::io::Errno;
use tempfile::TempDir;

/// Set for this program when it is a writer. It names the store.
const WRITER_STORE: &str = "CRASHES_WRITER_STORE";
const SLED_ID: &str = "5d052751144f";
const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

fn new_store() -> (TempDir, Store) {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::at(Some(folder.path().join("lockless"))).unwrap();
    (folder, store)
}

fn csv(run: &Run) -> String {
    let mut csv = Vec::new();
    export::csv(run, &mut csv).unwrap();
    String::from_utf8(csv).unwrap()
}

fn latest(store: &Store) -> Result<Run, Error> {
    store.load(&store.find("latest")?)
}

fn fixture() -> Fixture {
    Fixture::healthy(2, 300)
}

fn has_locks(folder: &Path) -> bool {
    tempfile::NamedTempFile::new_in(folder).unwrap().as_file().try_lock().is_ok()
}

fn this_program(arguments: &[&str]) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(arguments);
    command
}

/// Another process, which has recorded the fixture and has not sealed it.
struct WriterProcess {
    child: Child,
    address_file: PathBuf,
}

impl WriterProcess {
    fn start(store: &Store) -> Self {
        let mut command = this_program(&["--exact", "a_killed_writers_run_is_sealed_whole_by_many_viewers_at_once"]);
        let mut child =
            command.env(WRITER_STORE, store.path()).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().ends_with("recorded")));
        let id = store.ids().unwrap().pop_first().unwrap();
        Self { child, address_file: store.path().join(format!("{id}.live/writer.json")) }
    }

    fn serve(store: PathBuf) {
        let mut writer = Writer::create(&Store::at(Some(store)).unwrap(), RunId::random(), fixture().setup).unwrap();
        fixture().events().for_each(|(rank, events)| writer.append(rank, events).unwrap());
        std::io::stdout().write_all(b"recorded\n").unwrap();
        std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
    }

    fn address(&self) -> serde_json::Value {
        serde_json::from_slice(&std::fs::read(&self.address_file).unwrap()).unwrap()
    }

    fn hide_socket(&self) {
        std::fs::remove_file(self.address()["socket"].as_str().unwrap()).unwrap();
    }
}

/// It is killed with SIGKILL.
impl Drop for WriterProcess {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

#[test]
fn a_run_is_recorded_listed_watched_and_sealed() {
    let (_folder, store) = new_store();
    let mut writer = Writer::create(&store, RunId::random(), fixture().setup).unwrap();
    let mut viewer = RunReader::new(&store, &store.list().unwrap().runs[0]);
    let Ok(StreamItem::Snapshot(mut watched)) = viewer.read() else { panic!("the first item is the whole run") };

    fixture().events().for_each(|(rank, events)| writer.append(rank, events).unwrap());
    while watched.steps() < 300 {
        let Ok(StreamItem::Update(update)) = viewer.read() else { panic!("no snapshot is due") };
        watched.apply(update);
    }
    writer.seal(State::Finished, None).unwrap();

    let (sealed, expected) = (latest(&store).unwrap(), csv(&fixture().run(State::Finished)));
    assert!(sealed.state == State::Finished && csv(&sealed) == expected && csv(&watched) == expected);
}

/// Every writer of these tests begins here.
#[test]
fn a_killed_writers_run_is_sealed_whole_by_many_viewers_at_once() {
    if let Some(store) = std::env::var_os(WRITER_STORE) {
        return WriterProcess::serve(store.into());
    }
    let (_folder, store) = new_store();
    drop(WriterProcess::start(&store));

    let view = || latest(&store).map(|run| (run.state, run.reason.clone(), csv(&run))).unwrap();
    let seen = std::thread::scope(|scope| [(); 8].map(|()| scope.spawn(view)).map(|viewer| viewer.join().unwrap()));

    let expected = (State::Crashed, Some("its kernel died".to_owned()), csv(&fixture().run(State::Finished)));
    assert!(seen.iter().all(|seen| *seen == expected));
    assert_eq!(std::fs::read_dir(store.path()).unwrap().count(), 1);
}

#[test]
fn a_writer_whose_socket_is_hidden_is_live_until_it_is_killed() {
    let (_folder, store) = new_store();
    let writer = WriterProcess::start(&store);
    writer.hide_socket();
    assert_eq!(store.find("latest").unwrap().ending.state, State::Live);
    drop(writer);
    assert_eq!(store.find("latest").unwrap().ending.state, State::Crashed);
}

#[test]
fn a_writer_of_another_container_or_boot_is_taken_for_dead_only_on_the_word_of_a_lock() {
    let (_folder, store) = new_store();
    let writer = WriterProcess::start(&store);
    let (mut address, address_file) = (writer.address(), writer.address_file.clone());
    address["name_scope"] = "another".into();
    std::fs::write(&address_file, address.to_string()).unwrap();
    writer.hide_socket();
    assert_eq!(store.find("latest").unwrap().ending.state, State::Live);

    drop(writer);

    if !has_locks(store.path()) {
        assert_eq!(store.find("latest").unwrap().ending.state, State::Live);
        std::fs::remove_file(address_file).unwrap();
    }
    assert_eq!(latest(&store).map(|run| (run.state, run.steps())).unwrap(), (State::Crashed, 300));
}

/// Copies in the folder that a writer with sled left when it was killed.
fn store_with_sled_folder() -> (TempDir, Store) {
    let (folder, store) = new_store();
    let (fixture, live) = (Path::new(FIXTURES).join("sled.live"), store.path().join(format!("{SLED_ID}.live")));
    std::fs::create_dir_all(live.join("db")).unwrap();
    for name in ["blocks", "snapshot", "db/conf", "db/db"] {
        std::fs::copy(fixture.join(name), live.join(name)).unwrap();
    }
    let address = serde_json::json!({"host": rankbook_runs::host_name(), "pid": i32::MAX, "socket": "/absent"});
    std::fs::write(live.join("writer.json"), address.to_string()).unwrap();
    (folder, store)
}

#[test]
fn a_folder_with_sled_is_sealed_whole() {
    let (_folder, store) = store_with_sled_folder();
    let run = latest(&store).unwrap();
    assert_eq!((run.state, run.reason.as_deref()), (State::Crashed, Some("its kernel died")));
    assert_eq!(csv(&run), std::fs::read_to_string(Path::new(FIXTURES).join("sled.csv")).unwrap());
    assert_eq!(std::fs::read_dir(store.path()).unwrap().count(), 1);
}

#[test]
fn a_folder_whose_sled_is_ruined_is_kept() {
    let (_folder, store) = store_with_sled_folder();
    std::fs::write(store.path().join(format!("{SLED_ID}.live/db/db")), vec![0x5a; 1 << 20]).unwrap();
    assert!(latest(&store).unwrap().reason.unwrap().contains("its folder is kept as"));
    assert!(store.path().join(format!("{SLED_ID}.damaged/db/db")).exists());
}

/// Runs this file's tests again, with a library that makes `flock` fail in their stores.
#[test]
fn all_of_that_holds_with_no_file_locks() {
    if std::env::var_os("FLOCK_ERRNO").is_some() {
        let (_folder, store) = new_store();
        store.make_folder().unwrap();
        return assert!(!has_locks(store.path()));
    }
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("no_flock.so");
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", &format!("{FIXTURES}/no_flock.c"), "-o"]).arg(&library);
    assert!(compiler.status().unwrap().success());
    for errno in [Errno::NOSYS, Errno::NOLCK, Errno::OPNOTSUPP] {
        let mut tests = this_program(&[]);
        let output = tests.env("LD_PRELOAD", &library).env("FLOCK_ERRNO", errno.raw_os_error().to_string()).output();
        let output = output.unwrap();
        assert!(output.status.success(), "with {errno}:\n{}", String::from_utf8_lossy(&output.stdout));
    }
}
