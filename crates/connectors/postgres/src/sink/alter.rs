//! Gives a sink's table the sink's new columns and key. A table that NoETL made is altered. For any
//! other, the change is refused with the statement that would allow it.

use noetl_connect::{Mode, SinkSetup};
use noetl_core::{Context, Error, Result};
use noetl_pb::Column;
use noetl_types::Type;

use super::destination::{
    Destination, MADE_COMMENT, Matching, OWNED_COMMENT, find, holds, key_names, unique_key,
};
use crate::{
    names::{TableName, check_length, list, literal, quote},
    wire::Connection,
};

/// The clauses of an `ALTER TABLE`. Those that are done already are left out.
#[derive(Default)]
pub(super) struct Alteration {
    /// Without these, the table could not take the new rows.
    needed: Vec<String>,
    /// These only tidy up.
    optional: Vec<String>,
    /// It can be added only once the old rows are gone.
    new_key: Option<String>,
    is_ours: bool,
}

impl Alteration {
    pub(super) async fn plan(
        connection: &mut Connection,
        table: &TableName,
        previous: &SinkSetup,
        setup: &SinkSetup,
    ) -> Result<Self> {
        if previous.mode != setup.mode {
            return Err(Error::failed(
                "the sink would change between `upsert` and `append`, which need different \
                 tables; give it another `table`, or keep its `mode` and a key",
            ));
        }
        let comments = list([MADE_COMMENT, OWNED_COMMENT].map(literal));
        let is_ours = format!("obj_description({}, 'pg_class') IN ({comments})", table.oid());
        let mut alteration =
            Self { is_ours: holds(connection, &is_ours).await?, ..Self::default() };
        if setup.mode == Mode::Upsert && !key_names(previous).eq(key_names(setup)) {
            alteration.change_key(connection, table, previous, setup).await?;
        }
        alteration.change_columns(connection, table, previous, setup).await?;
        if alteration.is_ours || alteration.needed.is_empty() {
            return Ok(alteration);
        }
        let clauses = list(alteration.needed.into_iter().chain(alteration.new_key));
        Err(Error::failed(format!(
            "NoETL did not make it, so it will not alter it; first run: ALTER TABLE {table} {clauses}"
        )))
    }

    /// With `whole`, the new key is added too.
    pub(super) async fn apply(
        self,
        connection: &mut Connection,
        table: &TableName,
        whole: bool,
    ) -> Result<()> {
        let new_key = self.new_key.filter(|_| whole);
        let clauses = list(self.needed.into_iter().chain(self.optional).chain(new_key));
        if self.is_ours && !clauses.is_empty() {
            let statement = format!("ALTER TABLE {table} {clauses}");
            connection.run(&statement).await.with_context(|| format!("it needs {statement}"))?;
        }
        Ok(())
    }

    async fn change_key(
        &mut self,
        connection: &mut Connection,
        table: &TableName,
        previous: &SinkSetup,
        setup: &SinkSetup,
    ) -> Result<()> {
        // Rows that differ in the new key differ in any key that includes it.
        let still_holds = key_names(setup).all(|new| key_names(previous).any(|old| old == new));
        let old = constraints_on(connection, table, previous).await?;
        let new = constraints_on(connection, table, setup).await?;
        let drops = old.iter().filter(|name| !new.contains(name));
        let drops = drops.map(|name| format!("DROP CONSTRAINT {}", quote(name)));
        if still_holds { &mut self.optional } else { &mut self.needed }.extend(drops);
        if new.is_empty() && key_names(setup).next().is_some() {
            self.new_key = Some(format!("ADD {}", unique_key(connection, setup).await?));
        }
        Ok(())
    }

