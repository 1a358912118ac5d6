//! The statements that take rows `s` from a staging table into a target `t`.

use std::{collections::BTreeSet, sync::Arc};

use noetl_core::Epoch;

use super::{
    constraints::Unique,
    destination::{Destination, Matching},
    load::ANALYZED_ROWS,
};
use crate::names::list;

pub(super) const RETURNING_ROWS: &str = " RETURNING t.*";

/// What a statement's rows are called, where several are run as one.
pub(super) fn part(number: usize) -> String {
    format!("noetl_part_{number}")
}

/// What is in a sink's staging table.
pub(super) struct Staged {
    pub(super) to: Arc<Destination>,
    pub(super) epoch: Epoch,
    pub(super) rows: usize,
    pub(super) any_delete: bool,
    /// Which key columns are NULL together. Each such pattern gets statements of its own, since no
    /// index or hash join serves `IS NOT DISTINCT FROM`.
    pub(super) null_patterns: BTreeSet<Vec<bool>>,
}

impl Staged {
    pub(super) fn new(to: Arc<Destination>, epoch: Epoch) -> Self {
        let null_patterns = BTreeSet::from([vec![false; to.key().len()]]);
        Self { to, epoch, rows: 0, any_delete: false, null_patterns }
    }

    /// Whether there are many rows, and an index finds each one's key.
    fn probes_index(&self) -> bool {
        self.rows >= ANALYZED_ROWS
            && matches!(self.to.matching, Matching::Key { enforced: true, .. })
    }

    /// The staged rows. In key order, they visit each page of the index once.
    fn source(&self) -> String {
        let Destination { stage, columns, .. } = &*self.to;
        if !self.probes_index() {
            return stage.to_string();
        }
        let key = list(self.to.key().iter().map(|column| columns[*column].clone()));
        format!("(SELECT * FROM {stage} ORDER BY {key})")
    }

    /// As [`Self::add_statements`], for a table that no other's statements must run with. The planner
    /// would scan the whole table for each, once a few rows in a hundred are staged.
    pub(super) fn add_own_statements(&self, statements: &mut Vec<String>) {
        let set = |value: &str| {
            let settings = ["enable_seqscan", "enable_mergejoin", "jit"];
            let each = settings.map(|name| format!("SET LOCAL {name} TO {value}"));
            self.probes_index().then(|| each.join("; "))
        };
        statements.extend(set("off"));
        self.add_statements(false, statements);
        statements.extend(set("DEFAULT"));
    }

    /// For each pattern: which staged rows have it, and what matches them with stored rows.
    fn conditions(&self) -> impl Iterator<Item = (String, String)> {
        self.null_patterns.iter().map(|nulls| {
            let (mut own, mut matched) = ("true".to_owned(), "true".to_owned());
            for (name, null) in
                self.to.key().iter().map(|column| &self.to.columns[*column]).zip(nulls)
            {
                own += &format!(" AND s.{name} IS {}", if *null { "NULL" } else { "NOT NULL" });
                matched += &format!(
                    " AND t.{name} {}",
                    if *null { "IS NULL".into() } else { format!("= s.{name}") }
                );
            }
            (own, matched)
        })
    }

    /// Deletes come first, so that they free any unique value for the rows that follow. With
    /// `reinserts`, so do the rows whose unique values change, which must then be run as one.
    pub(super) fn add_statements(&self, reinserts: bool, statements: &mut Vec<String>) {
        let (Destination { table, columns, matching, .. }, stage) = (&*self.to, self.source());
        let names = columns.join(", ");
        let insert = |more: &str, values: &str, condition: &str| {
            format!(
                "INSERT INTO {table} ({names}{more}) OVERRIDING SYSTEM VALUE SELECT {names}{values} \
                 FROM {stage} s WHERE {condition}"
            )
        };
        match matching {
            Matching::Append { .. } => {
                let labels = [
                    "CASE WHEN noetl_delete THEN 'delete' ELSE 'insert' END".to_owned(),
                    self.epoch.to_string(),
                ];
                let more = matching.labels(["_op".into(), "_epoch".into()], ", ");
                statements.push(insert(&more, &matching.labels(labels, ", "), "true"));
            }
            Matching::EqualRows => {
                statements.extend(self.any_delete.then(|| self.delete_equal_rows()));
                statements.push(insert("", "", "NOT s.noetl_delete"));
            }
            Matching::Key { .. } => {
                for (own, matched) in self.conditions().filter(|_| self.any_delete) {
                    statements.push(format!("DELETE FROM {table} t USING {stage} s WHERE s.noetl_delete AND {own} AND {matched}"));
                }
                self.add_updates(reinserts, statements);
                for (own, matched) in self.conditions() {
                    let is_new = format!(
                        "NOT s.noetl_delete AND {own} AND NOT EXISTS (SELECT FROM {table} t WHERE {matched})"
                    );
                    statements.push(insert("", "", &is_new));
                }
            }
        }
    }

