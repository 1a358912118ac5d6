//! COPY's options, and how its text and CSV formats spell a field.

use datafusion::sql::sqlparser::ast::{
    CopyLegacyCsvOption, CopyLegacyOption, CopyOption, CopyTarget,
};
use noetl_core::{Error, Result};

use crate::sql::unsupported;

/// A line that ends the data.
pub(super) const END_MARK: &[u8] = b"\\.";
/// The control characters that the text format writes as a letter after a backslash.
const ESCAPES: [(u8, u8); 6] =
    [(8, b'b'), (12, b'f'), (b'\n', b'n'), (b'\r', b'r'), (b'\t', b't'), (11, b'v')];

pub(crate) struct CopyFormat {
    pub csv: bool,
    pub binary: bool,
    pub delimiter: u8,
    pub quote: u8,
    pub escape: u8,
    pub null: String,
    pub header: bool,
}

impl CopyFormat {
    pub(crate) fn new(
        target: &CopyTarget,
        options: &[CopyOption],
        legacy: &[CopyLegacyOption],
    ) -> Result<Self> {
        if !matches!(target, CopyTarget::Stdin | CopyTarget::Stdout) {
            let message = "COPY cannot reach the server's files or programs: use STDIN or STDOUT, \
                           or psql's \\copy";
            return Err(Error::denied(message).with_sqlstate("42501"));
        }
        let (mut csv, mut binary, mut header) = (false, false, false);
        let (mut delimiter, mut quote, mut escape, mut null) = (None, '"', None, None);
        for option in options.iter().chain(&modern(legacy)?) {
            match option {
                CopyOption::Format(format) => match format.value.to_ascii_lowercase().as_str() {
                    format @ ("csv" | "text" | "binary") => {
                        (csv, binary) = (format == "csv", format == "binary")
                    }
                    other => return Err(unsupported(format!("COPY format {other}"))),
                },
                CopyOption::Delimiter(given) => delimiter = Some(*given),
                CopyOption::Null(given) => null = Some(given.clone()),
                CopyOption::Header(given) => header = *given,
                CopyOption::Quote(given) => quote = *given,
                CopyOption::Escape(given) => escape = Some(*given),
                CopyOption::Freeze(_) => {}
                CopyOption::Encoding(name)
                    if name.replace('-', "").eq_ignore_ascii_case("utf8") => {}
                other => return Err(unsupported(format!("COPY option {other}"))),
            }
        }
        if binary && (header || delimiter.is_some() || null.is_some()) {
            return Err(unsupported("HEADER, DELIMITER or NULL in a binary COPY"));
        }
        let byte = |character: char| match character {
            '\n' | '\r' | '\u{80}'.. => Err(unsupported(format!("{character:?} as a COPY option"))),
            _ => Ok(character as u8),
        };
        Ok(Self {
            csv,
            binary,
            delimiter: byte(delimiter.unwrap_or(if csv { ',' } else { '\t' }))?,
            quote: byte(quote)?,
            escape: byte(escape.unwrap_or(quote))?,
            null: null.unwrap_or_else(|| if csv { "" } else { "\\N" }.into()),
            header,
        })
    }

    /// Appends the field at `position` of a line. `None` is NULL.
    pub(crate) fn write_field(&self, position: usize, value: Option<&[u8]>, out: &mut Vec<u8>) {
        if position > 0 {
            out.push(self.delimiter);
        }
        let Some(value) = value else { return out.extend(self.null.as_bytes()) };
        if !self.csv {
            for &byte in value {
                match ESCAPES.iter().find(|pair| pair.0 == byte) {
                    Some(pair) => out.extend([b'\\', pair.1]),
                    None if byte == b'\\' || byte == self.delimiter => out.extend([b'\\', byte]),
                    None => out.push(byte),
                }
            }
            return;
        }
        let special = |byte: &u8| [self.delimiter, self.quote, b'\n', b'\r'].contains(byte);
        if value != self.null.as_bytes() && value != END_MARK && !value.iter().any(special) {
            return out.extend(value);
        }
        out.push(self.quote);
        for &byte in value {
            if byte == self.quote || byte == self.escape {
                out.push(self.escape);
            }
            out.push(byte);
        }
        out.push(self.quote);
    }

    /// Takes the quotes or escapes out of a field.
    pub(super) fn decode(&self, mut raw: &[u8], out: &mut Vec<u8>) {
        let mut quoted = false;
        while let [byte, rest @ ..] = raw {
            raw = rest;
            let escapable = |next: &u8| *next == self.quote || *next == self.escape;
            if !self.csv {
                out.push(if *byte == b'\\' { unescape(&mut raw) } else { *byte });
            } else if quoted && *byte == self.escape && rest.first().is_some_and(escapable) {
                out.push(rest[0]);
                raw = &rest[1..];
            } else if *byte == self.quote {
                quoted = !quoted;
            } else {
                out.push(*byte);
            }
        }
    }
}

/// Reads what follows a backslash in the text format.
fn unescape(raw: &mut &[u8]) -> u8 {
    let digit = |byte: &u8, radix| char::from(*byte).to_digit(radix);
    let (skip, radix, most) = match **raw {
        [] => return b'\\',
        [b'0'..=b'7', ..] => (0, 8, 3),
        [b'x', next, ..] if next.is_ascii_hexdigit() => (1, 16, 2),
        [letter, ..] => {
            *raw = &raw[1..];
            return ESCAPES.iter().find(|pair| pair.1 == letter).map_or(letter, |pair| pair.0);
        }
    };
    let digits = raw[skip..].iter().take(most).map_while(|byte| digit(byte, radix));
    let (count, value) = digits.fold((0, 0), |(count, value), d| (count + 1, value * radix + d));
    *raw = &raw[skip + count..];
    value as u8
}

/// The options of the syntax without parentheses.
fn modern(legacy: &[CopyLegacyOption]) -> Result<Vec<CopyOption>> {
    let mut options = Vec::new();
    for option in legacy {
        match option {
            CopyLegacyOption::Delimiter(given) => options.push(CopyOption::Delimiter(*given)),
            CopyLegacyOption::Null(given) => options.push(CopyOption::Null(given.clone())),
            CopyLegacyOption::Binary => options.push(CopyOption::Format("binary".into())),
            CopyLegacyOption::Header => options.push(CopyOption::Header(true)),
            CopyLegacyOption::Csv(inner) => {
                options.push(CopyOption::Format("csv".into()));
                for option in inner {
                    options.push(match option {
                        CopyLegacyCsvOption::Header => CopyOption::Header(true),
                        CopyLegacyCsvOption::Quote(given) => CopyOption::Quote(*given),
                        CopyLegacyCsvOption::Escape(given) => CopyOption::Escape(*given),
                        other => return Err(unsupported(format!("COPY option {other}"))),
                    });
                }
            }
            other => return Err(unsupported(format!("COPY option {other}"))),
        }
    }
    Ok(options)
}
