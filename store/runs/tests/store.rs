//! Recording, sealing and reading, with real files and sockets.

use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rankbook_events::{Event, Origin, Resumption, RunId};
use rankbook_runs::fixture::Fixture;
use rankbook_runs::{Error, Run, State, Store, Stream, Update, Writer, export, report};

fn new_store() -> (tempfile::TempDir, Store) {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::at(Some(folder.path().join("a store"))).unwrap();
    (folder, store)
}

fn record(store: &Store, fixture: &Fixture) -> Writer {
    let mut writer = Writer::create(store, RunId::random(), fixture.setup.clone()).unwrap();
    fixture.updates().for_each(|(rank, events)| writer.append(rank as u32, events).unwrap());
    writer
}

/// Leaves a live folder with no writer, and gives its run's id.
fn abandon(store: &Store) -> String {
    let _writer = record(store, &eventful());
    store.find("latest").unwrap().header.id
}

fn load(store: &Store, wanted: &str) -> Result<Run, Error> {
    store.load(&store.find(wanted)?)
}

fn csv(run: &Run) -> String {
    let mut csv = Vec::new();
    export::csv(run, &mut csv).unwrap();
    String::from_utf8(csv).unwrap()
}

fn eventful() -> Fixture {
    Fixture::healthy(2, 20).overflow([5], Origin::Forward, &[1])
}

#[test]
fn a_run_reads_the_same_live_and_sealed_into_one_file() {
    let (_folder, store) = new_store();
    let (writer, expected) = (record(&store, &eventful()), csv(&eventful().run(State::Finished)));
    let id = store.find("latest").unwrap().header.id;
    let live = store.find("latest").unwrap();
    assert_eq!((live.ending.state, live.ending.steps), (State::Live, 20));
    assert_eq!(csv(&store.load(&live).unwrap()), expected);

    let path = writer.seal(State::Failed, Some("why".to_owned())).unwrap();

    assert_eq!(std::fs::read_dir(store.path()).unwrap().count(), 1);
    for run in [
        store.load(&live),
        load(&store, &id[..4]),
        load(&store, "digits"),
        load(&new_store().1, path.to_str().unwrap()),
    ] {
        let run = run.unwrap();
        assert_eq!((run.state, run.reason.as_deref(), csv(&run)), (State::Failed, Some("why"), expected.clone()));
    }
}

#[test]
fn a_follower_gets_each_event_once_and_a_frozen_one_holds_nobody_up() {
    let (_folder, store) = new_store();
    let fixture = Fixture::healthy(2, 3000);
    let mut writer = Writer::create(&store, RunId::random(), fixture.setup.clone()).unwrap();
    let mut stream = Stream::open(&store, &store.find("latest").unwrap()).unwrap();
    let mut run = stream.catch_up().unwrap();

    // Far more than a socket holds, while the follower reads nothing.
    fixture.updates().for_each(|(rank, events)| writer.append(rank as u32, events).unwrap());
    let first = stream.read().unwrap();
    assert!(matches!(first, Update::Events { rank: 0, .. }));
    run.apply(first);
    writer.seal(State::Finished, None).unwrap();
    while run.state == State::Live {
        run.apply(stream.read().unwrap());
    }

    assert_eq!(report::json(&run)["collectives"][0]["calls"], 3000);
    assert_eq!(csv(&run), csv(&fixture.run(State::Finished)));
}

#[test]
fn a_run_whose_writer_is_gone_opens_as_crashed() {
    let (_folder, store) = new_store();
    drop(record(&store, &eventful()));
    let run = load(&store, "latest").unwrap();
    assert_eq!((run.state, csv(&run)), (State::Crashed, csv(&eventful().run(State::Finished))));
    assert_eq!(std::fs::read_dir(store.path()).unwrap().count(), 1);
}