    async fn change_columns(
        &mut self,
        connection: &mut Connection,
        table: &TableName,
        previous: &SinkSetup,
        setup: &SinkSetup,
    ) -> Result<()> {
        let sql = format!(
            "SELECT attname, format_type(atttypid, atttypmod), attnotnull AND NOT atthasdef \
             AND attidentity = '' FROM pg_attribute WHERE attrelid = {} AND attnum > 0 \
             AND NOT attisdropped",
            table.oid()
        );
        let rows = connection.run(&sql).await?.rows;
        let field = |row: usize, index: usize| rows[row][index].as_deref().unwrap_or_default();
        let names: Vec<String> = (0..rows.len()).map(|row| field(row, 0).to_owned()).collect();
        let row_of = |column: &Column| {
            let name = find(&names, &column.name).ok()?;
            names.iter().position(|own| own == name)
        };
        for column in &setup.columns {
            let wanted: Type = column.r#type.parse()?;
            let Some(row) = row_of(column) else {
                check_length(&column.name)?;
                self.needed.push(format!("ADD COLUMN {} {wanted}", quote(&column.name)));
                continue;
            };
            // A type of the user's own choice stays.
            let old = previous.columns.iter().find(|old| row_of(old) == Some(row));
            let old = old.map(|old| old.r#type.parse::<Type>()).transpose()?;
            if old.is_some_and(|old| old != wanted && field(row, 1).parse() == Ok(old)) {
                let name = quote(&names[row]);
                self.needed
                    .push(format!("ALTER COLUMN {name} TYPE {wanted} USING {name}::{wanted}"));
            }
        }
        let kept: Vec<_> = setup.columns.iter().filter_map(row_of).collect();
        for row in previous.columns.iter().filter_map(row_of).filter(|row| !kept.contains(row)) {
            let name = quote(&names[row]);
            if self.is_ours && setup.mode == Mode::Upsert {
                self.optional.push(format!("DROP COLUMN {name}"));
            } else if field(row, 2) == "t" {
                self.needed.push(format!("ALTER COLUMN {name} DROP NOT NULL"));
            }
        }
        Ok(())
    }
}

/// The names of the table's unique constraints on just the columns of a sink's key.
async fn constraints_on(
    connection: &mut Connection,
    table: &TableName,
    setup: &SinkSetup,
) -> Result<Vec<String>> {
    let key = format!(
        "ARRAY[{}]::text[]",
        list(key_names(setup).map(|name| format!("lower({})", literal(name))))
    );
    let sql = format!(
        "SELECT conname FROM pg_constraint, LATERAL (SELECT array_agg(lower(attname::text)) AS own \
         FROM pg_attribute WHERE attrelid = conrelid AND attnum = ANY (conkey)) AS columns \
         WHERE conrelid = {} AND contype IN ('p', 'u') AND own @> {key} AND own <@ {key}",
        table.oid()
    );
    Ok(connection.run(&sql).await?.rows.into_iter().flatten().flatten().collect())
}

/// Refuses a table that the role may not write as the sink does.
pub(super) async fn check_rights(
    connection: &mut Connection,
    to: &Destination,
    deletes: bool,
) -> Result<()> {
    let Destination { table, columns, matching, .. } = to;
    let on_columns = |right: &'static str, wanted: &dyn Fn(usize) -> bool| {
        let names = columns.iter().enumerate().filter(|(index, _)| wanted(*index));
        let held = names.map(|(_, name)| {
            let name = format!("(parse_ident({}))[1]", literal(name));
            format!(" AND has_column_privilege({}, {name}, '{right}')", table.oid())
        });
        (right, format!("true{}", held.collect::<String>()))
    };
    let mut rights = vec![on_columns("INSERT", &|_| true)];
    if !matches!(matching, Matching::Append { .. }) {
        let is_updated =
            |column| matches!(matching, Matching::Key { .. }) && !to.key().contains(&column);
        rights.push(on_columns("SELECT", &|_| true));
        rights.push(on_columns("UPDATE", &is_updated));
        let may_delete = format!("has_table_privilege({}, 'DELETE')", table.oid());
        rights.extend(deletes.then_some(("DELETE", may_delete)));
    }
    let mut missing = Vec::new();
    for (right, test) in rights {
        if !holds(connection, &test).await? {
            missing.push(right.to_owned());
        }
    }
    if missing.is_empty() {
        return Ok(());
    }
    let role = quote(connection.run("SELECT current_user").await?.value(0).unwrap_or_default());
    Err(Error::failed(format!("first run: GRANT {} ON {table} TO {role}", list(missing))))
}
