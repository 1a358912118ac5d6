//! CSV: RFC 4180, and the ways in which real files depart from it.

mod header;
mod records;
mod scan;

pub(crate) use header::Header;
pub(crate) use records::Index;
