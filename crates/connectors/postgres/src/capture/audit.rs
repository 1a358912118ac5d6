//! Finds the changes to a captured table that PostgreSQL does not publish.
//!
//! Each leaves a trace in the catalog. So a capture stores a *baseline* of the catalog with its
//! position, and an *audit* compares the catalog with that.

use std::collections::{BTreeMap, BTreeSet};

use noetl_core::{Error, Result};
use noetl_database::{Description, Finding};
use serde::{Deserialize, Serialize};

use super::{
    Origin, publication,
    table::{Table, with_tree},
};
use crate::{
    names::{TableName, list, literal},
    wire::Connection,
};

/// What the copied rows rest on. A catalog row's `xmin` serves as its version.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Baseline {
    /// The publication's version. `None` if that is not known yet.
    publication: Option<String>,
    via_root: bool,
    /// The OIDs of the partitions that the stream has had changes of since the last audit.
    written: BTreeSet<String>,
    /// By name. A dropped column stays here, in case its name comes back.
    column_numbers: BTreeMap<String, String>,
    column_versions: BTreeMap<String, String>,
    /// By OID, for the table or each of its partitions: its file, and when it was attached.
    storage: BTreeMap<String, String>,
    /// By OID, the labels of the enums in its columns.
    labels: BTreeMap<String, String>,
    /// By OID, the numbers of the attributes of the composite types there.
    composites: BTreeMap<String, String>,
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
    pub(super) async fn read(
        connection: &mut Connection,
        table: &Table,
        publication: &str,
    ) -> Result<Self> {
        let oid = table.oid;
        let columns =
            format!("FROM pg_attribute WHERE attrelid = {oid} AND attnum > 0 AND NOT attisdropped");
        let via_root = format!(
            "SELECT pubviaroot FROM pg_publication WHERE pubname = {}",
            literal(publication)
        );
        let storage = format!(
            "{} SELECT member, concat(relfilenode, ' ', attached) FROM tree \
             JOIN pg_class c ON c.oid = member WHERE relkind <> 'p'",
            with_tree(oid)
        );
        let used = format!(
            "WITH RECURSIVE used (id) AS (SELECT atttypid {columns} UNION \
               SELECT part FROM used JOIN pg_type t ON t.oid = id, LATERAL (VALUES (typelem), (typbasetype) \
                 UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid) parts (part))"
        );
        let labels =
            format!("{used} SELECT e.oid, enumlabel FROM pg_enum e JOIN used ON enumtypid = id");
        let composites = format!(
            "{used} SELECT id, array_agg(attnum ORDER BY attnum) FROM used JOIN pg_type t ON t.oid = id \
             JOIN pg_attribute ON attrelid = typrelid AND NOT attisdropped GROUP BY id"
        );
        Ok(Self {
            publication: publication::version(connection, publication, table).await?,
            via_root: connection.run(&via_root).await?.value(0) == Some("t"),
            written: BTreeSet::new(),
            column_numbers: pairs(connection, &format!("SELECT attname, attnum {columns}")).await?,
            column_versions: pairs(connection, &format!("SELECT attname, xmin {columns}")).await?,
            storage: pairs(connection, &storage).await?,
            labels: pairs(connection, &labels).await?,
            composites: pairs(connection, &composites).await?,
        })
    }

    pub(super) fn is_published(&self) -> bool {
        self.publication.is_some()
    }

    /// The table has moved to another publication.
    pub(super) fn forget_publication(&mut self) {
        self.publication = None;
    }

    /// Notes a partition that has had a change, and says whether it is new.
    pub(super) fn note_written(&mut self, partition: u32) -> bool {
        let partition = partition.to_string();
        !self.storage.contains_key(&partition) && self.written.insert(partition)
    }

    /// Whether a publication was left alone, but for being made ready for partitioned tables.
    fn keeps_publication(&self, now: &Self) -> bool {
        let entry = |version: &String| version.split_once(' ').map(|(_, entry)| entry.to_owned());
        match (&self.publication, &now.publication) {
            (Some(then), Some(version)) if now.via_root && !self.via_root => {
                entry(then) == entry(version)
            }
            (then, version) => version.is_some() && (then.is_none() || then == version),
        }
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
        if changed(&self.composites, &now.composites).next().is_some() {
            return Some("a composite type gained or lost an attribute".into());
        }
        let has_lost_one = self
            .storage
            .keys()
            .chain(&self.written)
            .any(|member| !now.storage.contains_key(member));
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

/// Describes a table, and finds what has happened to it since its origin's baseline.
pub(super) async fn audit(
    connection: &mut Connection,
    name: &TableName,
    publication: &str,
    origin: Option<&mut Origin>,
) -> Result<(Description, Finding)> {
    connection.run("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ").await?;
    let table = Table::describe(connection, name).await?;
    let finding = match origin {
        Some(origin) => compare(connection, &table, publication, origin).await?,
        None => Finding::Nothing,
    };
    connection.run("COMMIT").await?;
    Ok((table.description(), finding))
}

async fn compare(
    connection: &mut Connection,
    table: &Table,
    publication: &str,
    origin: &mut Origin,
) -> Result<Finding> {
    let lost = |fault: &str| {
        Ok(Finding::Lost(Error::failed(format!(
            "the capture {fault}, so changes to {} may be missing; run with --fresh to copy the table again",
            table.name
        ))))
    };
    if table.oid != origin.oid {
        return lost("no longer has the table, which may have been made again");
    }
    let mut now = Baseline::read(connection, table, publication).await?;
    let then = origin.baseline.clone().unwrap_or_else(|| now.clone());
    if !then.keeps_publication(&now) {
        return lost("has had its publication altered or dropped");
    }
    let rewrite = match then.rewrite(&now, table.partitioned) {
        None => attached_with_rows(connection, table, &then, &now).await?,
        found => found,
    };
    if let Some(reason) = rewrite {
        return Ok(Finding::Rewritten(reason));
    }
    for (column, number) in then.column_numbers {
        now.column_numbers.entry(column).or_insert(number);
    }
    origin.baseline = Some(now);
    Ok(Finding::Nothing)
}

/// A digest of the versions of every catalog row that an audit of these tables reads.
pub(super) async fn catalog_version(
    connection: &mut Connection,
    tables: &[TableName],
) -> Result<String> {
    let schemas = match connection.server_version >= 150_000 {
        true => "UNION ALL SELECT concat('n', oid) FROM pg_publication_namespace",
        false => "",
    };
    let sql = format!(
        "WITH RECURSIVE tree (member) AS (SELECT unnest(ARRAY[{}]::oid[]) \
           UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = member) \
         SELECT md5(string_agg(version, ',' ORDER BY version)) FROM ( \
           SELECT concat('c', oid, ' ', xmin) FROM pg_class WHERE oid IN (TABLE tree) \
           UNION ALL SELECT concat('a', attrelid, ' ', xmin) FROM pg_attribute WHERE attrelid IN (TABLE tree) \
           UNION ALL SELECT concat('t', attrelid, ' ', a.xmin) FROM pg_attribute a \
             JOIN pg_class c ON c.oid = attrelid AND relkind = 'c' \
           UNION ALL SELECT concat('i', indexrelid, ' ', xmin) FROM pg_index WHERE indrelid IN (TABLE tree) \
           UNION ALL SELECT concat('e', oid, ' ', xmin) FROM pg_enum \
           UNION ALL SELECT concat('p', oid, ' ', xmin) FROM pg_publication \
           UNION ALL SELECT concat('r', oid) FROM pg_publication_rel {schemas}) versions (version)",
        list(tables.iter().map(TableName::oid))
    );
    Ok(connection.run(&sql).await?.value(0).unwrap_or_default().to_owned())
}
