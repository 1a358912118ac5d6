//! Text input and output are compared with PostgreSQL's in `noetl-expr`. These cover the rest.

use std::sync::Arc;

use arrow::{array::*, datatypes::*};
use bigdecimal::BigDecimal;

use noetl_types::{
    ColumnBuilder, ColumnWriter, Type, calendar, cast, ipc, literal, numeric, row_text,
};

/// A type, a value, and the bytes that PostgreSQL sends for it.
const VALUES: [(&str, &str, &str); 15] = [
    ("boolean", "t", "01"),
    ("smallint", "-2", "fffe"),
    ("bigint", "3000000000", "00000000b2d05e00"),
    ("double precision", "1.5", "3ff8000000000000"),
    ("numeric(10,2)", "-12345.60", "0003000140000002000109291770"),
    ("numeric", "0.00005", "0001fffe000000051388"),
    ("numeric", "0", "0000000000000000"),
    ("bytea", "\\x00ff", "00ff"),
    ("jsonb", "[1]", "015b315d"),
    ("date", "1999-12-31", "ffffffff"),
    ("timestamp with time zone", "2000-01-01 00:00:01+00", "00000000000f4240"),
    ("timestamp without time zone", "infinity", "7fffffffffffffff"),
    ("interval", "1 mon -2 days +00:00:00.000003", "0000000000000003fffffffe00000001"),
    ("text[]", "{}", "000000000000000000000019"),
    ("integer[]", "{7,NULL}", "00000001000000010000001700000002000000010000000400000007ffffffff"),
];

fn text(array: &ArrayRef) -> String {
    (0..array.len()).map(|row| row_text(std::slice::from_ref(array), row)).collect()
}

#[test]
fn values_cross_the_wire_format() {
    for (name, value, wire) in VALUES {
        let ty: Type = name.parse().unwrap();
        assert_eq!(ty.to_string(), name);
        assert_eq!(Type::from_oid(ty.oid(), ty.typmod()).as_ref(), Some(&ty));
        assert_eq!(Type::from_arrow(&ty.arrow()).unwrap(), ty);
        let mut bytes = Vec::new();
        ColumnWriter::new(&literal(&ty, Some(value)).unwrap()).unwrap().binary(0, &mut bytes);
        assert_eq!(hex::encode(&bytes), wire, "{value}");
        let mut builder = ColumnBuilder::new(&ty, 1);
        builder.push_binary(&bytes).unwrap();
        assert_eq!(text(&builder.finish()), format!("({value})"));
    }
}

#[test]
fn damaged_input_is_refused_or_read_and_adds_no_half_value() {
    for (name, value, wire) in VALUES {
        let mut builder = ColumnBuilder::new(&name.parse().unwrap(), 0);
        let (bytes, mut accepted) = (hex::decode(wire).unwrap(), 0);
        for at in 0..value.len() {
            for insert in ["", "é", "\"", "\\", "9999999999999999999", "-", ":", "e99"] {
                let (before, after) = value.split_at(at);
                accepted += usize::from(builder.push_text(&format!("{before}{insert}")).is_ok());
                accepted +=
                    usize::from(builder.push_text(&format!("{before}{insert}{after}")).is_ok());
            }
        }
        for at in 0..bytes.len() {
            let flipped = [&bytes[..at], &[!bytes[at]], &bytes[at + 1..]].concat();
            accepted +=
                [&bytes[..at], &flipped].iter().filter(|b| builder.push_binary(b).is_ok()).count();
        }
        builder.push_text(value).unwrap();
        let column = builder.finish();
        assert_eq!(column.len(), accepted + 1, "{name}");
        assert!(text(&column).ends_with(&format!("({value})")), "{name}");
    }
}

#[test]
fn input_past_a_limit_is_refused_with_its_cause() {
    for (ty, value, cause) in [
        ("numeric", "1e-31", "more than 30 digits"),
        ("numeric", "1e46", "10^46"),
        ("numeric", "NaN", "cannot hold NaN"),
        ("int[]", "{{1}}", "one dimension"),
        ("jsonb", &"[".repeat(100_000), "nested more than"),
    ] {
        let error = literal(&ty.parse().unwrap(), Some(value)).unwrap_err();
        assert!(error.message().contains(cause), "{error}");
    }
}

#[test]
fn the_calendar_agrees_with_chrono() {
    use chrono::Datelike;
    for days in (-1_000_000..1_000_000).step_by(37) {
        let date = chrono::DateTime::from_timestamp(days * 86_400, 0).unwrap();
        let civil = (i64::from(date.year()), date.month(), date.day());
        assert_eq!(calendar::civil_from_days(days), civil);
        assert_eq!(calendar::days_from_civil(civil.0, civil.1, civil.2), days);
    }
}

#[test]
fn short_division_agrees_with_long_division() {
    let values = [1, -3, 7, 9_999, 10_000, -123_456_789, 5 * 10_i128.pow(20)];
    for (a, b) in values.iter().flat_map(|a| values.map(|b| (*a, b))) {
        for (a_scale, b_scale) in [(0, 0), (2, 0), (0, 5), (9, 3)] {
            let long = numeric::divide(
                &BigDecimal::new(a.into(), a_scale),
                &BigDecimal::new(b.into(), b_scale),
            );
            let short = numeric::quotient(
                (i256::from_i128(a), a_scale as u8),
                (i256::from_i128(b), b_scale as u8),
            );
            assert_eq!(short, numeric::from_big(&long.unwrap(), &Type::Numeric), "{a} / {b}");
        }
    }
}

#[test]
fn foreign_arrow_types_are_taken_in() {
    let zoned = TimestampNanosecondArray::from(vec![1_500_000_000]).with_timezone("+02:00");
    let names: ArrayRef = Arc::new(StringViewArray::from(vec!["a\"b"]));
    let lists = LargeListArray::from_iter_primitive::<UInt8Type, _, _>([Some([Some(1), None])]);
    let row = StructArray::try_from(vec![("name", names), ("n", Arc::new(lists.clone()))]).unwrap();
    let cases: [(ArrayRef, &str, &str); 4] = [
        (Arc::new(zoned), "timestamptz", "(1970-01-01 00:00:01.5+00)"),
        (Arc::new(UInt64Array::from(vec![u64::MAX])), "numeric", "(18446744073709551615)"),
        (Arc::new(lists), "int[]", "({1,NULL})"),
        (Arc::new(row), "jsonb", r#"({"n": [1, null], "name": "a\"b"})"#),
    ];
    for (array, ty, expected) in cases {
        assert_eq!(text(&cast(&array, &ty.parse().unwrap()).unwrap()), expected);
    }
    assert!(cast(&(Arc::new(UInt64Array::from(vec![u64::MAX])) as _), &Type::Int8).is_err());
}

#[test]
fn a_batch_survives_encoding_and_a_cut_one_is_refused() {
    let column = |(ty, value, _): (&'static str, _, _)| {
        (ty, literal(&ty.parse().unwrap(), Some(value)).unwrap())
    };
    let batch = RecordBatch::try_from_iter(VALUES.map(column)).unwrap();
    let bytes = ipc::encode(&batch).unwrap();
    assert_eq!(ipc::decode(bytes.clone()).unwrap(), batch);
    assert!(ipc::decode(bytes.slice(..bytes.len() / 2)).is_err());
}
