//! `ALTER TABLE`: its columns, defaults and constraints.

use std::{collections::BTreeMap, ops::ControlFlow};

use datafusion::sql::sqlparser::{
    ast::{
        AlterColumnOperation, AlterTable, AlterTableOperation, ColumnDef, DropBehavior, Expr,
        Ident, visit_expressions_mut,
    },
    tokenizer::Token,
};
use noetl_catalog::{Edit, PUBLIC, describe};
use noetl_core::{Context, Error, Result};
use noetl_pb::{ObjectKind, Uniqueness};
use noetl_types::{ColumnWriter, Type};

use super::{
    catalog,
    columns::{Definition, declared_type},
    committed_name, finds_any, index, own_limit, owned, skip, table,
};
use crate::{
    NewTable, TableChange,
    catalog::Stored,
    session::Session,
    sql::{self, Name, folded, quoted, quoted_ident, unsupported},
    write::modifier,
};

/// A table, as the operations have left it so far.
struct Altered<'a> {
    stored: &'a Stored,
    new: Definition,
    /// For each column: the place that it had, or else the text that it has in the old rows.
    fillings: Vec<(Option<u32>, Option<String>)>,
    dropped_indexes: Vec<u64>,
}

fn as_it_is(stored: &Stored) -> NewTable {
    NewTable {
        name: String::new(),
        columns: stored.visible.iter().map(|column| stored.columns[*column].clone()).collect(),
        key: stored.primary_key().unwrap_or_default().iter().map(|column| *column as u32).collect(),
        not_null: stored.relation.not_null.clone(),
        defaults: stored.relation.defaults.clone(),
        append_only: stored.append_only,
        rules: stored.rules.clone(),
    }
}

pub(super) async fn alter_table(session: &mut Session, statement: &AlterTable) -> Result<()> {
    if owned(session, ObjectKind::Table, &statement.name, statement.if_exists)?.is_none() {
        return Ok(());
    }
    let name = Name::of(&statement.name)?;
    let stored = session.scope()?.relation(&name)?;
    if stored.schema != PUBLIC || stored.relation.writes_node.is_none() {
        let message = format!(
            "cannot alter \"{name}\": only a table that CREATE TABLE made with no connector can be"
        );
        return Err(Error::invalid(message).with_sqlstate("42809"));
    }
    let old = as_it_is(&stored);
    let (fillings, new) = (
        stored.visible.iter().map(|place| (Some(*place as u32), None)).collect(),
        Definition::default(),
    );
    let new = Definition { table: old.clone(), stem: name.relation, ..new };
    let mut altered = Altered { stored: &stored, new, fillings, dropped_indexes: Vec::new() };
    for operation in &statement.operations {
        altered.apply(session, operation).await?;
    }
    let Altered { new: Definition { mut table, uniques, .. }, fillings, dropped_indexes, .. } =
        altered;
    // The rows stay stored by their hidden key, so a new one is a unique index.
    let added_key = if old.key.is_empty() { std::mem::take(&mut table.key) } else { Vec::new() };
    let key_name = if added_key.is_empty() {
        String::new()
    } else {
        std::mem::take(&mut table.rules.key_name)
    };
    let has_added_key = |unique: &crate::catalog::Unique| {
        session.scope().is_ok_and(|scope| {
            scope
                .catalog
                .stored(unique.index)
                .is_some_and(|index| index.relation.uniqueness() == Uniqueness::PrimaryKey)
        })
    };
    if !added_key.is_empty()
        && stored
            .uniques
            .iter()
            .filter(|own| !dropped_indexes.contains(&own.index))
            .any(has_added_key)
    {
        return Err(Error::invalid("a table has at most one primary key").with_sqlstate("42P16"));
    }
    table.not_null.extend(Vec::from_iter(
        added_key.iter().filter(|column| !table.not_null.contains(column)).copied(),
    ));
    if table != old || fillings.iter().zip(0..).any(|(filling, place)| filling.0 != Some(place)) {
        session.before_irreversible("ALTER TABLE", Some(stored.id)).await?;
        table::check_expressions(session, &table).await?;
        store(session, &stored, old, table, fillings).await?;
    }
    if !dropped_indexes.is_empty() {
        session.alter(move |edit| edit.drop(&dropped_indexes, false)).await?;
    }
    if !added_key.is_empty() {
        index::add(
            session,
            stored.id,
            Some(key_name).filter(|name| !name.is_empty()),
            &added_key,
            Uniqueness::PrimaryKey,
        )
        .await?;
    }
    for (name, columns) in uniques {
        index::add(session, stored.id, name, &columns, Uniqueness::Constraint).await?;
    }
    Ok(())
}

