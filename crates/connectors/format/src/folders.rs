//! Columns that are kept in the names of folders, as in `day=2024-01-15/part-0.parquet`.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

/// As Hive writes NULL, and as older versions of DuckDB do.
const NULLS: [&str; 2] = ["__HIVE_DEFAULT_PARTITION__", "NULL"];
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// The keys and values of a file's folders, from the outermost.
pub(crate) fn of(file: &str) -> impl DoubleEndedIterator<Item = (String, Option<String>)> {
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let folders = file.rsplit_once('/').map_or("", |(folders, _)| folders).split('/');
    let pairs =
        folders.filter_map(|folder| folder.split_once('=').filter(|pair| !pair.0.is_empty()));
    pairs.map(move |(key, value)| (decode(key), (!NULLS.contains(&value)).then(|| decode(value))))
}

/// The name of one folder, which no value can lead out of.
pub fn name(key: &str, value: Option<&str>) -> String {
    let value = match value {
        None => NULLS[0].to_owned(),
        Some(text) if NULLS.contains(&text) => format!("%{:X}{}", text.as_bytes()[0], &text[1..]),
        Some(text) => utf8_percent_encode(text, ESCAPED).to_string(),
    };
    format!("{}={value}", utf8_percent_encode(key, ESCAPED))
}
