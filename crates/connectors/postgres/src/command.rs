//! A plain step's `command`.

use async_trait::async_trait;
use noetl_connect::{Environment, PlainConnector};
use noetl_core::Result;
use noetl_types::ColumnWriter;
use serde_json::{Map, Value, json};

use crate::{
    options::PostgresCommand,
    wire::{Field, Target},
};

#[async_trait]
impl PlainConnector for PostgresCommand {
    /// Runs the statements as one transaction, unless they say otherwise. The result has the last
    /// rows that were returned, and the last statement's tag.
    async fn run(&self, environment: &Environment) -> Result<Value> {
        let sql = environment.workload_scope().sql(&self.command)?;
        let reply = Target::of(&self.server.auth, environment)?.connect().await?.run(&sql).await?;
        let object = |row: &Vec<Option<String>>| {
            let value = |(field, text): (&Field, &Option<String>)| {
                let typed = text.as_deref().and_then(|text| to_json(field, text));
                (field.name.clone(), typed.unwrap_or_else(|| text.clone().into()))
            };
            Value::Object(reply.fields.iter().zip(row).map(value).collect::<Map<_, _>>())
        };
        let rows: Vec<_> = reply.rows.iter().map(object).collect();
        Ok(json!({ "command": reply.tag, "row_count": reply.count(), "rows": rows }))
    }
}

/// Nothing for a value that is better left as text, such as a decimal that a float would round.
fn to_json(field: &Field, text: &str) -> Option<Value> {
    let ty = field.sql_type();
    if ty.is_decimal() {
        return text.parse::<i64>().ok().map(Value::from);
    }
    let mut json = Vec::new();
    ColumnWriter::new(&noetl_types::literal(&ty, Some(text)).ok()?).ok()?.json(0, &mut json);
    serde_json::from_slice(&json).ok()
}