#[test]
fn a_live_run_of_another_host_is_left_alone() {
    let (_folder, store) = new_store();
    let id = abandon(&store);
    let address = store.path().join(format!("{id}.live/writer.json"));
    std::fs::write(&address, r#"{"host": "another-host", "pid": 1, "socket": "/absent"}"#).unwrap();
    assert_eq!(store.find("latest").unwrap().ending.state, State::Live);
    assert!(matches!(load(&store, "latest"), Err(Error::Elsewhere { host, .. }) if host == "another-host"));
    std::fs::remove_file(address).unwrap();
    assert_eq!(load(&store, "latest").unwrap().state, State::Crashed);
}

#[test]
fn a_name_finds_its_newest_run_and_a_bad_file_hides_no_other() {
    let (_folder, store) = new_store();
    assert!(matches!(store.find("latest"), Err(Error::NoRuns { .. })));
    for steps in [1, 2] {
        record(&store, &Fixture::healthy(1, steps)).seal(State::Finished, None).unwrap();
    }
    ["xy1.rkb", "xy2.rkb"].iter().for_each(|name| std::fs::write(store.path().join(name), "step,loss").unwrap());

    assert_eq!(store.find("digits").unwrap().ending.steps, 2);
    assert!(matches!(store.find("xy"), Err(Error::Ambiguous { .. })));
    assert!(matches!(store.find("xy1"), Err(Error::NotARun { .. })));
    assert!(matches!(store.find("other"), Err(Error::NoSuchRun { .. })));
    let listing = store.list().unwrap();
    assert_eq!((listing.runs.len(), listing.unreadable.len()), (2, 2));
}

#[test]
fn a_damaged_run_is_not_passed_over_for_an_older_one() {
    let (_folder, store) = new_store();
    let [_, newest] =
        [1, 2].map(|steps| record(&store, &Fixture::healthy(1, steps)).seal(State::Finished, None).unwrap());
    let file = std::fs::File::options().write(true).open(newest).unwrap();
    file.set_len(file.metadata().unwrap().len() - 10).unwrap();
    assert!(["latest", "digits"].iter().all(|wanted| matches!(store.find(wanted), Err(Error::Damaged { .. }))));
}

#[test]
fn a_crashed_run_ends_at_the_last_step_that_every_rank_reported() {
    let (_folder, store) = new_store();
    let (fixture, mut writer) = (eventful(), Writer::create(&store, RunId::random(), eventful().setup).unwrap());
    // Rank 0's word that step 5 was skipped never arrives.
    let arrived = fixture.updates().enumerate().filter(|(index, (rank, _))| *rank == 1 || *index < 8);
    arrived.for_each(|(_, (rank, events))| writer.append(rank as u32, events).unwrap());
    drop(writer);
    let run = load(&store, "latest").unwrap();
    assert_eq!((store.find("latest").unwrap().ending.steps, run.steps(), run.updates_until(20)), (4, 4, 4));
}

#[test]
fn a_database_that_cannot_be_read_is_kept() {
    let (_folder, store) = new_store();
    let id = abandon(&store);
    let database = store.path().join(format!("{id}.live/db/db"));
    std::fs::remove_file(&database).and_then(|()| std::fs::write(&database, vec![0x5a; 1 << 20])).unwrap();
    assert!(load(&store, "latest").unwrap().reason.unwrap().contains("its database is kept in"));
    assert!(store.path().join(format!("{id}.damaged/db/db")).exists());
}

const VERSION_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/version-1.rkb");

fn load_bytes(bytes: &[u8]) -> Result<Run, Error> {
    let (folder, store) = new_store();
    let path = folder.path().join("copy.rkb");
    std::fs::write(&path, bytes).unwrap();
    load(&store, path.to_str().unwrap())
}

/// The fixture is a real run. It must open whole in every later release.
#[test]
fn version_1_opens() {
    let run = load(&new_store().1, VERSION_1).unwrap();
    let stored = |extension| std::fs::read_to_string(Path::new(VERSION_1).with_extension(extension)).unwrap();
    assert_eq!(csv(&run), stored("csv"));
    let (report, then) = (report::json(&run), serde_json::from_str::<serde_json::Value>(&stored("json")).unwrap());
    for key in [
        "id",
        "name",
        "state",
        "started",
        "ranks",
        "precision",
        "steps",
        "updates",
        "loss",
        "scale",
        "overflows",
        "collectives",
        "placement",
    ] {
        assert_eq!(report[key], then[key], "{key}");
    }
    assert_eq!(run.loss_replacements, [10]);
}

#[test]
fn a_newer_version_is_refused_by_name() {
    let mut bytes = std::fs::read(VERSION_1).unwrap();
    bytes[8] = 9;
    let message = load_bytes(&bytes).unwrap_err().to_string();
    assert!(
        message.ends_with(
            "has version 9 of the run format, but this rankbook reads up to version 1\nhelp: upgrade rankbook"
        ),
        "{message}"
    );
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn a_cut_or_flipped_file_is_an_error(place: prop::sample::Index, bit in 0_u8..8) {
        let mut bytes = std::fs::read(VERSION_1)?;
        let place = place.index(bytes.len());
        prop_assert!(load_bytes(&bytes[..place]).is_err());
        bytes[place] ^= 1 << bit;
        prop_assert!(load_bytes(&bytes).is_err());
    }
}

#[test]
fn a_resumed_run_has_its_parent_and_counts_on_from_it() {
    let (_folder, store) = new_store();
    let mut writer = Writer::create(&store, RunId::random(), eventful().setup).unwrap();
    let resumption = Resumption { parent: "0123456789ab".to_owned(), steps: 4, updates: 3 };
    writer.append(0, vec![Event::Resumed(resumption)]).unwrap();
    let listed = || store.find("latest").map(|entry| (entry.header.parent.unwrap(), entry.ending.steps)).unwrap();
    assert_eq!(listed(), ("0123456789ab".to_owned(), 4));

    eventful().updates().skip(2 * 4).for_each(|(rank, events)| writer.append(rank as u32, events).unwrap());
    writer.seal(State::Finished, None).unwrap();

    let report = rankbook_runs::report::json(&load(&store, "latest").unwrap());
    assert_eq!(listed(), ("0123456789ab".to_owned(), 20));
    // Of its own 16 steps, one was skipped.
    assert_eq!((&report["parent"], &report["updates"]), (&"0123456789ab".into(), &18.into()));
}