/// New rules are stored first and then tried on the rows, so that no write slips in between.
async fn store(
    session: &mut Session,
    stored: &Stored,
    old: NewTable,
    new: NewTable,
    fillings: Vec<(Option<u32>, Option<String>)>,
) -> Result<()> {
    let (engine, was) = (session.server.engine.clone(), |place: u32| fillings[place as usize].0);
    // The new columns, with only those rules that the rows are known to obey.
    let mut obeyed = new.clone();
    obeyed.not_null.retain(|place| {
        was(*place)
            .map_or(fillings[*place as usize].1.is_some(), |before| old.not_null.contains(&before))
    });
    obeyed.rules.checks.retain(|name, _| old.rules.checks.contains_key(name));
    let is_same = |place: &u32, declared: &mut String| {
        was(*place).is_some_and(|before| old.rules.declared_types.get(&before) == Some(declared))
    };
    obeyed.rules.declared_types.retain(is_same);
    let violations = violations(&obeyed, &new);
    let set_rules = async |table: &NewTable| {
        let change = |edit: &mut Edit<'_>| {
            let NewTable { not_null, defaults, rules, .. } = table.clone();
            edit.update_relation(stored.id, |own| {
                (own.not_null, own.defaults, own.rules) = (not_null, defaults, Some(rules))
            })
            .map(|()| 0)
        };
        engine.edit(&change).await.map(drop)
    };
    if new.columns != old.columns
        || (0..).zip(&fillings).any(|(place, filling)| filling.0 != Some(place))
    {
        let table = NewTable { name: committed_name(session, stored.id)?, ..new };
        let change =
            TableChange { node: stored.relation.node, fillings, locale: session.variables.locale };
        let notices = own_limit(session).run(engine.alter_table(table, change)).await?;
        session.notices.extend(notices);
    } else {
        set_rules(&new).await?;
    }
    for (condition, error) in violations {
        let found =
            finds_any(session, &format!("SELECT 1 FROM {} WHERE {condition}", stored.in_sql()))
                .await;
        if found != Ok(false) {
            set_rules(&obeyed).await?;
            return Err(found.err().unwrap_or(error));
        }
    }
    Ok(())
}

/// For each rule that `new` adds: the condition that breaks it, and the error for that.
fn violations(obeyed: &NewTable, new: &NewTable) -> Vec<(String, Error)> {
    let (name, mut all) = (|place: &u32| &new.columns[*place as usize].name, Vec::new());
    for column in new.not_null.iter().filter(|place| !obeyed.not_null.contains(place)).map(name) {
        let error = Error::failed(format!("column \"{column}\" contains null values"))
            .with_sqlstate("23502");
        all.push((format!("{} IS NULL", quoted(column)), error));
    }
    for (check, condition) in
        new.rules.checks.iter().filter(|check| !obeyed.rules.checks.contains_key(check.0))
    {
        let error = Error::failed(format!("check constraint \"{check}\" is violated by some row"))
            .with_sqlstate("23514");
        all.push((format!("NOT ({condition})"), error));
    }
    for (place, declared) in
        new.rules.declared_types.iter().filter(|own| {
            !obeyed.rules.declared_types.contains_key(own.0) && modifier(own.1).is_some()
        })
    {
        let error = Error::failed(format!(
            "column \"{}\" has a value that does not fit type {declared}",
            name(place)
        ))
        .with_sqlstate("22001");
        all.push((format!("{0} <> CAST({0} AS {declared})", quoted(name(place))), error));
    }
    all
}

/// Renames a column in an expression, and says whether it was there.
fn rename_in(text: &mut String, old: &str, new: &str) -> Result<bool> {
    let (mut expr, mut is_there) = (sql::parse_expression(text)?, false);
    let _: ControlFlow<()> = visit_expressions_mut(&mut expr, |expr| {
        if matches!(expr, Expr::Identifier(name) if folded(name) == old) {
            (*expr, is_there) = (Expr::Identifier(quoted_ident(new)), true);
        }
        ControlFlow::Continue(())
    });
    *text = sql::expression_text(&expr);
    Ok(is_there)
}

