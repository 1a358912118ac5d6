//! `--set KEY=VALUE`.

use std::collections::BTreeMap;

use noetl_core::{Error, Result};
use serde_json::{Map, Value};

const MAX_KEY_DEPTH: usize = 32;

/// Overrides workload values. A key may be dotted. A value is text where the playbook has text;
/// elsewhere it is JSON if that loses nothing, so that `10` is a number and `007` is not.
pub fn apply_set(workload: &mut Value, set: &BTreeMap<String, String>) -> Result<()> {
    for (key, text) in set {
        let path = key.strip_prefix("workload.").unwrap_or(key);
        let refuse = |why| Error::invalid(format!("cannot set `{key}`: {why}"));
        let mut place = &mut *workload;
        for (depth, part) in path.split('.').enumerate() {
            if part.is_empty() || depth == MAX_KEY_DEPTH {
                return Err(refuse("write a name, or names joined by dots"));
            }
            if place.is_null() {
                *place = Map::new().into();
            }
            let fields = place.as_object_mut().ok_or_else(|| refuse("its parent has no keys"))?;
            place = fields.entry(part).or_insert(Value::Null);
        }
        *place = match serde_json::from_str::<Value>(text) {
            _ if place.is_string() => text.as_str().into(),
            Ok(Value::Number(number)) if place.is_number() || number.to_string() == *text => {
                number.into()
            }
            Ok(Value::Number(_) | Value::String(_)) | Err(_) => text.as_str().into(),
            Ok(value) => value,
        };
    }
    Ok(())
}
