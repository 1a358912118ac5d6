//! Finds the changes to a captured table that PostgreSQL does not publish.
//!
//! Each leaves a trace in the catalog. So a capture stores a *baseline* of the catalog with its
//! position, and an *audit* compares the catalog with that.

use std::collections::BTreeMap;

use noetl_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::{
    Resume, cannot_follow,
    slot::Slot,
    table::{Table, is_same_key, is_subset, with_tree},
};
use crate::{
    names::{TableName, literal},
    wire::Connection,
};

/// What the copied rows rest on. A catalog row's `xmin` serves as its version.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Baseline {
    /// `None` unless the publication has every change to the table.
    publication: Option<String>,
    /// By name. A dropped column stays here, in case its name comes back.
    column_numbers: BTreeMap<String, String>,
    column_versions: BTreeMap<String, String>,
    /// By OID, for the table or each of its partitions: its file, and when it was attached.
    storage: BTreeMap<String, String>,
    /// By OID, the labels of the enums in its columns.
    labels: BTreeMap<String, String>,
}

pub(super) enum Finding {
    /// The stream has brought every change. The next audit starts from this baseline.
    Sound(Baseline),
    /// Rows may have changed unseen, for this reason, so the table must be copied again.
    Rewritten(String),
}

async fn pairs(connection: &mut Connection, sql: &str) -> Result<BTreeMap<String, String>> {
    let rows = connection.run(sql).await?.rows.into_iter();
    Ok(rows.filter_map(|mut row| row.pop()?.and_then(|value| Some((row.pop()??, value)))).collect())
}

/// The keys that both have, with different values.
fn changed<'a>(
    then: &'a BTreeMap<String, String>,
    now: &'a BTreeMap<String, String>,
) -> impl Iterator<Item = &'a String> {
    then.iter().filter(|(key, old)| now.get(*key).is_some_and(|new| new != *old)).map(|old| old.0)
}

impl Baseline {
    /// Call it in a transaction that has one snapshot, or it may see half of a change.
    pub(super) async fn read(connection: &mut Connection, oid: u32, slot: &Slot) -> Result<Self> {
        let columns =
            format!("FROM pg_attribute WHERE attrelid = {oid} AND attnum > 0 AND NOT attisdropped");
        // Row filters and column lists are read through JSON, since servers before 15 have neither.
        let publication = format!(
            "SELECT concat(p.xmin, ' ', r.xmin) FROM pg_publication p \
             JOIN pg_publication_rel r ON prpubid = p.oid WHERE pubname = '{}' AND prrelid = {oid} \
             AND pubinsert AND pubupdate AND pubdelete AND pubtruncate \
             AND to_jsonb(r) ->> 'prqual' IS NULL AND to_jsonb(r) ->> 'prattrs' IS NULL",
            slot.name
        );
        let storage = format!(
            "{} SELECT member, concat(relfilenode, ' ', attached) FROM tree \
             JOIN pg_class c ON c.oid = member WHERE relkind <> 'p'",
            with_tree(oid)
        );
        let labels = format!(
            "WITH RECURSIVE used (id) AS (SELECT atttypid {columns} UNION \
               SELECT part FROM used JOIN pg_type t ON t.oid = id, LATERAL (VALUES (typelem), (typbasetype) \
                 UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid) parts (part)) \
             SELECT e.oid, enumlabel FROM pg_enum e JOIN used ON enumtypid = id"
        );
        Ok(Self {
            publication: connection.run(&publication).await?.value(0).map(str::to_owned),
            column_numbers: pairs(connection, &format!("SELECT attname, attnum {columns}")).await?,
            column_versions: pairs(connection, &format!("SELECT attname, xmin {columns}")).await?,
            storage: pairs(connection, &storage).await?,
            labels: pairs(connection, &labels).await?,
        })
    }