impl Altered<'_> {
    fn find(&self, name: &Ident) -> Option<u32> {
        self.new
            .table
            .columns
            .iter()
            .position(|own| own.name == folded(name))
            .map(|place| place as u32)
    }

    fn about(&self, name: &Ident, what: &str) -> String {
        format!("column \"{}\" of relation \"{}\" {what}", folded(name), self.stored.name)
    }

    fn place(&self, name: &Ident) -> Result<u32> {
        self.find(name).ok_or_else(|| {
            Error::invalid(self.about(name, "does not exist")).with_sqlstate("42703")
        })
    }

    async fn apply(
        &mut self,
        session: &mut Session,
        operation: &AlterTableOperation,
    ) -> Result<()> {
        match operation {
            AlterTableOperation::AddColumn {
                if_not_exists,
                column_def,
                column_position: None,
                ..
            } => match self.find(&column_def.name) {
                Some(_) => skip(
                    session,
                    *if_not_exists,
                    self.about(&column_def.name, "already exists"),
                    "42701",
                )?,
                None => self.add_column(session, column_def).await?,
            },
            AlterTableOperation::DropColumn { column_names, if_exists, drop_behavior, .. }
                if *drop_behavior != Some(DropBehavior::Cascade) =>
            {
                for name in column_names {
                    match self.find(name) {
                        Some(place) => self.drop_column(session, place)?,
                        None => {
                            skip(session, *if_exists, self.about(name, "does not exist"), "42703")?
                        }
                    }
                }
            }
            AlterTableOperation::RenameColumn { old_column_name: old, new_column_name: new } => {
                let place = self.place(old)?;
                if self.find(new).is_some() {
                    return skip(session, false, self.about(new, "already exists"), "42701");
                }
                self.check_unused(session, place, "rename")?;
                self.new.table.columns[place as usize].name = folded(new);
                self.new
                    .table
                    .rules
                    .checks
                    .values_mut()
                    .try_for_each(|check| rename_in(check, &folded(old), &folded(new)).map(drop))?;
            }
            AlterTableOperation::AlterColumn { column_name, op } => {
                self.alter_column(session, self.place(column_name)?, op)?
            }
            AlterTableOperation::AddConstraint { constraint, not_valid: false } => {
                self.new.add_constraint(constraint)?
            }
            AlterTableOperation::DropConstraint { if_exists, name, .. } => {
                let name = folded(name);
                match self
                    .stored
                    .uniques
                    .iter()
                    .find(|unique| unique.name.rsplit('.').next() == Some(&name))
                {
                    Some(unique) => self.dropped_indexes.push(unique.index),
                    None if self.new.table.rules.checks.remove(&name).is_some() => {}
                    None if name == self.stored.key_name()
                        && self.stored.primary_key().is_some() =>
                    {
                        return Err(unsupported("dropping the primary key"));
                    }
                    None => skip(
                        session,
                        *if_exists,
                        format!("constraint \"{name}\" does not exist"),
                        "42704",
                    )?,
                }
            }
            other => return Err(unsupported(format!("ALTER TABLE … {other}"))),
        }
        Ok(())
    }

    async fn add_column(&mut self, session: &Session, column: &ColumnDef) -> Result<()> {
        let (place, key) = (self.new.table.columns.len(), self.new.table.key.clone());
        self.new.add_column(column)?;
        if !self.new.sequences.is_empty() || self.new.table.key != key {
            return Err(unsupported("adding a numbered column, or one that is a primary key,"));
        }
        let (added, default) =
            (&self.new.table.columns[place], self.new.table.defaults.get(&(place as u32)));
        let value =
            old_rows_value(session, default.map_or("NULL", String::as_str), &added.r#type.parse()?)
                .await;
        let value = value.with_context(|| format!("the default of column \"{}\"", added.name))?;
        let has_nulls = value.is_none() && self.new.table.not_null.contains(&(place as u32));
        if has_nulls
            && finds_any(session, &format!("SELECT 1 FROM {} LIMIT 1", self.stored.in_sql()))
                .await?
        {
            return Err(Error::failed(self.about(&column.name, "contains null values"))
                .with_sqlstate("23502"));
        }
        self.fillings.push((None, value));
        Ok(())
    }

    fn drop_column(&mut self, session: &Session, place: u32) -> Result<()> {
        self.check_unused(session, place, "drop")?;
        let table = &mut self.new.table;
        let name = table.columns.remove(place as usize).name;
        if table.key.contains(&place) {
            return Err(unsupported(format!("dropping \"{name}\", which is in the primary key,")));
        }
        if table.columns.is_empty() {
            return Err(unsupported("a table with no columns"));
        }
        self.fillings.remove(place as usize);
        let moved = |own: u32| (own != place).then(|| own - u32::from(own > place));
        fn shifted<T>(map: &mut BTreeMap<u32, T>, moved: impl Fn(u32) -> Option<u32>) {
            *map = std::mem::take(map)
                .into_iter()
                .filter_map(|(own, value)| Some((moved(own)?, value)))
                .collect();
        }
        shifted(&mut table.defaults, moved);
        shifted(&mut table.rules.declared_types, moved);
        shifted(&mut table.rules.sequences, moved);
        for list in [&mut table.key, &mut table.not_null]
            .into_iter()
            .chain(self.new.uniques.iter_mut().map(|unique| &mut unique.1))
        {
            *list = list.iter().copied().filter_map(moved).collect();
        }
        table
            .rules
            .checks
            .retain(|_, check| rename_in(&mut check.clone(), &name, &name) != Ok(true));
        Ok(())
    }

    fn alter_column(
        &mut self,
        session: &Session,
        place: u32,
        operation: &AlterColumnOperation,
    ) -> Result<()> {
        let is_numbered = self.new.table.rules.sequences.contains_key(&place);
        if let AlterColumnOperation::SetDataType { data_type, .. } = operation
            && data_type.to_string().parse::<Type>()?.to_string()
                != self.new.table.columns[place as usize].r#type
        {
            self.check_unused(session, place, "change the type of")?;
        }
        let table = &mut self.new.table;
        match operation {
            AlterColumnOperation::SetNotNull => {
                table.not_null.extend((!table.not_null.contains(&place)).then_some(place))
            }
            AlterColumnOperation::DropNotNull if !table.key.contains(&place) => {
                table.not_null.retain(|own| *own != place)
            }
            AlterColumnOperation::SetDefault { value } if !is_numbered => {
                _ = table.defaults.insert(place, sql::expression_text(value))
            }
            AlterColumnOperation::DropDefault if !is_numbered => _ = table.defaults.remove(&place),
            AlterColumnOperation::SetDataType { data_type, using: None, .. } => {
                let (column, new) =
                    (&mut table.columns[place as usize], data_type.to_string().parse::<Type>()?);
                let old: Type = column.r#type.parse()?;
                if !noetl_types::can_cast(&old, &new) {
                    return Err(noetl_types::cannot_cast(&old, &new));
                }
                // Two keys could become one.
                if table.key.contains(&place)
                    && old != new
                    && !(old.is_integer() && new.is_integer())
                {
                    return Err(unsupported(
                        "changing the type of a primary key, other than among integers,",
                    ));
                }
                column.r#type = new.to_string();
                table.rules.declared_types.remove(&place);
                table
                    .rules
                    .declared_types
                    .extend(declared_type(data_type)?.map(|declared| (place, declared)));
            }
            other => return Err(unsupported(format!("{other} on this column"))),
        }
        Ok(())
    }

    /// A plain view or a function finds a column by its name, each time that it is used.
    fn check_unused(&self, session: &Session, place: u32, verb: &str) -> Result<()> {
        let (catalog, name) = (catalog(session)?, &self.new.table.columns[place as usize].name);
        for reader in catalog
            .objects()
            .filter(|reader| reader.pipeline == 0 && reader.depends_on.contains(&self.stored.id))
        {
            let is_named = |token: &Token| matches!(token, Token::Word(word) if word.value.eq_ignore_ascii_case(name));
            if reader.columns.iter().any(|own| own.name == *name)
                || noetl_plan::tokenize(&reader.query)?.iter().any(|token| is_named(&token.token))
            {
                let message = format!(
                    "cannot {verb} column \"{name}\": the {} uses it; drop that first",
                    describe(reader)
                );
                return Err(Error::failed(message).with_sqlstate("2BP01"));
            }
        }
        Ok(())
    }
}

/// All the old rows get one value, so a default that differs from row to row is refused.
async fn old_rows_value(
    session: &Session,
    default: &str,
    sql_type: &Type,
) -> Result<Option<String>> {
    let query = sql::parse_query(&format!("SELECT {default}"))?;
    let scope = session.scope()?;
    if scope.is_volatile(query.clone()).await? {
        return Err(unsupported("adding a column whose default differs from row to row"));
    }
    let Some(batch) = scope.query(query, &[]).await?.next(1).await? else { return Ok(None) };
    Ok(ColumnWriter::new(&noetl_types::cast(&batch.columns[0], sql_type)?)?.string(0))
}
