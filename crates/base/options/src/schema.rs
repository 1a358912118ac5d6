//! The JSON Schema of a shape, for editors.

use serde_json::{Map, Value, json};

use crate::{Key, Shape};

impl Shape {
    /// [`Shape::Steps`] refers to `#/definitions/step`, which the caller defines.
    pub fn json_schema(&self) -> Value {
        let list = |item: Value| json!({"type": "array", "items": item});
        let one_or_list = |item: Value| json!({"anyOf": [item, list(item.clone())]});
        match self {
            Self::Text | Self::Template | Self::RowTemplate | Self::Name | Self::Delimiter => {
                json!({"type": "string"})
            }
            Self::OneStep | Self::Names => one_or_list(json!({"type": "string"})),
            Self::Texts => one_or_list(json!({"type": ["string", "number"]})),
            Self::Bool => json!({"type": "boolean"}),
            Self::Count(min, max) => json!({"type": "integer", "minimum": min, "maximum": max}),
            Self::Duration | Self::Period | Self::Lookback => {
                json!({"type": ["string", "number"], "examples": ["30s"]})
            }
            Self::Rate => json!({"type": "string", "pattern": "^[0-9]+ */", "examples": ["10/s"]}),
            Self::Size => json!({"type": ["string", "integer"], "examples": ["128MB"]}),
            Self::Path => one_or_list(json!({"type": ["string", "integer"]})),
            Self::Choice(words) => json!({"enum": words}),
            Self::Tier(words) => json!({"enum": ([*words, &["object"]].concat())}),
            Self::Schema => {
                one_or_list(json!({"type": "object", "additionalProperties": {"type": "string"}}))
            }
            Self::Data | Self::TemplatedMap => json!({"type": "object"}),
            Self::Templated => json!({}),
            Self::RowsByStep => {
                json!({"type": "object", "additionalProperties": list(Self::Data.json_schema())})
            }
            Self::Steps => list(json!({"$ref": "#/definitions/step"})),
            Self::List(item) => list(item.json_schema()),
            Self::Mapping(keys) => mapping(keys),
            Self::Shorthand(keys) => {
                let short = keys.first().map(|first| first.shape.json_schema());
                json!({"anyOf": short.into_iter().chain([mapping(keys)]).collect::<Value>()})
            }
            Self::Tagged(kinds) => {
                let variant = |(kind, keys): &(&str, Vec<Key>)| {
                    let mut schema = mapping(keys);
                    schema["properties"]["kind"] = json!({"const": kind});
                    json!({"allOf": [schema, {"required": ["kind"]}]})
                };
                json!({"oneOf": kinds.iter().map(variant).collect::<Value>()})
            }
        }
    }
}

fn mapping(keys: &[Key]) -> Value {
    let property = |key: &Key| {
        let mut schema = key.shape.json_schema();
        schema["description"] = key.help.into();
        (key.name.to_owned(), schema)
    };
    let required: Vec<&str> = keys.iter().filter(|key| key.required).map(|key| key.name).collect();
    json!({
        "type": "object",
        "properties": keys.iter().map(property).collect::<Map<_, _>>(),
        "required": required,
        "additionalProperties": false,
    })
}
