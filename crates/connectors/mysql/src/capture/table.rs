//! A table to be captured, as the server describes it.

use std::fmt;

use mysql_async::{Conn, prelude::Queryable};
use noetl_core::{Error, Result};
use noetl_database::{Description, SourceColumn};
use serde::{Deserialize, Serialize};
use sqlparser::tokenizer::Token;

use super::{settings::Settings, statement::tokens};
use crate::{
    server::{failure, quote},
    types::{Kind, encoding},
};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct TableName {
    /// Empty for the credential's database.
    pub(super) schema: String,
    pub(super) name: String,
}

impl TableName {
    /// Reads `table` or `schema.table`, where a part with a dot or a backtick is in backticks.
    pub(super) fn parse(text: &str) -> Result<Self> {
        let (mut parts, mut part, mut is_quoted) = (Vec::new(), String::new(), false);
        let mut characters = text.trim().chars().peekable();
        while let Some(character) = characters.next() {
            match character {
                '`' if is_quoted && characters.next_if_eq(&'`').is_some() => part.push('`'),
                '`' => is_quoted = !is_quoted,
                '.' if !is_quoted => parts.push(std::mem::take(&mut part)),
                other => part.push(other),
            }
        }
        if is_quoted || part.is_empty() || parts.len() > 1 {
            return Err(Error::failed(format!("`{text}` is neither `table` nor `database.table`")));
        }
        Ok(Self { schema: parts.pop().unwrap_or_default(), name: part })
    }

    pub(super) fn quoted(&self) -> String {
        format!("{}.{}", quote(&self.schema), quote(&self.name))
    }

