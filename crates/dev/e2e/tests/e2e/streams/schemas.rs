//! Avro and Protobuf, with a registry or a schema file.

use serde_json::json;

use super::{RUN, into_table, kafka::Kafka, rows, run_and_read};
use crate::{assert_has, connectors::api::Api};

fn framed(id: u8, datum: &[u8]) -> Vec<u8> {
    [&[0, 0, 0, 0, id], datum].concat()
}

fn tool(options: &str) -> String {
    format!("{{kind: kafka, auth: k, topic: in, {options}}}")
}

#[test]
fn an_avro_schema_may_change_in_the_middle_of_a_topic() {
    let record = |fields| {
        json!({"schema": json!({"type": "record", "name": "r", "fields": fields}).to_string()})
            .to_string()
    };
    let (id, name) = (
        json!({"name": "id", "type": "long"}),
        json!({"name": "name", "type": ["null", "string"]}),
    );
    let registry = Api::start(&[
        ("/schemas/ids/1", &record(json!([id]))),
        ("/schemas/ids/2", &record(json!([name, id]))),
        ("/schemas/ids/3", r#"{"schema": "\"long\""}"#),
    ]);
    registry.answer("/schemas/ids/9", 404, r#"{"error_code": 40403}"#);
    let (kafka, options) =
        (Kafka::start(1), format!("format: avro, envelope: upsert, registry: '{}'", registry.url));
    let table = "schema: {id: int, name: text}, primary_key: id";
    let noetl = kafka.noetl(&into_table(&tool(&options), table));
    // Avro doubles a number, and a length.
    let values = [framed(1, &[2]), framed(2, b"\x02\x04ab\x04"), framed(1, &[6])];
    kafka.send(0, &values.each_ref().map(|value| (None, Some(&value[..]))));
    kafka.send(0, &[(Some(&framed(3, &[6])), None)]);
    assert_eq!(run_and_read(&noetl), "1,; 2,ab");

    let values = [framed(9, &[2]), framed(2, b"\x02\x7e"), framed(1, &[8])];
    kafka.send(0, &values.each_ref().map(|value| (None, Some(&value[..]))));
    assert_has(
        &noetl.fails(1, RUN),
        "topic `in`, partition 0, offset 4: schema 9: the registry does not have it",
    );
    noetl.write("p.yaml", into_table(&tool(&options), &format!("{table}, on_error: continue")));
    noetl.try_cli(RUN);
    assert_eq!(rows(&noetl, "SELECT id FROM p.t ORDER BY 1"), "1; 2; 4");
    assert_has(&noetl.cli(&["errors", "p.yaml"]), "offset 5: it is not Avro");
}

#[test]
fn protobuf_is_read_by_a_file_or_a_registry_with_their_imports() {
    let kinds = r#"syntax = "proto3"; enum Kind { PLAIN = 0; RARE = 1; }"#;
    let main = r#"syntax = "proto3"; import "kinds.proto"; import "google/protobuf/timestamp.proto";
        message Other { string text = 1; }
        message Order { int64 order_id = 1; Kind kind = 2; google.protobuf.Timestamp at = 3; bytes raw = 4; optional int32 n = 5; }"#;
    let datum = b"\x08\x07\x10\x01\x1a\x02\x08\x3c\x22\x01\xff";
    let table = "schema: {order_id: int, kind: text, at: timestamptz, raw: bytea, n: int}";
    let expected = r"7,RARE,1970-01-01 00:01:00+00,\xff,";

    let kafka = Kafka::start(1);
    let noetl = kafka.noetl(&into_table(
        &tool("format: protobuf, schema_file: protos/main.proto, message_type: Order"),
        table,
    ));
    noetl.write("protos/main.proto", main);
    assert_has(&noetl.fails(1, RUN), "kinds.proto");
    noetl.write("protos/kinds.proto", kinds);
    kafka.send(0, &[(None, Some(datum))]);
    assert_eq!(run_and_read(&noetl), expected);

    let references = [json!({"name": "kinds.proto", "subject": "a/b", "version": 3})];
    let registry = Api::start(&[
        (
            "/schemas/ids/1",
            &json!({"schemaType": "PROTOBUF", "schema": main, "references": references})
                .to_string(),
        ),
        (
            "/subjects/a%2Fb/versions/3",
            &json!({"schemaType": "PROTOBUF", "schema": kinds}).to_string(),
        ),
    ]);
    let kafka = Kafka::start(1);
    let noetl = kafka.noetl(&into_table(
        &tool(&format!("format: protobuf, registry: '{}'", registry.url)),
        table,
    ));
    kafka.send(0, &[(None, Some(&framed(1, &[&[2, 2], &datum[..]].concat())))]);
    assert_eq!(run_and_read(&noetl), expected);
}
