//! The playbook's JSON Schema, for editors. It is made from the keys that validation uses.

use serde_json::{Map, Value, json};

use crate::{
    keys,
    shape::{Fields, Shape},
};

pub fn json_schema() -> Value {
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "NoETL playbook",
        "anyOf": [mapping(keys::PLAYBOOK), describe(Shape::Steps)],
        "definitions": {"step": {"anyOf": [describe(keys::PIPELINE_STEP), describe(keys::PLAIN_STEP)]}},
    })
}

fn describe(shape: Shape) -> Value {
    let one_or_list = |item: Value| json!({"anyOf": [item, {"type": "array", "items": item}]});
    match shape {
        Shape::Text | Shape::Template | Shape::Name | Shape::Delimiter => json!({"type": "string"}),
        Shape::OneStep | Shape::Names => one_or_list(json!({"type": "string"})),
        Shape::Texts => one_or_list(json!({"type": ["string", "number"]})),
        Shape::Bool => json!({"type": "boolean"}),
        Shape::Count(min, max) => json!({"type": "integer", "minimum": min, "maximum": max}),
        Shape::Duration | Shape::Period | Shape::Lookback => {
            json!({"type": ["string", "number"], "examples": ["30s"]})
        }
        Shape::Rate => json!({"type": "string", "pattern": "^[0-9]+ */", "examples": ["10/s"]}),
        Shape::Choice(words) => json!({"enum": words}),
        Shape::Tier(words) => json!({"enum": ([words, &["object"]].concat())}),
        Shape::Store => json!({"anyOf": [describe(keys::TIER), mapping(keys::STORE)]}),
        Shape::Schema => {
            one_or_list(json!({"type": "object", "additionalProperties": {"type": "string"}}))
        }
        Shape::Data | Shape::TemplatedMap => json!({"type": "object"}),
        Shape::Templated => json!({}),
        Shape::RowsByStep => {
            json!({"type": "object", "additionalProperties": describe(Shape::List(&Shape::Data))})
        }
        Shape::Steps => json!({"type": "array", "items": {"$ref": "#/definitions/step"}}),
        Shape::List(item) => json!({"type": "array", "items": describe(*item)}),
        Shape::Mapping(fields) => mapping(fields),
        Shape::Tagged(kinds) => {
            let variant = |(kind, fields): &(&str, Fields)| {
                let mut schema = mapping(fields);
                schema["properties"]["kind"] = json!({"const": kind});
                json!({"allOf": [schema, {"required": ["kind"]}]})
            };
            json!({"oneOf": kinds.iter().map(variant).collect::<Value>()})
        }
    }
}

fn mapping(fields: Fields) -> Value {
    let keys = || fields.iter().copied().flatten();
    let properties: Map<String, Value> = keys()
        .map(|key| {
            let mut schema = describe(key.shape);
            schema["description"] = key.help.into();
            (key.name.to_owned(), schema)
        })
        .collect();
    let required: Vec<&str> = keys().filter(|key| key.required).map(|key| key.name).collect();
    json!({
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": false,
    })
}
