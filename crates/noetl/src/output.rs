//! Writing to stdout and stderr, either of which may be a pipe that closes.

use std::{
    fmt::Display,
    io::{self, Write},
};

use comfy_table::{Cell, CellAlignment, Table};
use noetl_core::{Error, Result};

/// Rules between the columns and under the header, and nowhere else.
const TABLE_STYLE: &str = "     ─┼ │          ";

/// Ends the command in silence, as when `head` has read enough.
pub(crate) fn reader_left() -> Error {
    Error::cancelled("standard output was closed")
}

pub(crate) fn write(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes).and_then(|()| stdout.flush()).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => reader_left(),
        _ => Error::failed(format!("cannot write to standard output: {error}")),
    })
}

/// A line on stdout.
pub(crate) fn data(line: impl Display) -> Result<()> {
    write(format!("{line}\n").as_bytes())
}

/// A line on stderr.
pub(crate) fn say(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Aligned text. Each column has a title, and says whether it is set to the right.
pub(crate) fn table<'a>(
    columns: impl IntoIterator<Item = (&'a str, bool)>,
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let (titles, to_the_right): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
    let mut table = Table::new();
    table.load_preset(TABLE_STYLE).set_header(titles.into_iter().map(cell));
    for row in rows {
        table.add_row(row.iter().map(|text| cell(text)));
    }
    for (column, _) in table.column_iter_mut().zip(to_the_right).filter(|(_, right)| *right) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table.trim_fmt()
}

/// Data must not be able to send a terminal commands.
fn cell(text: &str) -> Cell {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() && character != '\n' {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    Cell::new(shown)
}
