//! A row that a table or a watermark will not take.

use noetl_core::{Error, Result};
use noetl_pb::{Column, Node};
use noetl_stream::{
    Change,
    set_aside::{BadRow, SetAside, row_json},
};
use noetl_types::row_text;

pub(crate) struct Refused {
    /// A short form, for messages.
    pub(crate) text: String,
    pub(crate) whole: String,
}

impl Refused {
    /// Without its hidden columns.
    pub(crate) fn row(columns: &[Column], change: &Change, row: usize) -> Self {
        let visible = || columns.iter().zip(&change.columns).filter(|(column, _)| !column.hidden);
        let arrays: Vec<_> = visible().map(|(_, array)| array.clone()).collect();
        let named = visible().map(|(column, array)| (column.name.as_str(), array));
        Self { text: row_text(&arrays, row), whole: row_json(named, row) }
    }

    pub(crate) fn fail_or_set_aside(self, node: &Node, to: &SetAside, error: Error) -> Result<()> {
        if !node.continue_on_error {
            return Err(error);
        }
        let (id, text) = (self.whole.as_bytes(), &self.text);
        to.add(BadRow { id, key: String::new(), whole: self.whole.clone(), text, copies: 1 }, error)
    }
}
