//! Records mostly differ from the one before only in their values. The text between the values has
//! then been parsed already, and need only be compared.

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::cells::Span;

/// A valid object without its values.
#[derive(Default)]
pub(super) struct Template<'a> {
    /// The text before each value, and the column that the value goes to.
    members: Vec<(&'a [u8], Option<usize>)>,
    /// What follows the last value. It is empty if there is no template.
    end: &'a [u8],
}

impl<'a> Template<'a> {
    /// Starts to take the form of a record, whose values are then to be added in order.
    pub(super) fn begin(&mut self, record: &'a [u8]) {
        self.members.clear();
        self.end = record;
    }

    pub(super) fn add(&mut self, value: &'a str, column: Option<usize>) {
        let span = Span::within(self.end, value.as_bytes());
        self.members.push((&self.end[..span.start as usize], column));
        self.end = &self.end[span.end()..];
    }

    pub(super) fn clear(&mut self) {
        self.begin(&[]);
    }

    /// Sets the columns' raw values, if the record is valid and has this form.
    pub(super) fn read(&self, record: &'a [u8], values: &mut [Option<&'a str>]) -> Option<()> {
        if self.end.is_empty() {
            return None;
        }
        let mut rest = simdutf8::basic::from_utf8(record).ok()?;
        // A string may not hold a control character, which is cheapest to rule out for them all.
        let is_printable = record.iter().fold(u8::MAX, |least, byte| least.min(*byte)) >= b' ';
        for (before, column) in &self.members {
            rest = rest.as_bytes().starts_with(before).then(|| &rest[before.len()..])?;
            let length = plain_length(rest.as_bytes()).filter(|_| is_printable);
            let value;
            (value, rest) = rest.split_at(length.or_else(|| parsed_length(rest))?);
            if let Some(column) = column {
                values[*column] = Some(value);
            }
        }
        (rest.as_bytes() == self.end).then_some(())
    }
}

/// Of a string with no escapes, or a positive integer.
fn plain_length(text: &[u8]) -> Option<usize> {
    match text {
        [b'"', inner @ ..] => {
            memchr::memchr2(b'"', b'\\', inner).filter(|at| inner[*at] == b'"').map(|at| at + 2)
        }
        [b'1'..=b'9', ..] => text
            .iter()
            .position(|byte| !byte.is_ascii_digit())
            .filter(|at| !b".eE".contains(&text[*at])),
        _ => None,
    }
}

fn parsed_length(text: &str) -> Option<usize> {
    let value = <&RawValue>::deserialize(&mut serde_json::Deserializer::from_str(text)).ok()?.get();
    (value.as_ptr() == text.as_ptr()).then_some(value.len())
}

#[cfg(test)]
mod tests {
    use noetl_pb::Column;
    use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};

    use crate::{DecodeOptions, json::RecordParser};

    const RECORDS: [&str; 4] = [
        r#"{"a":12,"b":"x","c":1.5e3,"d":null}"#,
        r#"{ "A": -0, "a": "é\n\"", "b": [1, {"c": true}], "B": 7 }"#,
        "{}",
        "17",
    ];

    #[test]
    fn a_record_reads_the_same_whatever_came_before_it() {
        let columns = ["a", "b", "c", "value"].map(|name| Column::new(name, "text"));
        let mut parser = RecordParser::new(&columns, &DecodeOptions::default()).unwrap();
        let (mut random, mut valid) = (StdRng::seed_from_u64(1), 0);
        for _ in 0..20_000 {
            let first = RECORDS.choose(&mut random).unwrap().as_bytes();
            let mut second = first.to_vec();
            for _ in 0..random.random_range(1..3) {
                let at = random.random_range(0..second.len());
                let byte = *b"\"\\{}[],: \t019.eE-ab\xc3\x01".choose(&mut random).unwrap();
                match random.random_range(0..3) {
                    0 => second.insert(at, byte),
                    1 if second.len() > 1 => _ = second.remove(at),
                    _ => second[at] = byte,
                }
            }
            let (text, length) = ([first, second.trim_ascii()].concat(), first.len());
            if text.len() == length {
                continue;
            }
            let records = [0..length, length..text.len()];
            let [after, alone] = [0, 1].map(|from| {
                let rows = parser.parse("t", &text, &records[from..]).unwrap();
                let skipped = 1 - from;
                let columns =
                    rows.columns.iter().map(|own| own.slice(skipped, own.len() - skipped));
                let errors = rows.rejected.into_iter().map(|(_, why)| why);
                (columns.collect::<Vec<_>>(), errors.collect::<Vec<_>>())
            });
            assert_eq!(after, alone, "{}", text.escape_ascii());
            valid += usize::from(alone.1.is_empty());
        }
        assert!(valid > 2000, "{valid}");
    }
}