    /// How rows may have changed unseen between this and a later baseline.
    fn rewrite(&self, now: &Self, partitioned: bool) -> Option<String> {
        let has_new_file = changed(&self.storage, &now.storage).next().is_some();
        // A new file alone comes of `VACUUM FULL` or a `TRUNCATE`, and a new version alone of a
        // change such as `SET DEFAULT`.
        let rewritten = changed(&self.column_versions, &now.column_versions).find(|_| has_new_file);
        if let Some(column) = changed(&self.column_numbers, &now.column_numbers).next() {
            return Some(format!("its column `{column}` was replaced by another of that name"));
        }
        if let Some(column) = rewritten {
            return Some(format!("its column `{column}` was rewritten"));
        }
        if let Some(label) = changed(&self.labels, &now.labels).next() {
            return Some(format!("the enum label `{}` was renamed", self.labels[label]));
        }
        let has_lost_one = self.storage.keys().any(|member| !now.storage.contains_key(member));
        (partitioned && (has_new_file || has_lost_one))
            .then(|| "a partition was dropped, detached, truncated or rewritten".to_owned())
    }
}

/// Names a new partition that may have had rows before it was attached. One that was made in the
/// attaching transaction can have had only that transaction's.
async fn attached_with_rows(
    connection: &mut Connection,
    table: &Table,
    then: &Baseline,
    now: &Baseline,
) -> Result<Option<String>> {
    for member in now.storage.keys().filter(|member| !then.storage.contains_key(*member)) {
        let sql = format!(
            "{} SELECT member::regclass, attached, t.xmin = attached, has_table_privilege(member, 'SELECT') \
             FROM tree JOIN pg_type t ON typrelid = member WHERE member = {}",
            with_tree(table.oid),
            literal(member)
        );
        let about = connection.run(&sql).await?;
        let [name, attached, is_new, is_readable] =
            [0, 1, 2, 3].map(|column| about.value(column).unwrap_or_default());
        let earlier = match is_new {
            "t" => format!("WHERE age(xmin) >= age({}::xid)", literal(attached)),
            _ => String::new(),
        };
        let any_row = format!("SELECT 1 FROM ONLY {name} {earlier} LIMIT 1");
        if is_readable != "t" || !connection.run(&any_row).await?.rows.is_empty() {
            return Ok(Some(format!("{name} was attached to it")));
        }
    }
    Ok(None)
}

/// Whether the table's rows are still told apart, and deleted, by the key that they were copied with.
fn keeps_key(table: &Table, resume: &Resume) -> bool {
    let was_keyless = !resume.has_key && resume.key.len() == resume.fields.len();
    let is_unique = !table.key.is_empty() && is_subset(&table.key, &resume.key);
    is_same_key(&table.key, &resume.key) || table.whole_rows && (was_keyless || is_unique)
}

/// Fails if the capture cannot go on. It also gives the table as it is now.
pub(super) async fn audit(
    connection: &mut Connection,
    name: &TableName,
    slot: &Slot,
    resume: &Resume,
) -> Result<(Table, Finding)> {
    connection.run("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ").await?;
    let table = Table::describe(connection, name).await?;
    if table.oid != resume.table_oid {
        return Err(slot.fault(name, "no longer has the table, which may have been made again"));
    }
    if !keeps_key(&table, resume) {
        return Err(changed_key());
    }
    let mut now = Baseline::read(connection, table.oid, slot).await?;
    // Release 0.1.0 stored none.
    let then = resume.baseline.clone().unwrap_or_else(|| now.clone());
    let rewrite = match then.rewrite(&now, table.partitioned) {
        None => attached_with_rows(connection, &table, &then, &now).await?,
        found => found,
    };
    connection.run("COMMIT").await?;
    // This comes first, since a new copy that was cut short has replaced the publication.
    if let Some(reason) = rewrite {
        return Ok((table, Finding::Rewritten(reason)));
    }
    if now.publication.is_none() || now.publication != then.publication {
        return Err(slot.fault(name, "has had its publication altered or dropped"));
    }
    for (column, number) in then.column_numbers {
        now.column_numbers.entry(column).or_insert(number);
    }
    Ok((table, Finding::Sound(now)))
}

pub(super) fn changed_key() -> Error {
    cannot_follow("the captured table's key or replica identity changed")
}
