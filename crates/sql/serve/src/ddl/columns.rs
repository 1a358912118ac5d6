//! Reads the columns and constraints of `CREATE TABLE` and `ALTER TABLE`.

use datafusion::sql::sqlparser::ast::{
    CheckConstraint, ColumnDef, ColumnOption, DataType, Expr, GeneratedAs, Ident, IndexColumn,
    NullsDistinctOption, SequenceOptions, TableConstraint, UniqueConstraint,
};
use noetl_core::{Context, Error, Result};
use noetl_pb::{Column, ColumnSequence, Sequence};
use noetl_types::Type;

use super::objects::sequence;
use crate::{
    NewTable,
    sql::{self, folded, unsupported},
    write::modifier,
};

/// As in PostgreSQL.
pub(super) const MAX_COLUMNS: usize = 1600;

/// A table, and the objects that are to be made with it.
#[derive(Default)]
pub(super) struct Definition {
    pub table: NewTable,
    /// The table's name without its schema, which the names of its constraints start with.
    pub stem: String,
    /// Each unique constraint's name, if it has one, and columns.
    pub uniques: Vec<(Option<String>, Vec<u32>)>,
    pub sequences: Vec<(u32, Sequence)>,
}

/// The type as PostgreSQL shows it, if that says more than ours.
pub(super) fn declared_type(data_type: &DataType) -> Result<Option<String>> {
    let written = data_type.to_string().to_ascii_lowercase();
    let number = modifier(&written).map(|number| format!("({number})"));
    let (name, _) = written.split_once(['(', '[']).unwrap_or((&written, ""));
    Ok(match (written.parse()?, name.trim()) {
        (Type::Text, "varchar" | "character varying" | "char varying") => {
            Some(format!("character varying{}", number.unwrap_or_default()))
        }
        (Type::Text, "char" | "character") => {
            Some(format!("character{}", number.as_deref().unwrap_or("(1)")))
        }
        (ty @ (Type::Time | Type::Timestamp | Type::TimestampTz), _) => {
            number.map(|number| ty.to_string().replacen(' ', &format!("{number} "), 1))
        }
        _ => None,
    })
}

impl Definition {
    pub(super) fn new(
        stem: &str,
        columns: &[ColumnDef],
        constraints: &[TableConstraint],
    ) -> Result<Self> {
        let mut new = Self { stem: stem.to_owned(), ..Self::default() };
        columns.iter().try_for_each(|column| new.add_column(column))?;
        constraints.iter().try_for_each(|constraint| new.add_constraint(constraint))?;
        Ok(new)
    }

    pub(super) fn add_column(&mut self, column: &ColumnDef) -> Result<()> {
        let (name, type_name) =
            (folded(&column.name), column.data_type.to_string().to_ascii_lowercase());
        let sql_type: Type = type_name.parse::<Type>().context(format!("column \"{name}\""))?;
        let index = self.add_typed(name.clone(), &sql_type)?;
        self.table
            .rules
            .declared_types
            .extend(declared_type(&column.data_type)?.map(|declared| (index, declared)));
        if type_name.contains("serial") {
            self.number(index, "", &[])?;
        }
        for option in &column.options {
            match &option.option {
                ColumnOption::Null => {}
                ColumnOption::NotNull => self.table.not_null.push(index),
                ColumnOption::PrimaryKey(key) if key.characteristics.is_none() => {
                    self.set_key(option.name.as_ref(), vec![index])?
                }
                ColumnOption::Unique(unique) => {
                    self.add_unique(option.name.as_ref(), unique, vec![index])?
                }
                ColumnOption::Check(check) => {
                    self.add_check(option.name.as_ref(), check, &format!("_{name}"))?
                }
                ColumnOption::Default(default) => {
                    _ = self.table.defaults.insert(index, sql::expression_text(default))
                }
                ColumnOption::Generated {
                    generated_as,
                    sequence_options,
                    generation_expr: None,
                    ..
                } => {
                    self.number(
                        index,
                        if *generated_as == GeneratedAs::Always { "a" } else { "d" },
                        sequence_options.as_deref().unwrap_or_default(),
                    )?;
                }
                other => return Err(unsupported(format!("column \"{name}\": {other}"))),
            }
        }
        Ok(())
    }

