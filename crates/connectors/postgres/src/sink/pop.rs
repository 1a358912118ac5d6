//! Runs `pop` once for each source row, with `:column` bound as a parameter.

use arrow::{array::RecordBatch, datatypes::Schema};
use noetl_core::{Error, Result};
use noetl_types::{ColumnWriter, Type, row_text};
use postgres_protocol::message::frontend;

use crate::wire::Connection;

/// Few enough that the replies fit in the socket's buffers while the rest is being sent.
const ROWS_IN_FLIGHT: usize = 256;

#[derive(Debug, Default, PartialEq)]
struct Statement {
    sql: String,
    /// The column behind each parameter.
    columns: Vec<usize>,
}

pub(super) async fn run(connection: &mut Connection, sql: &str, rows: &RecordBatch) -> Result<()> {
    let writers = rows
        .columns()
        .iter()
        .map(|column| ColumnWriter::new(column))
        .collect::<Result<Vec<_>>>()?;
    for statement in statements(sql, rows.schema_ref())? {
        // Text is left untyped, since it may stand for an enum or another type that NoETL lacks.
        let oid = |column: &usize| {
            Type::from_arrow(rows.column(*column).data_type())
                .map(|ty| if ty == Type::Text { 0 } else { ty.oid() })
        };
        let oids = statement.columns.iter().map(oid).collect::<Result<Vec<_>>>()?;
        connection.send_parse(&statement.sql, &oids)?;
        for first in (0..rows.num_rows()).step_by(ROWS_IN_FLIGHT) {
            for row in first..rows.num_rows().min(first + ROWS_IN_FLIGHT) {
                let values = statement.columns.iter().map(|column| writers[*column].string(row));
                connection.send_execute(&values.collect::<Vec<_>>())?;
            }
            frontend::sync(&mut connection.output);
            let mut row = first;
            loop {
                let place =
                    || format!("row {}", row_text(rows.columns(), row.min(rows.num_rows() - 1)));
                match connection.receive().await.map_err(|error| error.context(place()))?.tag {
                    b'C' => row += 1,
                    b'G' => return Err(Error::failed("there is no input for COPY FROM STDIN")),
                    b'Z' => break,
                    _ => {}
                }
            }
        }
    }
    Ok(())
}

fn is_name_char(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// The length of the string, quoted name, comment, word or other character that `sql` starts with.
fn token_length(sql: &str) -> usize {
    let through = |from: usize, end: &str| {
        sql[from..].find(end).map_or(sql.len(), |at| from + at + end.len())
    };
    let word =
        |from: usize| sql[from..].find(|c| !is_name_char(c)).map_or(sql.len(), |at| from + at);
    match sql.as_bytes() {
        [b'e' | b'E', b'\'', ..] => {
            let mut escaped = false;
            let closes = |c| {
                let closes = !escaped && c == '\'';
                escaped = !escaped && c == '\\';
                closes
            };
            let end = sql[2..].find(closes).map_or(sql.len(), |at| at + 3);
            end + if sql[end..].starts_with('\'') {
                token_length(&format!("E{}", &sql[end..])) - 1
            } else {
                0
            }
        }
        [b'\'', ..] => through(1, "'"),
        [b'"', ..] => through(1, "\""),
        [b'-', b'-', ..] => through(2, "\n"),
        [b'/', b'*', ..] => through(2, "*/"),
        [b':', b':', ..] => 2,
        [b'$', ..] if sql[word(1)..].starts_with('$') => through(word(1) + 1, &sql[..=word(1)]),
        _ => word(0).max(sql.chars().next().map_or(0, char::len_utf8)),
    }
}

/// Splits at semicolons, and turns each `:column` or `:"column"` into a parameter.
fn statements(mut sql: &str, schema: &Schema) -> Result<Vec<Statement>> {
    let (mut all, mut current, mut brackets) = (Vec::new(), Statement::default(), 0);
    while !sql.is_empty() {
        let (token, rest) = sql.split_at(token_length(sql));
        sql = rest;
        brackets += i32::from(token == "[") - i32::from(token == "]");
        let names =
            token == ":" && rest.starts_with(|c: char| c.is_alphabetic() || "_\"".contains(c));
        let (written, after) = rest.split_at(if names { token_length(rest) } else { 0 });
        let name = written.trim_matches('"');
        let position = |same: fn(&str, &str) -> bool| {
            schema.fields().iter().position(|f| same(f.name(), name))
        };
        match position(|a, b| a == b).or_else(|| position(str::eq_ignore_ascii_case)) {
            Some(column) if names => {
                current.columns.push(column);
                current.sql += &format!("${}", current.columns.len());
                sql = after;
            }
            // Between brackets, a colon may be that of a slice.
            None if names && brackets == 0 => {
                let known: Vec<_> =
                    schema.fields().iter().map(|field| field.name().as_str()).collect();
                let known = known.join("`, `");
                return Err(Error::failed(format!(
                    "the source has no column `{name}`; it has `{known}`"
                )));
            }
            _ if token == ";" => all.push(std::mem::take(&mut current)),
            _ => current.sql += token,
        }
    }
    all.push(current);
    all.retain(|statement| !statement.sql.trim().is_empty());
    Ok(all)
}

#[cfg(test)]
mod tests {
    use arrow::datatypes::{DataType, Field};

    use super::*;

    #[test]
    fn only_a_colon_in_code_names_a_column() {
        let schema = Schema::new(
            ["id", "unit price"].map(|name| Field::new(name, DataType::Utf8, true)).to_vec(),
        );
        let text = r#"':id;' E'\':id''\':id' ":id" $a$ :id $a$ /* :id */ x::id a[1:n] -- :id
"#;
        let found = statements(&format!("{text}:ID; :\"unit price\" + :id;"), &schema).unwrap();
        let first = Statement { sql: format!("{text}$1"), columns: vec![0] };
        assert_eq!(found, [first, Statement { sql: " $1 + $2".to_owned(), columns: vec![1, 0] }]);
        let missing = statements("WHERE id = :idd", &schema).unwrap_err();
        assert!(missing.message().contains("no column `idd`"), "{missing}");
    }
}
