//! Takes the row out of one of Debezium's change events.

use std::{borrow::Cow, collections::BTreeMap};

use base64::{Engine, prelude::BASE64_STANDARD};
use bigdecimal::BigDecimal;
use chrono::{DateTime, NaiveDateTime};
use num_bigint::BigInt;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use crate::avro::bytea;

/// What Debezium sends for a large value that an update left as it was.
const UNAVAILABLE: &str = "\"__debezium_unavailable_value\"";

#[derive(Deserialize)]
struct Event<'a> {
    /// Kafka Connect's JSON may wrap the event, with its schema beside it.
    #[serde(borrow)]
    payload: Option<&'a RawValue>,
    schema: Option<Field>,
    op: Option<Cow<'a, str>>,
    #[serde(borrow)]
    before: Option<&'a RawValue>,
    #[serde(borrow)]
    after: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Field {
    field: String,
    name: String,
    r#type: String,
    fields: Vec<Field>,
    parameters: BTreeMap<String, String>,
}

fn parse(text: &[u8]) -> Result<Event<'_>, String> {
    serde_json::from_slice(text).map_err(|error| format!("it is not an event of Debezium: {error}"))
}

/// The row, and whether it is deleted. A delete may have only the message's key.
pub(crate) fn change(value: &[u8]) -> Result<(Vec<u8>, bool), String> {
    let outer = parse(value)?;
    let inner = outer.payload.map(|payload| parse(payload.get().as_bytes())).transpose()?;
    let event = inner.as_ref().unwrap_or(&outer);
    let (row, is_delete) = match (event.op.as_deref(), event.after) {
        (Some("c" | "r" | "u"), Some(after)) => (after.get(), false),
        (Some("d"), _) => (event.before.map_or("{}", RawValue::get), true),
        (Some("t"), _) => return Err("it truncates its table, which a stream cannot do".to_owned()),
        _ => return Err("it is not an event of Debezium: it has no `op`, or no `after`".to_owned()),
    };
    if row.contains(UNAVAILABLE) && !is_delete {
        return Err("it leaves a large value out; give its table REPLICA IDENTITY FULL".to_owned());
    }
    let schema = outer.schema.iter().flat_map(|own| &own.fields).find(|own| own.field == "after");
    Ok((with_plain_values(row, schema)?, is_delete))
}

/// A key that Kafka Connect has wrapped, or else the key itself.
pub(crate) fn key(text: &[u8]) -> Result<Vec<u8>, String> {
    match parse(text) {
        Ok(Event { payload: Some(payload), schema: Some(schema), .. }) => {
            with_plain_values(payload.get(), Some(&schema))
        }
        _ => Ok(text.to_vec()),
    }
}

/// Kafka Connect writes times as numbers, and decimals and bytes in Base64. Only the schema tells which.
fn with_plain_values(row: &str, schema: Option<&Field>) -> Result<Vec<u8>, String> {
    let Some(schema) = schema.filter(|own| !own.fields.is_empty()) else { return Ok(row.into()) };
    let mut members: BTreeMap<String, Box<RawValue>> =
        serde_json::from_str(row).map_err(|error| format!("its row is not an object: {error}"))?;
    for field in &schema.fields {
        let Some(member) = members.get_mut(&field.field) else { continue };
        if let Some(plain) =
            serde_json::from_str(member.get()).ok().and_then(|own| plain(&own, field))
        {
            *member = RawValue::from_string(plain)
                .map_err(|error| format!("`{}`: {error}", field.field))?;
        }
    }
    serde_json::to_vec(&members).map_err(|error| error.to_string())
}

/// As JSON. `None` if it is plain already.
fn plain(value: &Value, field: &Field) -> Option<String> {
    let time = |per_second: i64| -> Option<NaiveDateTime> {
        let (count, nanos) = (value.as_i64()?, 1_000_000_000 / per_second);
        let fraction = (count.rem_euclid(per_second) * nanos) as u32;
        Some(DateTime::from_timestamp(count.div_euclid(per_second), fraction)?.naive_utc())
    };
    let bytes = |value: &Value| BASE64_STANDARD.decode(value.as_str()?).ok();
    let decimal = |value: &Value, scale: i64| {
        Some(BigDecimal::new(BigInt::from_signed_bytes_be(&bytes(value)?), scale).to_plain_string())
    };
    let text = match field.name.rsplit('.').next()? {
        "Date" => DateTime::from_timestamp(value.as_i64()?.checked_mul(86_400)?, 0)?
            .date_naive()
            .to_string(),
        "Timestamp" => time(1000)?.to_string(),
        "MicroTimestamp" => time(1_000_000)?.to_string(),
        "NanoTimestamp" => time(1_000_000_000)?.to_string(),
        "Time" => time(1000)?.time().to_string(),
        "MicroTime" => time(1_000_000)?.time().to_string(),
        "Decimal" => decimal(value, field.parameters.get("scale")?.parse::<i16>().ok()?.into())?,
        "VariableScaleDecimal" => {
            decimal(&value["value"], i16::try_from(value["scale"].as_i64()?).ok()?.into())?
        }
        "Json" => return value.as_str().map(str::to_owned),
        _ if field.r#type == "bytes" => bytea(&bytes(value)?),
        _ => return None,
    };
    Some(json!(text).to_string())
}
