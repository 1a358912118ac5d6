//! Checks at start-up that the Raft log holds everything that this member has acknowledged.
//!
//! Opening RocksDB for writing discards whatever follows a damaged record, and deletes files that a
//! damaged manifest omits. So the check opens it read-only, and a refusal changes no file.

use std::{fs, path::Path};

use noetl_core::{Error, Result};
use openraft::{LogId, LogIdOptionExt};
use rocksdb::{DB, DBRecoveryMode};

use super::{
    disk::{WRITE_COUNT, db_options, get},
    log::{COMMITTED, PURGED, entry_index},
    machine::{Header, SNAPSHOT_HEADER},
};

#[derive(PartialEq)]
pub(super) enum Condition {
    Whole,
    /// Release 0.1.0 could crash between purging its log and saving the snapshot that replaced it.
    InterruptedInstall,
}

/// `acknowledged` is the number of synced writes that the log must hold, if it is known.
pub(super) fn check(path: &Path, acknowledged: Option<u64>) -> Result<Condition> {
    if !path.join("CURRENT").exists() {
        let missing = if path.exists() { path.join("CURRENT") } else { path.to_owned() };
        return Err(Error::corrupt(format!("{} is missing", missing.display())));
    }
    let open = |mode| {
        let mut options = db_options();
        options.set_wal_recovery_mode(mode);
        DB::open_for_read_only(&options, path, false)
    };
    let (db, unreadable_tail) = match open(DBRecoveryMode::TolerateCorruptedTailRecords) {
        Ok(db) => (db, None),
        // A power cut can leave garbage after the last synced write. Only the count tells that
        // from damage.
        Err(error) if acknowledged.is_some() => {
            let db = open(DBRecoveryMode::PointInTime).map_err(|error| damaged(path, error))?;
            (db, Some(error))
        }
        Err(error) => return Err(damaged(path, error)),
    };
    let held: u64 = get(&db, WRITE_COUNT).map_err(|e| damaged(path, e))?.unwrap_or_default();
    if let Some(acknowledged) = acknowledged.filter(|acknowledged| held < *acknowledged) {
        let cause = format!("only {held} of {acknowledged} acknowledged writes can be read");
        return Err(damaged(path, cause));
    }
    let condition = check_entries(&db).map_err(|error| damaged(path, error))?;
    if condition == Condition::InterruptedInstall && acknowledged.is_some() {
        return Err(damaged(path, "the snapshot that the log starts from is missing"));
    }
    if let Some(error) = unreadable_tail {
        tracing::warn!(%error, "dropping an unfinished write from the end of {}", path.display());
    }
    Ok(condition)
}

/// Reads every record, which verifies its checksum, and looks for gaps between the snapshot and
/// the last committed entry.
fn check_entries(db: &DB) -> Result<Condition> {
    let after_purged = get::<LogId<u64>>(db, PURGED)?.next_index();
    let mut next = after_purged;
    let mut records = db.raw_iterator();
    records.seek_to_first();
    while let Some(key) = records.key() {
        match entry_index(key) {
            Some(index) if index == next => next += 1,
            Some(_) => return Err(Error::corrupt(format!("log entry {next} is missing"))),
            None => {}
        }
        records.next();
    }
    records.status().map_err(Error::corrupt)?;

    let snapshot = get::<Header>(db, SNAPSHOT_HEADER)?.and_then(|header| header.last_log_id);
    let committed = get::<Option<LogId<u64>>>(db, COMMITTED)?.flatten();
    if snapshot.next_index() < after_purged {
        Ok(Condition::InterruptedInstall)
    } else if committed.next_index() > next.max(snapshot.next_index()) {
        Err(Error::corrupt(format!("log entry {next} is missing")))
    } else {
        Ok(Condition::Whole)
    }
}

/// RocksDB names the file at fault only if it is a table or the manifest, and blames the manifest for
/// some damage to tables. For any other cause, this names the files that can have lost a write.
fn damaged(path: &Path, cause: impl ToString) -> Error {
    let (cause, dir) = (cause.to_string(), path.display());
    let files = fs::read_dir(path).into_iter().flatten().flatten();
    let mut suspects: Vec<_> =
        files.map(|file| file.file_name().to_string_lossy().into_owned()).collect();
    suspects.sort();
    if [".sst", "MANIFEST", "CURRENT"].iter().any(|file| cause.contains(file)) {
        suspects.retain(|name| name.ends_with(".sst"));
        if cause.contains("MANIFEST") && !cause.contains(".sst") && !suspects.is_empty() {
            let tables = suspects.join(" or ");
            return Error::corrupt(format!("{dir} is damaged: {cause} So may {tables}"));
        }
        return Error::corrupt(format!("{dir} is damaged: {cause}"));
    }
    suspects.retain(|name| name.ends_with(".log") || name.starts_with("MANIFEST"));
    Error::corrupt(if suspects.iter().any(|name| name.ends_with(".log")) {
        format!("{dir}/{} is damaged or cut short: {cause}", suspects.join(" or "))
    } else {
        format!("{dir}/*.log is missing: {cause}")
    })
}
