//! `pg_type`: the types that values can have here, with PostgreSQL's oids.

use noetl_types::Type;

use super::tables::{NamedRow, named_row};
use crate::write::modifier;

/// A type's name, oid, array's oid, length, category, and name in SQL.
const TYPES: [(&str, i64, i64, i16, char, &str); 22] = [
    ("bool", 16, 1000, 1, 'B', "boolean"),
    ("bytea", 17, 1001, -1, 'U', "bytea"),
    ("char", 18, 1002, 1, 'Z', "\"char\""),
    ("name", 19, 1003, 64, 'S', "name"),
    ("int8", 20, 1016, 8, 'N', "bigint"),
    ("int2", 21, 1005, 2, 'N', "smallint"),
    ("int4", 23, 1007, 4, 'N', "integer"),
    ("text", 25, 1009, -1, 'S', "text"),
    ("oid", 26, 1028, 4, 'N', "oid"),
    ("json", 114, 199, -1, 'U', "json"),
    ("float4", 700, 1021, 4, 'N', "real"),
    ("float8", 701, 1022, 8, 'N', "double precision"),
    ("bpchar", 1042, 1014, -1, 'S', "character"),
    ("varchar", 1043, 1015, -1, 'S', "character varying"),
    ("date", 1082, 1182, 4, 'D', "date"),
    ("time", 1083, 1183, 8, 'D', "time without time zone"),
    ("timestamp", 1114, 1115, 8, 'D', "timestamp without time zone"),
    ("timestamptz", 1184, 1185, 8, 'D', "timestamp with time zone"),
    ("interval", 1186, 1187, 16, 'T', "interval"),
    ("numeric", 1700, 1231, -1, 'N', "numeric"),
    ("uuid", 2950, 2951, 16, 'U', "uuid"),
    ("jsonb", 3802, 3807, -1, 'U', "jsonb"),
];
/// The oids of the functions that read and write the types start here.
const FIRST_FUNCTION: i64 = 5000;
const SUFFIXES: [&str; 4] = ["in", "out", "recv", "send"];
pub(super) const DEFAULT_COLLATION: i64 = 100;

/// Each type's four functions, and then those of arrays, with their oids. Clients tell types by them.
pub(super) fn functions() -> impl Iterator<Item = (i64, String)> {
    let stems = TYPES.iter().map(|(name, _, _, _, category, _)| {
        let is_parted = "DTU".contains(*category) && *name != "bytea" || *name == "numeric";
        format!("{name}{}", if is_parted { "_" } else { "" })
    });
    (FIRST_FUNCTION..).zip(
        stems
            .chain(["array_".into()])
            .flat_map(|stem| SUFFIXES.map(|suffix| format!("{stem}{suffix}"))),
    )
}

pub(super) fn rows() -> Vec<NamedRow> {
    let row = |number: usize, category: char, own: NamedRow| {
        let [input, output, receive, send] =
            [0, 1, 2, 3].map(|at| FIRST_FUNCTION + 4 * number as i64 + at);
        let shared = named_row![
            typnamespace = 11,
            typowner = 10,
            typtype = 'b',
            typisdefined = true,
            typdelim = ',',
            typtypmod = -1,
            typalign = 'i',
            typstorage = 'p',
            typinput = input,
            typoutput = output,
            typreceive = receive,
            typsend = send,
            typcollation = if category == 'S' { DEFAULT_COLLATION } else { 0 },
        ];
        [shared, own].concat()
    };
    let both = |(number, (name, oid, array, length, category, _)): (
        usize,
        (&str, i64, i64, i16, char, &str),
    )| {
        [
            row(
                number,
                category,
                named_row![
                    oid = oid,
                    typname = name,
                    typlen = length,
                    typbyval = (1..=8).contains(&length),
                    typcategory = category,
                    typarray = array
                ],
            ),
            row(
                TYPES.len(),
                category,
                named_row![
                    oid = array,
                    typname = format!("_{name}"),
                    typlen = -1,
                    typcategory = 'A',
                    typelem = oid
                ],
            ),
        ]
    };
    TYPES.into_iter().enumerate().flat_map(both).collect()
}

/// A column's type oid and modifier.
pub(super) fn of_column(sql_type: &Type, declared: Option<&str>) -> (i64, i64) {
    let number = declared.and_then(modifier).map(|number| number as i64);
    match declared {
        Some(text) if text.starts_with("character") => (
            if text.contains("varying") { 1043 } else { 1042 },
            number.map_or(-1, |length| length + 4),
        ),
        _ => (sql_type.oid().into(), number.unwrap_or(sql_type.typmod().into())),
    }
}

/// The name in `pg_type`.
pub(super) fn short_name(oid: i64) -> Option<String> {
    TYPES
        .iter()
        .find(|own| own.1 == oid || own.2 == oid)
        .map(|own| format!("{}{}", if own.1 == oid { "" } else { "_" }, own.0))
}

/// `format_type`.
pub(super) fn format(oid: i64, modifier: i64) -> String {
    let Some((_, scalar, _, _, category, name)) =
        TYPES.iter().find(|own| own.1 == oid || own.2 == oid)
    else {
        return if oid == 0 { "-" } else { "???" }.into();
    };
    let name = match (category, modifier) {
        (_, ..0) => name.to_string(),
        ('N', 4..) => format!("{name}({},{})", (modifier - 4) >> 16, (modifier - 4) & 0xffff),
        ('S', _) => format!("{name}({})", modifier - 4),
        _ => name.replacen(' ', &format!("({modifier}) "), 1),
    };
    if *scalar == oid { name } else { name + "[]" }
}

pub(super) fn named(name: &str) -> Option<i64> {
    let name = name.trim_start_matches("pg_catalog.").to_ascii_lowercase();
    let exact = TYPES.iter().find(|own| own.0 == name || own.5 == name).map(|own| own.1);
    exact.or_else(|| Some(name.parse::<Type>().ok()?.oid().into()))
}
