//! A meta directory that has lost an acknowledged write is refused, and left as it is.

use std::{collections::BTreeMap, fs, path::PathBuf};

use futures::FutureExt;
use noetl_core::ErrorKind;
use openraft::{
    CommittedLeaderId, LogId, SnapshotMeta,
    storage::{RaftLogStorage, RaftStateMachine},
};

use super::*;
use crate::raft::{Disk, Machine};

const RECORDS: usize = 40;

/// The contents of each file under `meta`, by its path from there.
type Files = BTreeMap<PathBuf, Vec<u8>>;

fn read_files(data_dir: &Path) -> Files {
    let meta = data_dir.join("meta");
    let entries = [meta.clone(), meta.join("raft")].into_iter().flat_map(fs::read_dir).flatten();
    let paths = entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_file());
    paths.map(|path| (path.strip_prefix(&meta).unwrap().into(), fs::read(&path).unwrap())).collect()
}

fn write_files(files: &Files) -> TempDir {
    let dir = TempDir::new().unwrap();
    for (path, bytes) in files {
        let path = dir.path().join("meta").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    dir
}

/// A directory with a snapshot and half of its records in a table file, and the rest in the
/// write-ahead log.
async fn written() -> Files {
    let mut dir = TempDir::new().unwrap();
    for half in 0..2 {
        let single = Single::open(dir, |_| {}).await;
        for n in 0..RECORDS / 2 {
            put(&single.client, &format!("{half}-{n}"), "value").await.unwrap();
        }
        if half == 0 {
            let raft = &single.meta.node.raft;
            raft.trigger().snapshot().await.unwrap();
            eventually("a snapshot", async || raft.metrics().borrow().snapshot.is_some()).await;
        }
        dir = single.stop().await;
    }
    read_files(dir.path())
}

fn find(files: &Files, part: &str) -> PathBuf {
    files.keys().rfind(|path| path.to_str().unwrap().contains(part)).unwrap().clone()
}

/// Returns whether the directory was refused, with a message that has `name` in it. If it was not,
/// it must have every record.
async fn is_refused(files: &Files, name: &str) -> bool {
    let dir = write_files(files);
    let Err(refusal) = Disk::open(dir.path(), 1) else {
        let single = Single::open(dir, |_| {}).await;
        assert_eq!(keys(&single.client, "").await.len(), RECORDS, "{name}");
        single.stop().await;
        return false;
    };
    assert_eq!(refusal.kind(), ErrorKind::Corrupt, "{refusal}");
    assert!(refusal.message().contains(name), "{name}: {refusal}");
    assert!(refusal.message().contains("noetl-meta restore"), "{refusal}");
    assert!(read_files(dir.path()) == *files, "{name}: the refusal changed a file");
    assert_eq!(Disk::open(dir.path(), 1).err(), Some(refusal));
    true
}

#[tokio::test(flavor = "multi_thread")]
async fn a_changed_cut_or_deleted_file_never_loses_a_record_in_silence() {
    let whole = written().await;
    assert!(!is_refused(&whole, "").await);
    for part in [".log", ".sst", "MANIFEST"] {
        let path = find(&whole, part);
        let (name, length) = (path.file_name().unwrap().to_str().unwrap(), whole[&path].len());
        // Bytes 4 and 5 of a log are its first record's length.
        let offsets = (0..length).step_by(length / 12).chain([4, 5, length - 150, length - 1]);
        // RocksDB blames the manifest if the name of a table's property is out of order.
        let property = whole[&path].windows(8).position(|bytes| bytes == b"mparator");
        let mut refusals = 0;
        for offset in offsets.chain(property) {
            let (mut flipped, mut cut) = (whole.clone(), whole.clone());
            flipped.get_mut(&path).unwrap()[offset] ^= 0x40;
            cut.get_mut(&path).unwrap().truncate(offset);
            refusals += usize::from(is_refused(&flipped, name).await);
            refusals += usize::from(is_refused(&cut, name).await);
        }
        assert!(refusals > 12, "{name} was refused {refusals} times");
        let mut deleted = whole.clone();
        deleted.remove(&path);
        assert!(is_refused(&deleted, part).await);
    }

    let mut changed = whole.clone();
    changed.get_mut(Path::new("write-count")).unwrap()[5] ^= 1;
    assert!(is_refused(&changed, "write-count is damaged").await);
    let mut emptied = whole.clone();
    emptied.retain(|path, _| !path.starts_with("raft") || path.ends_with("LOCK"));
    assert!(is_refused(&emptied, "CURRENT is missing").await);
    emptied.retain(|path, _| !path.starts_with("raft"));
    assert!(is_refused(&emptied, "raft is missing").await);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unfinished_write_at_the_end_of_the_log_is_dropped() {
    let whole = written().await;
    let path = find(&whole, ".log");
    let record_cut_short = whole[&path][..20].to_vec();
    let bad_checksum = vec![9, 9, 9, 9, 2, 0, 1, 7, 7];
    for tail in [record_cut_short, bad_checksum, vec![0; 512]] {
        let mut torn = whole.clone();
        torn.get_mut(&path).unwrap().extend(tail);
        assert!(!is_refused(&torn, "").await);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_directory_with_no_count_of_writes_opens_unless_it_is_damaged() {
    let mut files = written().await;
    files.remove(Path::new("write-count"));
    assert!(!is_refused(&files, "").await);
    let log = files.get_mut(&find(&files, ".log")).unwrap();
    log[10] ^= 1;
    assert!(is_refused(&files, ".log").await);
    files.retain(|path, _| !path.starts_with("raft"));
    assert!(is_refused(&files, "raft is missing").await);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_log_is_not_purged_until_the_snapshot_that_replaces_it_is_saved() {
    let dir = TempDir::new().unwrap();
    let mut machine = Machine::open(Disk::open(dir.path(), 1).unwrap()).unwrap();
    let (mut log, mut observer) = (machine.log_store(), machine.log_store());
    let last = LogId::new(CommittedLeaderId::new(1, 1), 2000);
    let mut purge = Box::pin(log.purge(last));
    assert!((&mut purge).now_or_never().is_none());
    // Writes take turns, so a purge that had begun would show by the end of these.
    for term in 1..=5 {
        observer.save_vote(&openraft::Vote::new(term, 1)).await.unwrap();
    }
    assert_eq!(observer.get_log_state().await.unwrap().last_purged_log_id, None);

    let header = SnapshotMeta { last_log_id: Some(last), ..Default::default() };
    let image = Box::new(std::io::Cursor::new(State::default().to_image()));
    machine.install_snapshot(&header, image).await.unwrap();
    purge.await.unwrap();
    assert_eq!(observer.get_log_state().await.unwrap().last_purged_log_id, Some(last));

    drop(machine);
    assert!(log.purge(LogId { index: 3000, ..last }).await.is_err(), "no snapshot can come now");
}
