//! Writing to stdout and stderr, either of which may be a pipe that closes.
//!
//! A closed stdout is no error: the command still does its work, and exits as that went. One that
//! has only printing left asks [`reader_left`], and stops.

use std::{
    fmt::Display,
    io::{self, Write},
    os::fd::AsFd,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use comfy_table::{Cell, CellAlignment, Table};
use noetl_core::{Error, Result};
use tokio::{io::Interest, net::unix::pipe};

/// Rules between the columns and under the header, and nowhere else.
const TABLE_STYLE: &str = "     ─┼ │          ";

static READER_LEFT: AtomicBool = AtomicBool::new(false);

/// Whether a write has found stdout closed, as when `head` has read enough.
pub(crate) fn reader_left() -> bool {
    READER_LEFT.load(Relaxed)
}

/// Returns when stdout's pipe closes, with no write. For a file, it never does.
pub(crate) async fn closed() {
    // The checked constructor would make stdout non-blocking. Nothing is written through this copy.
    let copy = io::stdout().as_fd().try_clone_to_owned();
    if let Ok(stdout) = copy.and_then(pipe::Sender::from_owned_fd_unchecked)
        && stdout.ready(Interest::ERROR).await.is_ok()
    {
        return;
    }
    std::future::pending().await
}

pub(crate) fn write(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Ok(()) => {}
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => READER_LEFT.store(true, Relaxed),
        Err(error) => {
            return Err(Error::failed(format!("cannot write to standard output: {error}")));
        }
    }
    Ok(())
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
