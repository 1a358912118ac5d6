//! Golden values and properties of the encodings.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, Int64Array},
    compute::SortOptions,
    datatypes::i256,
};
use noetl_core::ErrorKind;
use noetl_types::{ColumnBuilder, Type, row_text};
use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::{KeyCodec, RowCodec, Rows, integer, vnodes};

/// Each type's values in PostgreSQL's ascending order.
const ASCENDING_VALUES: &[(&str, &[&str])] = &[
    ("boolean", &["f", "t"]),
    ("smallint", &["-32768", "-257", "-256", "-1", "0", "189", "190", "255", "256", "32767"]),
    ("integer", &["-2147483648", "0", "2147483647"]),
    ("bigint", &["-9223372036854775808", "-2", "7", "9223372036854775807"]),
    ("real", &["-Infinity", "-1.5", "0", "1e-40", "3.25", "Infinity", "NaN"]),
    ("double precision", &["-Infinity", "-1e300", "-5e-324", "0", "0.1", "Infinity", "NaN"]),
    ("numeric(38,2)", &["-1e35", "-92233720368547758.09", "0", "92233720368547758.08", "1e35"]),
    ("numeric", &["-1e45", "-1", "-1e-30", "0", "1e-30", "1.5", "1e45"]),
    ("text", &["", "\u{1}", "\u{1}\u{1}", "\u{2}", "a", "a\u{1}", "ab", "é"]),
    ("bytea", &[r"\x", r"\x00", r"\x0000", r"\x0001", r"\x01", r"\x02", r"\xff", r"\xffff"]),
    ("uuid", &["00000000-0000-0000-0000-000000000000", "ffffffff-0000-0000-0000-000000000001"]),
    ("jsonb", &["1", "2"]),
    ("date", &["1900-01-01", "1970-01-01", "2024-02-29"]),
    ("time", &["00:00:00", "23:59:59.999999"]),
    ("timestamp", &["-infinity", "1969-12-31 23:59:59", "2024-01-01 00:00:00", "infinity"]),
    ("timestamptz", &["1969-12-31 23:59:59+00", "2024-01-01 00:00:00+00"]),
    ("interval", &["-2 days -01:00:00", "0", "23:59:59", "1 day", "400 days 00:00:01"]),
    ("integer[]", &["{}", "{-1,5}", "{1}", "{1,2}", "{1,NULL}", "{NULL}"]),
    ("text[]", &["{}", r#"{""}"#, r#"{"",a}"#, "{a}", "{a,NULL}"]),
];

fn column(of: &str, values: &[Option<&str>]) -> (Type, ArrayRef) {
    let of: Type = of.parse().unwrap();
    let mut builder = ColumnBuilder::new(&of, values.len());
    for value in values {
        match value {
            Some(text) => builder.push_text(text).unwrap(),
            None => builder.push_null(),
        }
    }
    (of, builder.finish())
}

/// A type's values, then NULL, as a slice of a longer array.
fn sample(of: &str, values: &[&str]) -> (Type, ArrayRef) {
    let padded = [values[1]].into_iter().chain(values.iter().copied()).map(Some).chain([None]);
    let (of, array) = column(of, &padded.collect::<Vec<_>>());
    (of, array.slice(1, values.len() + 1))
}

fn encoded(of: &str, value: Option<&str>) -> (Vec<u8>, Vec<u8>) {
    let (of, array) = column(of, &[value]);
    let (types, columns) = ([of], [array]);
    let (mut key, mut row) = (Rows::default(), Rows::default());
    KeyCodec::new(&types).encode(&columns, 1, &mut key).unwrap();
    RowCodec::new(&types).encode(&columns, 1, &mut row).unwrap();
    (key.bytes().to_vec(), row.bytes().to_vec())
}

fn vnodes_of(columns: &[ArrayRef], count: u16) -> Vec<u16> {
    let mut out = Vec::new();
    vnodes(columns, columns[0].len(), count, &mut out).unwrap();
    out
}

#[test]
fn stored_bytes_never_change() {
    let golden: &[(&str, &str, &[u8], &[u8])] = &[
        ("boolean", "t", b"\x22", b"\x22"),
        ("integer", "189", b"\xde", b"\xde"),
        ("integer", "190", b"\xdf\xbe", b"\xdf\xbe"),
        ("bigint", "65536", b"\xe1\x01\0\0", b"\xe1\x01\0\0"),
        ("smallint", "-257", b"\x1f\xfe\xff", b"\x1f\xfe\xff"),
        ("numeric(10,2)", "2.56", b"\xe0\x01\0", b"\xe0\x01\0"),
        ("real", "1.5", b"\x01\xbf\xf8\0\0\0\0\0\0", b"\x01\x3f\xc0\0\0"),
        ("bytea", r"\x000161", b"\x01\x01\x01\x01\x02a\0", b"\x24\0\x01a"),
        ("text", "ab", b"\x01ab\0", b"\x23ab"),
        ("date", "1970-01-03", b"\x23", b"\x23"),
        ("interval", "0.000001 seconds", b"\xe0\x03\xe8", b"\x21\x21\xe0\x03\xe8"),
        ("integer[]", "{1,NULL}", b"\x01\x22\xff\0", b"\x01\x22\xff\0"),
    ];
    for (of, value, key, row) in golden {
        assert_eq!(encoded(of, Some(value)), (key.to_vec(), row.to_vec()), "{value} as {of}");
    }
    assert_eq!(encoded("text", None), (vec![0xFF], vec![0xFF]));
}

#[test]
fn vnodes_never_change() {
    let numbers = [Some("0"), Some("1"), Some("-1"), Some("123456789"), None];
    for of in ["bigint", "integer", "numeric(20,0)"] {
        assert_eq!(vnodes_of(&[column(of, &numbers).1], 256), [57, 236, 119, 217, 193]);
        assert_eq!(vnodes_of(&[column(of, &numbers[..4]).1], 1000), [33, 436, 607, 417]);
    }
    let one = |of, value| column(of, &[Some(value)]).1;
    assert_eq!(vnodes_of(&[one("bigint", "1"), one("smallint", "2")], 256), [180]);
    assert_eq!(vnodes_of(&[one("real", "1.5")], 256), [142]);
    assert_eq!(vnodes_of(&[column("text", &[Some(""), Some("abc")]).1], 256), [113, 51]);
}

#[test]
fn consecutive_keys_spread_evenly() {
    let mut counts = [0; 256];
    let keys: ArrayRef = Arc::new(Int64Array::from_iter_values(0..256_000));
    vnodes_of(&[keys], 256).into_iter().for_each(|vnode| counts[usize::from(vnode)] += 1);
    assert!(counts.iter().all(|count| (850..1150).contains(count)), "{counts:?}");
}

#[test]
fn keys_sort_as_their_values_in_every_order_and_read_back() {
    for (name, values) in ASCENDING_VALUES {
        for (descending, nulls_first) in
            [(false, false), (false, true), (true, false), (true, true)]
        {
            // The column is encoded twice, to catch an encoding that does not mark its own end.
            let (of, array) = sample(name, values);
            let order = SortOptions { descending, nulls_first };
            let codec = KeyCodec::ordered(&[of.clone(), of], &[order, order]);
            let (columns, mut keys) = ([array.clone(), array], Rows::default());
            codec.encode(&columns, values.len() + 1, &mut keys).unwrap();

            let mut expected: Vec<_> = (0..values.len()).collect();
            if descending {
                expected.reverse();
            }
            expected.insert(if nulls_first { 0 } else { values.len() }, values.len());
            assert!(expected.is_sorted_by(|a, b| keys.get(*a) < keys.get(*b)), "{name} {order}");

            let mut slices: Vec<_> = keys.iter().collect();
            assert_eq!(codec.decode(&mut slices).unwrap(), columns, "{name} {order}");
            assert!(slices.iter().all(|rest| rest.is_empty()));
        }
    }
}

#[test]
fn rows_read_back_and_can_be_stepped_over() {
    for (name, values) in ASCENDING_VALUES {
        let (of, array) = sample(name, values);
        let codec = RowCodec::new(&[of.clone(), of]);
        let (columns, mut rows) = ([array.clone(), array.clone()], Rows::default());
        codec.encode(&columns, array.len(), &mut rows).unwrap();
        assert_eq!(codec.decode(&mut rows.iter().collect::<Vec<_>>()).unwrap(), columns, "{name}");
        let second = codec.decode_some(&mut rows.iter().collect::<Vec<_>>(), &[false, true]);
        assert_eq!(second.unwrap(), [None, Some(array)], "{name}");
    }
}

#[test]
fn a_batch_gives_the_bytes_that_its_rows_do_alone() {
    let mut random = StdRng::seed_from_u64(2);
    let mut batch = Rows::default();
    for _ in 0..300 {
        let (rows, mut types, mut columns, mut orders) =
            (random.random_range(0..40), Vec::new(), Vec::new(), Vec::new());
        for _ in 0..random.random_range(0..4) {
            let of = ["integer", "bigint", "text"][random.random_range(0..3)];
            let mut value = || {
                let text = match of {
                    "integer" => (random.random::<i32>() >> random.random_range(0..32)).to_string(),
                    "bigint" => (random.random::<i64>() >> random.random_range(0..64)).to_string(),
                    _ if random.random_bool(0.01) => "a\u{1}".to_owned(),
                    _ => "x".repeat(random.random_range(0..15) * random.random_range(0..20)),
                };
                random.random_bool(0.9).then_some(text)
            };
            let values: Vec<_> = (0..=rows).map(|_| value()).collect();
            let (of, array) = column(of, &values.iter().map(Option::as_deref).collect::<Vec<_>>());
            types.push(of);
            columns.push(array.slice(1, rows));
            orders.push(SortOptions::new(random.random_bool(0.2), random.random()));
        }
        let alone = |encoder: crate::Encoder<'_>| {
            let mut alone = Rows::default();
            (0..rows).for_each(|row| alone.push_with(|out| encoder.write(row, out)));
            alone
        };
        let (keys, whole) = (KeyCodec::ordered(&types, &orders), RowCodec::new(&types));
        keys.encode(&columns, rows, &mut batch).unwrap();
        assert_eq!(batch, alone(keys.encoder(&columns).unwrap()));
        assert_eq!(keys.decode(&mut batch.iter().collect::<Vec<_>>()).unwrap(), columns);
        whole.encode(&columns, rows, &mut batch).unwrap();
        assert_eq!(batch, alone(whole.encoder(&columns).unwrap()));
        assert_eq!(whole.decode(&mut batch.iter().collect::<Vec<_>>()).unwrap(), columns);
    }
}

#[test]
fn equal_values_share_a_key_and_a_vnode_but_not_a_row() {
    for (name, a, b) in
        [("real", "-0", "0"), ("float8", "-0", "0"), ("interval", "1 mon", "30 days")]
    {
        let (first, second) = (encoded(name, Some(a)), encoded(name, Some(b)));
        assert_eq!(first.0, second.0);
        let (of, both) = column(name, &[Some(a), Some(b)]);
        let placed = vnodes_of(&[both], 32768);
        assert_eq!(placed[0], placed[1]);
        assert!(!KeyCodec::is_exact(&of));
        let back = RowCodec::new(&[of]).decode(&mut [&first.1[..]]).unwrap();
        assert_eq!(row_text(&back, 0), format!("({a})"));
    }
}

#[test]
fn integers_of_every_width_keep_their_order() {
    let mut random = StdRng::seed_from_u64(1);
    let mut values: Vec<_> = (0..20_000)
        .map(|_| i256::from_le_bytes(random.random()) >> random.random::<u8>())
        .collect();
    values.extend([i256::MIN, i256::MAX]);
    values.sort();
    values.dedup();
    let mut rows = Rows::default();
    values.iter().for_each(|value| rows.push_with(|out| integer::put_wide(*value, out)));
    assert!(rows.iter().is_sorted_by(|a, b| a < b));
    let back: Vec<_> =
        rows.iter().map(|mut row| integer::take_wide(&mut row, 0).unwrap()).collect();
    assert_eq!(back, values);
}

#[test]
fn a_value_cut_short_is_an_error() {
    for (name, values) in ASCENDING_VALUES {
        let types = [name.parse().unwrap()];
        let (key, row) = encoded(name, values.last().copied());
        for length in 0..key.len() {
            let error = KeyCodec::new(&types).decode(&mut [&key[..length]]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Corrupt);
        }
        for length in 0..row.len() {
            let error = RowCodec::new(&types).decode(&mut [&row[..length]]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Corrupt);
        }
    }
}

#[test]
fn a_column_of_another_type_is_refused() {
    let text = [column("text", &[Some("1")]).1];
    assert!(KeyCodec::new(&[Type::Int8]).encode(&text, 1, &mut Rows::default()).is_err());
}