    /// Returns the column's index.
    pub(super) fn add_typed(&mut self, name: String, sql_type: &Type) -> Result<u32> {
        if self.table.columns.iter().any(|earlier| earlier.name == name) {
            return Err(Error::invalid(format!("column \"{name}\" is named more than once"))
                .with_sqlstate("42701"));
        }
        if self.table.columns.len() == MAX_COLUMNS {
            return Err(unsupported(format!("a table of more than {MAX_COLUMNS} columns")));
        }
        self.table.columns.push(Column::new(name, sql_type));
        Ok(self.table.columns.len() as u32 - 1)
    }

    fn number(&mut self, column: u32, identity: &str, options: &[SequenceOptions]) -> Result<()> {
        self.sequences.push((
            column,
            sequence(&self.table.columns[column as usize].r#type.parse()?, options)?,
        ));
        self.table
            .rules
            .sequences
            .insert(column, ColumnSequence { sequence: 0, identity: identity.into() });
        self.table.not_null.push(column);
        Ok(())
    }

    pub(super) fn add_constraint(&mut self, constraint: &TableConstraint) -> Result<()> {
        match constraint {
            TableConstraint::PrimaryKey(key) if key.characteristics.is_none() => {
                self.set_key(key.name.as_ref(), self.listed(&key.columns)?)
            }
            TableConstraint::Unique(unique) => {
                self.add_unique(unique.name.as_ref(), unique, self.listed(&unique.columns)?)
            }
            TableConstraint::Check(check) => self.add_check(check.name.as_ref(), check, ""),
            other => Err(unsupported(other)),
        }
    }

    fn set_key(&mut self, name: Option<&Ident>, key: Vec<u32>) -> Result<()> {
        if !std::mem::replace(&mut self.table.key, key).is_empty() {
            return Err(
                Error::invalid("a table has at most one primary key").with_sqlstate("42P16")
            );
        }
        self.table.rules.key_name = name.map(folded).unwrap_or_default();
        Ok(())
    }

    fn add_unique(
        &mut self,
        name: Option<&Ident>,
        unique: &UniqueConstraint,
        columns: Vec<u32>,
    ) -> Result<()> {
        if unique.characteristics.is_some()
            || unique.nulls_distinct == NullsDistinctOption::NotDistinct
        {
            return Err(unsupported(unique));
        }
        self.uniques.push((name.map(folded), columns));
        Ok(())
    }

    fn add_check(
        &mut self,
        name: Option<&Ident>,
        check: &CheckConstraint,
        infix: &str,
    ) -> Result<()> {
        let checks = &mut self.table.rules.checks;
        let numbered = (0..).map(|number| {
            format!(
                "{}{infix}_check{}",
                self.stem,
                if number == 0 { String::new() } else { number.to_string() }
            )
        });
        let name = name
            .map(folded)
            .or_else(|| { numbered }.find(|name| !checks.contains_key(name)))
            .unwrap_or_default();
        if check.enforced == Some(false) {
            return Err(unsupported("NOT ENFORCED"));
        }
        if checks.insert(name.clone(), sql::expression_text(&check.expr)).is_some() {
            return Err(Error::invalid(format!("constraint \"{name}\" already exists"))
                .with_sqlstate("42710"));
        }
        Ok(())
    }

    fn listed(&self, parts: &[IndexColumn]) -> Result<Vec<u32>> {
        let mut listed = Vec::new();
        for part in parts.iter().map(|part| &part.column.expr) {
            let named = |column: &Column| matches!(part, Expr::Identifier(name) if folded(name) == column.name);
            match self.table.columns.iter().position(named).map(|index| index as u32) {
                Some(index) if !listed.contains(&index) => listed.push(index),
                _ => {
                    return Err(Error::invalid(format!(
                        "key: {part} is not a column, or is named twice"
                    ))
                    .with_sqlstate("42703"));
                }
            }
        }
        Ok(listed)
    }
}
