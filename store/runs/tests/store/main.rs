//! The store, with real files and sockets and with made-up runs.

mod findings;
mod importing;
mod queries;
mod recording;
mod sealed;

use proptest::test_runner::{Config, RngSeed};
use rankbook_events::{Origin, RunId};
use rankbook_runs::fixture::Fixture;
use rankbook_runs::{Error, Run, Store, Writer, export};

fn new_store() -> (tempfile::TempDir, Store) {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::at(Some(folder.path().join("a store"))).unwrap();
    (folder, store)
}

fn record(store: &Store, fixture: &Fixture) -> Writer {
    let mut writer = Writer::create(store, RunId::random(), fixture.setup.clone()).unwrap();
    fixture.events().for_each(|(rank, events)| writer.append(rank, events).unwrap());
    writer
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

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