    fn add_updates(&self, reinserts: bool, statements: &mut Vec<String>) {
        let (Destination { table, columns, constraints, .. }, stage) = (&*self.to, self.source());
        let others = columns.iter().enumerate().filter(|(index, _)| !self.to.key().contains(index));
        let assignments = list(others.map(|(_, name)| format!("{name} = s.{name}")));
        let unique = constraints
            .unique
            .iter()
            .filter(|unique| reinserts && columns.contains(&unique.column));
        let moves = unique.map(|unique| format!(" OR {}", changes(unique))).collect::<String>();
        let mut reinsertions = Vec::new();
        for (own, matched) in self.conditions().filter(|_| !assignments.is_empty()) {
            let both = format!("NOT s.noetl_delete AND {own} AND {matched}");
            if !moves.is_empty() {
                // The columns that the sink does not write keep their values.
                let value = |name: &String| {
                    format!("{}.{name}", if columns.contains(name) { "s" } else { "t" })
                };
                reinsertions.push(format!(
                    "INSERT INTO {table} ({}) OVERRIDING SYSTEM VALUE SELECT {} FROM {} t, {stage} s WHERE {both}",
                    constraints.stored_columns.join(", "),
                    list(constraints.stored_columns.iter().map(value)),
                    part(statements.len())
                ));
                statements.push(format!("DELETE FROM {table} t USING {stage} s WHERE {both} AND (false{moves}){RETURNING_ROWS}"));
            }
            statements.push(format!("UPDATE {table} t SET {assignments} FROM {stage} s WHERE {both} AND NOT (false{moves})"));
        }
        statements.extend(reinsertions);
    }

    /// For a table whose rows cannot be deleted and put back without harm: gives a spare value to
    /// those that are about to get a new one.
    pub(super) fn parking(&self, unique: &Unique) -> Vec<String> {
        let (Destination { table, stage, columns, .. }, column) = (&*self.to, &unique.column);
        let Some(spare) = unique.spare.as_ref().filter(|_| columns.contains(column)) else {
            return Vec::new();
        };
        let park = |(own, matched)| {
            format!(
                "UPDATE {table} t SET {column} = {spare} FROM (SELECT *, row_number() OVER () AS noetl_number \
                 FROM {stage}) s WHERE NOT s.noetl_delete AND {own} AND {matched} AND {}",
                changes(unique)
            )
        };
        self.conditions().map(park).collect()
    }

    /// Deletes one stored row for each staged one. They are compared as text, which every type has.
    fn delete_equal_rows(&self) -> String {
        let Destination { table, stage, columns, .. } = &*self.to;
        let text = |of: &str| {
            format!("ROW({})::text", list(columns.iter().map(|name| format!("{of}.{name}"))))
        };
        format!(
            "DELETE FROM {table} WHERE (tableoid, ctid) IN (SELECT holder, place FROM ( \
               SELECT t.tableoid AS holder, t.ctid AS place, gone.copies, \
                 row_number() OVER (PARTITION BY gone.line) AS number FROM {table} t \
               JOIN (SELECT {} AS line, count(*) AS copies FROM {stage} s WHERE noetl_delete GROUP BY 1) gone \
               ON {} = gone.line) equal WHERE number <= copies)",
            text("s"),
            text("t")
        )
    }
}

fn changes(Unique { column, .. }: &Unique) -> String {
    format!("t.{column}::text IS DISTINCT FROM s.{column}::text")
}
