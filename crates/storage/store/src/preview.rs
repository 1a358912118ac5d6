//! A result's preview: a JSON object of at most 1 KB that shows how a JSON result starts.

use std::collections::BTreeMap;

use noetl_core::MB;
use serde_json::{Map, Value, json, value::RawValue};

/// Leaves room for the preview's own keys.
const BUDGET_BYTES: usize = 900;
const HEAD_BYTES: usize = 128;
const SAMPLE_ITEMS: usize = 3;

/// `None` if the bytes are not JSON. From 1 MB up, only their start is looked at.
pub(crate) fn preview(bytes: &[u8]) -> Option<Value> {
    let bytes = bytes.trim_ascii_start();
    if bytes.len() as u64 >= MB {
        let start = serde_json::from_slice::<&RawValue>(&bytes[..BUDGET_BYTES.min(bytes.len())]);
        let opens = matches!(bytes[0], b'{' | b'[') && start.is_err_and(|error| error.is_eof());
        return opens.then(|| head(bytes));
    }
    let mut room = BUDGET_BYTES;
    let mut fit = |key: &str, value: &RawValue| {
        let value = Some(value.get()).filter(|text| text.len() <= room)?;
        let value: Value = serde_json::from_str(value).ok()?;
        room = room.checked_sub(json!([key, value]).to_string().len())?;
        Some(value)
    };
    match bytes.first()? {
        b'[' => {
            let items: Vec<&RawValue> = serde_json::from_slice(bytes).ok()?;
            let sample: Vec<_> =
                items.iter().take(SAMPLE_ITEMS).map_while(|i| fit("", i)).collect();
            Some(json!({"_items": items.len(), "_sample": sample}))
        }
        b'{' => {
            let fields: BTreeMap<String, &RawValue> = serde_json::from_slice(bytes).ok()?;
            let mut shown: Map<_, _> = (fields.iter())
                .filter_map(|(key, value)| Some((key.clone(), fit(key, value)?)))
                .collect();
            if shown.len() < fields.len() {
                shown.insert("_omitted".to_owned(), (fields.len() - shown.len()).into());
            }
            Some(shown.into())
        }
        _ => {
            let value = serde_json::from_slice(bytes).ok()?;
            Some(fit("", value).map_or_else(|| head(bytes), |value| json!({"_value": value})))
        }
    }
}

fn head(bytes: &[u8]) -> Value {
    let text = bytes[..HEAD_BYTES.min(bytes.len())].utf8_chunks().next();
    json!({"_head": text.map_or("", |text| text.valid())})
}
