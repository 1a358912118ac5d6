//! Dates and numbers as a country writes them. They are respelled, and then parsed as any other.

use noetl_core::Result;
use noetl_options::{Options, Report};
use noetl_types::{Type, date_template::DateFormat};
use serde::{Deserialize, Serialize};

use crate::{
    cells::{Cells, Span},
    convert::{excerpt, starts_with_day},
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Options, Serialize, Deserialize)]
#[serde(default)]
pub struct Notation {
    /// How dates are written, as to_date spells it, such as DD.MM.YYYY.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub date_format: Option<String>,
    /// What comes before a number's fraction; else a point.
    #[option(shape = Choice(&[",", "."]))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decimal: Option<char>,
    /// What comes between a number's groups of digits.
    #[option(shape = Choice(&[".", ",", " ", "'"]))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub thousands: Option<char>,
}

impl Notation {
    pub(crate) fn check(&self, report: &mut Report<'_>) {
        if let Err(error) = self.dates() {
            let hint = "write it as for to_date, such as `DD.MM.YYYY` or `MM/DD/YYYY HH24:MI`";
            report.error("date_format", error.message(), hint);
        }
        if self.thousands == Some(self.point()) {
            let message = format!("`{}` is both `thousands` and `decimal`", self.point());
            report.error("thousands", message, "set `decimal` to the other of `,` and `.`");
        }
    }

    pub(crate) fn is_plain(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn dates(&self) -> Result<Option<DateFormat<'_>>> {
        self.date_format.as_deref().map(DateFormat::new).transpose()
    }

    pub(crate) fn has_numbers(&self) -> bool {
        self.point() != '.' || self.thousands.is_some()
    }

    fn point(&self) -> char {
        self.decimal.unwrap_or('.')
    }

    /// Spreadsheets write spaces that do not break, and apostrophes that curl.
    fn is_between_groups(&self, c: char) -> bool {
        match self.thousands {
            Some(' ') => matches!(c, ' ' | '\u{a0}' | '\u{202f}'),
            Some('\'') => matches!(c, '\'' | '’'),
            other => other == Some(c),
        }
    }

    /// Appends a number with a point and no separators, unless it is none in this notation.
    pub(crate) fn write_number(&self, text: &str, out: &mut Vec<u8>) -> bool {
        let text = text.trim();
        let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
        let (mantissa, exponent) =
            unsigned.split_at(unsigned.find(['e', 'E']).unwrap_or(unsigned.len()));
        let (whole, fraction) = mantissa.split_once(self.point()).unwrap_or((mantissa, ""));
        let groups = || whole.split(|c| self.is_between_groups(c));
        let last = groups().count() - 1;
        // In India, all groups but the last have two digits.
        let is_group = |(index, group): (usize, &str)| match index {
            _ if last == 0 => true,
            0 => (1..=3).contains(&group.len()) && !group.starts_with('0'),
            _ => group.len() == 3 || group.len() == 2 && index < last,
        };
        let digits = || groups().chain([fraction]).flat_map(str::bytes);
        let is_number = groups().enumerate().all(is_group)
            && digits().all(|byte| byte.is_ascii_digit())
            && digits().next().is_some();
        if is_number {
            out.extend(
                text[..text.len() - unsigned.len()].bytes().chain(groups().flat_map(str::bytes)),
            );
            out.extend((!fraction.is_empty()).then_some(b'.'));
            out.extend(fraction.bytes().chain(exponent.bytes()));
        }
        is_number
    }

    /// Respells a column's cells. In JSON, only strings are in the notation.
    pub(crate) fn respell(&self, cells: &mut Cells<'_>, ty: &Type, is_json: bool) -> Result<()> {
        let is_date = matches!(ty, Type::Date | Type::Timestamp | Type::TimestampTz);
        let dates = self.dates()?.filter(|_| is_date);
        if dates.is_none() && !(ty.is_number() && self.has_numbers()) {
            return Ok(());
        }
        let mut respelled = Vec::new();
        for row in 0..cells.spans.len() {
            let span = cells.spans[row];
            let text = cells.get(span).filter(|_| !is_json || cells.is_json_string(span));
            let Some(Ok(text)) = text.map(str::from_utf8) else { continue };
            respelled.clear();
            let matches = match &dates {
                Some(dates) => dates.write_iso(text.trim(), &mut respelled),
                None => self.write_number(text, &mut respelled),
            };
            if matches {
                let write = |out: &mut Vec<u8>| {
                    out.extend_from_slice(&respelled);
                    true
                };
                cells.spans[row] = cells.build(write).unwrap_or(Span::NULL);
            } else if let Some(why) = self.mismatch(text, is_date) {
                cells.faults.push((row, why));
                cells.spans[row] = Span::NULL;
            }
        }
        Ok(())
    }

    /// `None` for what the usual parser cannot misread, such as an ISO date or `NaN`.
    fn mismatch(&self, text: &str, is_date: bool) -> Option<String> {
        let value = excerpt(text);
        if is_date {
            let format = self.date_format.as_ref().filter(|_| starts_with_day(text))?;
            return Some(format!("\"{value}\" is not a date in the `date_format`, {format}"));
        }
        let thousands = self
            .thousands
            .map_or("no `thousands`".to_owned(), |own| format!("`thousands` \"{own}\""));
        let point = self.point();
        text.contains(['.', ',']).then(|| {
            format!("\"{value}\" is not a number with `decimal` \"{point}\" and {thousands}")
        })
    }
}

/// The options under which this would be a number, if only those are missing.
pub(crate) fn options_for_number(text: &str) -> Option<&'static str> {
    let notations = [
        (',', None, "`decimal: \",\"`, and `thousands` if any number has groups"),
        ('.', Some(','), "`thousands: \",\"`"),
        (',', Some('.'), "`decimal: \",\"` and `thousands: \".\"`"),
        ('.', Some(' '), "`thousands: \" \"`"),
        (',', Some(' '), "`decimal: \",\"` and `thousands: \" \"`"),
        ('.', Some('\''), "`thousands: \"'\"`"),
    ];
    let reads = |decimal, thousands| {
        let notation = Notation { decimal: Some(decimal), thousands, date_format: None };
        notation.write_number(text, &mut Vec::new())
    };
    if text.contains(char::is_alphabetic) || reads('.', None) {
        return None;
    }
    let mut fitting = notations.into_iter().filter(|own| reads(own.0, own.1));
    match (fitting.next()?, fitting.next()) {
        ((_, None, _), Some(('.', Some(','), _))) => Some("`decimal` or `thousands` to \",\""),
        (first, _) => Some(first.2),
    }
}
