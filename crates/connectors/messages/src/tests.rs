//! Each format and envelope, from messages to rows.

use noetl_connect::DecodeOptions;
use noetl_pb::Column;
use noetl_types::row_text;
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::json;

use crate::{
    Batch, Message, Reading, avro,
    batch::Schema,
    decoder,
    options::{Envelope, Format},
};

type Pair<'a> = (Option<&'a [u8]>, Option<&'a [u8]>);

/// The rows, and then the errors. `columns` is as `a int, b text`, and an envelope's key is the first.
fn read(
    reading: Reading,
    schema: Option<bytes::Bytes>,
    columns: &str,
    messages: &[Pair<'_>],
) -> Vec<String> {
    let column = |text: &str| text.split_once(' ').map(|(name, of)| Column::new(name, of)).unwrap();
    let (columns, mut batch): (Vec<_>, _) =
        (columns.split(", ").map(column).collect(), Batch::new("t".into(), 0));
    for (offset, (key, value)) in (0..).zip(messages.iter().copied()) {
        batch.push(Message { offset, key, value, time_micros: Some(1), ..Message::default() });
    }
    batch.context.columns = columns.clone();
    batch
        .context
        .schemas
        .extend(schema.map(|definition| (0, Schema { definition, problem: String::new() })));
    let key = Vec::from_iter((reading.envelope != Envelope::None).then(|| columns[0].name.clone()));
    let mut decoder =
        decoder(&reading, &columns, DecodeOptions { key, ..DecodeOptions::default() }).unwrap();
    let decoded = decoder.decode(&batch.into_chunk().unwrap()).unwrap();
    let rows = (0..decoded.rows).map(|row| row_text(&decoded.columns, row));
    rows.chain(decoded.rejected.iter().map(|(error, _)| error.to_string())).collect()
}

fn values<'a>(values: &[&'a [u8]]) -> Vec<Pair<'a>> {
    values.iter().map(|value| (None, Some(*value))).collect()
}

fn of(format: Format) -> Reading {
    Reading { format, ..Reading::default() }
}

#[track_caller]
fn assert_starts(found: &[String], expected: &[&str]) {
    let fits = found.len() == expected.len()
        && found.iter().zip(expected).all(|(own, start)| own.starts_with(start));
    assert!(fits, "{found:#?}");
}

#[test]
fn a_message_cannot_pose_as_its_own_metadata() {
    let messages = values(&[
        b"\xef\xbb\xbf {\"a\": 1, \"_offset\": 9}\r\n",
        b"{}",
        b"{\"a\": 1}, {\"a\": 2}",
        b"[1]",
    ]);
    assert_starts(
        &read(of(Format::Json), None, "a int, _offset bigint", &messages),
        &[
            "(1, 0)",
            "(NULL, 1)",
            "t, offset 2: the row is not JSON",
            "t, offset 3: the row is not a JSON object",
        ],
    );
}

#[test]
fn csv_and_text_fill_the_declared_columns() {
    let messages = values(&[b"1,\"a,\"\"b\",[1]\r\n", b"2,,", b"3,c", b"1,a,1\n2,b,2", b"x,c,1"]);
    assert_starts(
        &read(of(Format::Csv), None, "id int, _offset int, name text, tags jsonb", &messages),
        &[
            "(1, 0, a,\"b, [1])",
            "(2, 1, NULL, NULL)",
            "t, offset 2: it has 2 fields",
            "t, offset 3: it is not one row",
            "t, offset 4, column `id`",
        ],
    );
    let lines =
        read(of(Format::Text), None, "line text, _offset int", &values(&[b" a\"", b"\xff"]));
    assert_starts(&lines, &["( a\", 0)", "t, offset 1: it is not UTF-8"]);
}

