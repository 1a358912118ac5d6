//! CSV: RFC 4180, and the ways in which real files depart from it.

mod header;
mod quoting;
mod records;
mod sample;
mod scan;

pub(crate) use header::Header;
pub use header::delimiter_of;
pub(crate) use quoting::is_special;
pub(crate) use records::Index;