    pub(super) fn refused(&self, why: impl fmt::Display) -> Error {
        Error::failed(format!("cannot capture table {self}: {why}"))
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dot = if self.schema.is_empty() { "" } else { "." };
        write!(formatter, "{}{dot}{}", self.schema, self.name)
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Column {
    pub(super) name: String,
    pub(super) kind: Kind,
    /// Among the values of a row in the log, which has no names.
    pub(super) place: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Table {
    /// As the server, and so its log, spells it.
    pub(super) name: TableName,
    /// Without virtual columns, whose values the log need not have.
    pub(super) columns: Vec<Column>,
    pub(super) key: Vec<String>,
}

/// From a column's `data_type`, `column_type` and character set. An error says what is in the way.
fn kind_of(base: &str, full: &str, charset: Option<String>, is_json: bool) -> Result<Kind, String> {
    let tokens = tokens(full).unwrap_or_default();
    let number = |nth: usize| {
        let mut numbers = tokens.iter().filter(|token| matches!(token, Token::Number(..)));
        numbers.nth(nth).and_then(|token| token.to_string().parse::<u8>().ok()).unwrap_or_default()
    };
    let label = |token: &Token| match token {
        Token::SingleQuotedString(label) => Some(label.clone()),
        _ => None,
    };
    let labels: Vec<_> = tokens.iter().filter_map(label).collect();
    let integer = |bytes| Kind::Integer { bytes, unsigned: full.contains("unsigned") };
    let is_wide = matches!(charset.as_deref(), Some("utf8mb4" | "utf16" | "utf32" | "gb18030"));
    Ok(match (base, charset) {
        ("enum" | "set", _) if is_wide && labels.iter().any(|label| label.contains('?')) => {
            return Err("a label with `?`, which is how the server reports any emoji".into());
        }
        ("enum", _) => Kind::Enum(labels),
        ("set", _) => Kind::Set(labels),
        // MariaDB marks compressed columns, and times in the format of version 5.3, with a comment.
        _ if full.contains("/*") => return Err(format!("the type {full}")),
        ("tinyint", _) => integer(1),
        ("smallint", _) => integer(2),
        ("mediumint", _) => integer(3),
        ("int", _) => integer(4),
        ("bigint", _) => integer(8),
        ("year", _) => Kind::Year,
        ("bit", _) => Kind::Bit { bits: number(0) },
        ("float", _) => Kind::Float,
        ("double", _) => Kind::Double,
        ("decimal", _) => Kind::Decimal { precision: number(0), scale: number(1) },
        ("date", _) => Kind::Date,
        ("datetime", _) => Kind::DateTime,
        ("timestamp", _) => Kind::Timestamp,
        ("time", _) => Kind::Time,
        ("json", _) => Kind::Json,
        ("uuid", _) => Kind::Uuid,
        ("inet4", _) => Kind::Inet { width: 4 },
        ("inet6", _) => Kind::Inet { width: 16 },
        ("binary", _) => Kind::Binary { width: number(0).into() },
        (_, None) => Kind::Binary { width: 0 },
        (_, Some(charset)) if encoding(&charset).is_some() => Kind::Text { charset, is_json },
        (_, Some(charset)) => return Err(format!("the character set {charset}")),
    })
}

/// Whether a table's definition has a foreign key that changes its rows.
fn cascades(definition: &str) -> bool {
    let acts = |line: &str| line.contains(" CASCADE") || line.contains(" SET NULL");
    let references = definition.lines().filter_map(|line| line.split_once(" FOREIGN KEY ("));
    references.map(|(_, rest)| rest).any(acts)
}

impl Table {
    /// Refuses a table whose changes the log would not all have.
    pub(super) async fn describe(
        connection: &mut Conn,
        settings: &Settings,
        wanted: &TableName,
    ) -> Result<Self> {
        let sql = "SELECT table_schema, table_name, table_type, engine FROM information_schema.tables \
            WHERE table_schema = ? AND table_name = ?";
        let found: Option<(String, String, String, Option<String>)> =
            connection.exec_first(sql, (&wanted.schema, &wanted.name)).await.map_err(failure)?;
        let missing = || wanted.refused("it does not exist, or the user may not SELECT from it");
        let (schema, name, kind, engine) = found.ok_or_else(missing)?;
        let name = TableName { schema, name };
        if kind != "BASE TABLE" || engine.as_deref() != Some("InnoDB") {
            return Err(name.refused("it is not an ordinary InnoDB table"));
        }
        if !settings.logs(&name.schema) {
            return Err(name.refused("binlog-do-db or binlog-ignore-db keeps it out of the log"));
        }
        // This also needs a right to the whole table, without which some columns would be hidden.
        let show = format!("SHOW CREATE TABLE {}", name.quoted());
        let shown: Option<(String, Vec<u8>)> =
            connection.query_first(show).await.map_err(failure)?;
        let definition = String::from_utf8_lossy(&shown.unwrap_or_default().1).into_owned();
        if cascades(&definition) && !settings.logs_cascades() {
            return Err(name.refused(
                "it has a foreign key with CASCADE or SET NULL, and only MySQL 9.6 and later log \
                 the rows that those change; read it with a `query`",
            ));
        }

        let sql = "SELECT column_name, data_type, column_type, character_set_name, column_key, extra \
            FROM information_schema.columns WHERE table_schema = ? AND table_name = ? \
            ORDER BY ordinal_position";
        let rows: Vec<(String, String, String, Option<String>, String, String)> =
            connection.exec(sql, (&name.schema, &name.name)).await.map_err(failure)?;
        let (mut columns, mut key) = (Vec::new(), Vec::new());
        for (place, (column, base, full, charset, role, extra)) in rows.into_iter().enumerate() {
            if extra.contains("VIRTUAL") {
                continue;
            }
            let is_json = definition.contains(&format!("CHECK (json_valid({}))", quote(&column)));
            let kind = kind_of(&base, &full, charset, is_json)
                .map_err(|what| name.refused(format!("its column `{column}` has {what}")))?;
            key.extend((role == "PRI").then(|| column.clone()));
            columns.push(Column { name: column, kind, place });
        }
        Ok(Self { name, columns, key })
    }

    pub(super) fn description(&self) -> Description {
        let column = |Column { name, kind, .. }: &Column| {
            let sql_type = kind.sql_type().to_string();
            (
                SourceColumn { name: name.clone(), family: sql_type.clone(), is_padded: false },
                sql_type,
            )
        };
        let columns = self.columns.iter().map(column).collect();
        Description { columns, key: self.key.clone(), whole_rows: true }
    }
}