#[test]
fn debezium_gives_upserts_and_deletes_with_plain_values() {
    let fields = json!([
        {"field": "price", "type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}},
        {"field": "day", "type": "int32", "name": "io.debezium.time.Date"},
        {"field": "at", "type": "int64", "name": "io.debezium.time.MicroTimestamp"},
    ]);
    let after = json!({"id": 1, "price": "/w==", "day": 1, "at": -1});
    let wrapped = json!({"schema": {"fields": [{"field": "after", "fields": fields}]}, "payload": {"op": "c", "after": after}}).to_string();
    let messages: [Pair<'_>; 6] = [
        (None, Some(wrapped.as_bytes())),
        (Some(br#"{"id": 2}"#), Some(br#"{"op": "d", "before": null}"#)),
        (Some(br#"{"id": 2}"#), None),
        (None, Some(br#"{"op": "u", "after": {"id": 3, "body": "__debezium_unavailable_value"}}"#)),
        (None, Some(br#"{"op": "t"}"#)),
        (None, Some(br#"{"id": 4}"#)),
    ];
    let reading = Reading { envelope: Envelope::Debezium, ..Reading::default() };
    assert_starts(
        &read(reading, None, "id int, price numeric(4,2), day date, at timestamp", &messages),
        &[
            "(1, -0.01, 1970-01-02, 1969-12-31 23:59:59.999999, 0)",
            "(2, NULL, NULL, NULL, 1)",
            "t, offset 3: it leaves a large value out",
            "t, offset 4: it truncates",
            "t, offset 5: it is not an event",
        ],
    );
}

const AVRO_COLUMNS: &str = "price numeric(6,2), at timestamptz, ratio float8, raw bytea, id uuid, either text, tags int[], state text";

fn avro_sample() -> (bytes::Bytes, Vec<u8>) {
    let fields = json!([
        {"name": "price", "type": {"type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 2}},
        {"name": "at", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {"name": "ratio", "type": "double"},
        {"name": "raw", "type": "bytes"},
        {"name": "id", "type": {"type": "string", "logicalType": "uuid"}},
        {"name": "either", "type": ["null", "int", "string"]},
        {"name": "tags", "type": {"type": "array", "items": "int"}},
        {"name": "state", "type": {"type": "enum", "name": "State", "symbols": ["OFF", "ON"]}},
    ]);
    let schema =
        avro::compile(&json!({"type": "record", "name": "r", "fields": fields}).to_string())
            .unwrap();
    let uuid = b"\x4800000000-0000-0000-0000-000000000001";
    (
        schema,
        [
            b"\x02\x7b\x02",
            &f64::NAN.to_le_bytes()[..],
            b"\x02\xff",
            uuid,
            b"\x04\x02x\x04\x02\x04\x00\x02",
        ]
        .concat(),
    )
}

#[test]
fn avro_keeps_every_value() {
    let (schema, datum) = avro_sample();
    let (short, long) = (&datum[..20], [&datum[..], &[0]].concat());
    let row = r"(1.23, 1970-01-01 00:00:00.001+00, NaN, \xff, 00000000-0000-0000-0000-000000000001, x, {1,2}, ON)";
    assert_starts(
        &read(
            of(Format::Avro),
            Some(schema),
            AVRO_COLUMNS,
            &values(&[&datum, short, &long, &datum]),
        ),
        &[row, row, "t, offset 1: it is not Avro", "t, offset 2: it is not Avro"],
    );
}

#[test]
fn a_damaged_message_is_a_row_or_an_error_and_spoils_no_other() {
    let ((schema, datum), mut rng) = (avro_sample(), StdRng::seed_from_u64(1));
    let proto = "syntax = 'proto3'; message M { string raw = 1; M next = 2; map<int32, double> ratio = 3; }";
    let proto = crate::protobuf::compile("m", [("m".to_owned(), proto.to_owned())].into()).unwrap();
    for (format, schema) in [(Format::Avro, schema), (Format::Protobuf, proto)] {
        let mut damage = |_| {
            let mut bytes = datum.clone();
            let at = rng.random_range(0..bytes.len());
            bytes.splice(at..=at, std::iter::repeat_n(rng.random::<u8>(), rng.random_range(0..10)));
            bytes
        };
        let damaged: Vec<_> = (0..1500).map(&mut damage).collect();
        let messages = values(&damaged.iter().map(Vec::as_slice).collect::<Vec<_>>());
        assert_eq!(read(of(format), Some(schema), AVRO_COLUMNS, &messages).len(), damaged.len());
    }
}
