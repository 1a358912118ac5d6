//! PostgreSQL's types on Arrow, and their text and binary forms.

mod builder;
pub mod calendar;
mod cast;
pub mod date_template;
mod datetime;
mod errors;
mod foreign;
pub mod interval;
pub mod ipc;
pub mod json;
mod locale;
pub mod numeric;
mod scalar;
mod sql_type;
mod writer;
mod zone;

pub use builder::{ColumnBuilder, literal};
pub use cast::{can_cast, cannot_cast, cast};
pub use errors::{division_by_zero, out_of_range};
pub use locale::{DateOrder, Locale};
pub use sql_type::{MAX_DECIMAL_PRECISION, NUMERIC_SCALE, Type, columns, schema, types};
pub use writer::{ColumnWriter, element_range, row_text};
pub use zone::Zone;
