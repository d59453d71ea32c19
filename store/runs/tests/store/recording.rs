//! Recording, following and sealing.

use rankbook_events::{Event, Resumption, RunId};
use rankbook_runs::fixture::Fixture;
use rankbook_runs::{Error, RunReader, State, Store, StreamItem, Writer, report};

use crate::{csv, eventful, load, new_store, record};

/// Leaves a live folder with no writer, and gives its run's id.
fn abandon(store: &Store) -> String {
    record(store, &eventful()).run().header.id.clone()
}

#[test]
fn a_run_reads_the_same_live_and_sealed_into_one_file() {
    let (_folder, store) = new_store();
    let (mut writer, expected) = (record(&store, &eventful()), csv(&eventful().run(State::Finished)));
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
fn followers_get_each_event_once_and_a_frozen_one_holds_nobody_up() {
    let (_folder, store) = new_store();
    // Far more than a socket holds, and enough for several snapshots.
    let fixture = Fixture::healthy(2, 14_000);
    let mut writer = Writer::create(&store, RunId::random(), fixture.setup.clone()).unwrap();
    let [frozen, first, second] = [(); 3].map(|()| {
        let mut stream = RunReader::new(&store, &store.find("latest").unwrap());
        let Ok(StreamItem::Snapshot(mut run)) = stream.read() else { panic!("the first news is the whole run") };
        move || {
            while run.state == State::Live && run.steps() < 14_000 {
                match stream.read().unwrap() {
                    StreamItem::Snapshot(whole) => run = whole,
                    StreamItem::Update(update) => run.apply(update),
                }
            }
            run
        }
    });
    let following = [first, second].map(std::thread::spawn);

    fixture.events().for_each(|(rank, events)| writer.append(rank, events).unwrap());
    let [first, second] = following.map(|follower| follower.join().unwrap());
    writer.seal(State::Finished, None).unwrap();

    let expected = csv(&fixture.run(State::Finished));
    for run in [first, second, frozen()] {
        assert_eq!(report::json(&run)["collectives"][0]["calls"], 14_000);
        assert!(csv(&run) == expected);
    }
}

#[test]
fn a_crash_after_a_snapshot_loses_nothing() {
    let ((_folder, store), fixture) = (new_store(), Fixture::healthy(2, 7000));
    drop(record(&store, &fixture));
    assert!(csv(&load(&store, "latest").unwrap()) == csv(&fixture.run(State::Finished)));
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
    let arrived = fixture.events().enumerate().filter(|(index, (rank, _))| *rank == 1 || *index < 8);
    arrived.for_each(|(_, (rank, events))| writer.append(rank, events).unwrap());
    drop(writer);
    let run = load(&store, "latest").unwrap();
    assert_eq!((store.find("latest").unwrap().ending.steps, run.steps(), run.updates_until(20)), (4, 4, 4));
}

#[test]
fn a_log_that_is_cut_or_damaged_is_read_so_far_and_kept() {
    let cut: fn(&mut Vec<u8>) = |log| log.truncate(log.len() - 3);
    let flip: fn(&mut Vec<u8>) = |log| *log.iter_mut().nth_back(10).unwrap() ^= 1;
    for damage in [cut, flip] {
        let (_folder, store) = new_store();
        let id = abandon(&store);
        let path = store.path().join(format!("{id}.live/log"));
        let mut log = std::fs::read(&path).unwrap();
        damage(&mut log);
        std::fs::write(path, &log).unwrap();
        let run = load(&store, "latest").unwrap();
        assert_eq!(run.steps(), 19);
        assert!(run.reason.unwrap().contains("its folder is kept as"));
        assert_eq!(std::fs::read(store.path().join(format!("{id}.damaged/log"))).unwrap(), log);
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

    eventful().events().skip(2 * 4).for_each(|(rank, events)| writer.append(rank, events).unwrap());
    writer.seal(State::Finished, None).unwrap();

    let report = rankbook_runs::report::json(&load(&store, "latest").unwrap());
    assert_eq!(listed(), ("0123456789ab".to_owned(), 20));
    // Of its own 16 steps, one was skipped.
    assert_eq!((&report["parent"], &report["updates"]), (&"0123456789ab".into(), &18.into()));
}

#[test]
fn a_chain_of_runs_is_one_curve_without_the_steps_that_a_branch_left_behind() {
    let (_folder, store) = new_store();
    let mut parent = None;
    for (from, loss) in [(0, 1.0), (10, 1.1), (15, 1.2)] {
        let fixture = Fixture::healthy(2, 20).edit_steps(move |_, step| step.loss = loss);
        let mut writer = Writer::create(&store, RunId::random(), fixture.setup.clone()).unwrap();
        if let Some(parent) = parent.replace(writer.run().header.id.clone()) {
            writer.append(0, vec![Event::Resumed(Resumption { parent, steps: from, updates: from })]).unwrap();
        }
        fixture.events().skip(2 * from as usize).for_each(|(rank, events)| writer.append(rank, events).unwrap());
        writer.seal(State::Finished, None).unwrap();
    }

    let mut run = load(&store, "latest").unwrap();
    store.add_ancestry(&mut run).unwrap();

    assert_eq!(run.mean_losses().values(1..=20), [&[1.0; 10][..], &[1.1; 5], &[1.2; 5]].concat());
    assert_eq!(run.updates_until(20), 20);
}

#[test]
fn a_live_run_can_be_renamed_but_not_deleted() {
    let (folder, store) = new_store();
    let mut writer = record(&store, &eventful());
    let live = store.find("latest").unwrap();
    store.rename(&live, "better").unwrap();
    assert!(store.rename(&live, "latest").is_err() && store.delete(&live).is_err());
    writer.seal(State::Finished, None).unwrap();

    let (sealed, copy) = (store.find("better").unwrap(), folder.path().join("copy.rkb"));
    rankbook_runs::export::sealed(&load(&store, "better").unwrap(), &copy).unwrap();
    store.delete(&sealed).unwrap();

    assert_eq!(std::fs::read_dir(store.path()).unwrap().count(), 0);
    assert_eq!(load(&store, copy.to_str().unwrap()).unwrap().header.setup.name, "better");
}

#[test]
fn a_store_is_private_also_one_that_was_not() {
    use std::os::unix::fs::PermissionsExt;
    let mode = |path: &std::path::Path| path.metadata().unwrap().permissions().mode() & 0o777;
    let (_folder, store) = new_store();
    let sealed = record(&store, &eventful()).seal(State::Finished, None).unwrap();
    assert_eq!([mode(store.path()), mode(&sealed)], [0o700, 0o600]);

    for (path, open) in [(store.path(), 0o755), (&sealed, 0o644)] {
        std::fs::set_permissions(path, std::fs::Permissions::from_mode(open)).unwrap();
    }
    rankbook_runs::Store::at(Some(store.path().to_owned())).unwrap().ids().unwrap();
    assert_eq!([mode(store.path()), mode(&sealed)], [0o700, 0o600]);
}

#[test]
fn runs_can_be_listed_while_they_are_sealed_and_deleted_twice() {
    let (_folder, store) = new_store();
    let writers: Vec<_> = (0..20).map(|_| record(&store, &eventful())).collect();
    let entries = || store.ids().unwrap().iter().map(|id| store.entry(id).unwrap()).collect::<Vec<_>>();
    std::thread::scope(|scope| {
        let sealing =
            scope.spawn(|| writers.into_iter().for_each(|mut it| drop(it.seal(State::Finished, None).unwrap())));
        while !sealing.is_finished() {
            assert_eq!(entries().len(), 20);
        }
    });
    let entry = entries().remove(0);
    assert_eq!([(); 2].map(|()| store.delete(&entry).unwrap()), [true, false]);
}

#[test]
fn a_write_that_fails_leaves_the_older_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("report.html");
    std::fs::write(&path, "older").unwrap();
    let cut = rankbook_runs::replace_file(&path, |mut file| {
        std::io::Write::write_all(&mut file, b"new")?;
        Err(std::io::ErrorKind::StorageFull.into())
    });
    assert!(cut.is_err() && std::fs::read_dir(folder.path()).unwrap().count() == 1);
    assert_eq!(std::fs::read_to_string(path).unwrap(), "older");
}
