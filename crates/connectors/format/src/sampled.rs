//! Warns of data that is left out because the columns were inferred before it came.

use std::collections::HashSet;

use noetl_core::warn_once;

use crate::{convert::excerpt, wanted::loosen};

/// Some documents have ids for keys.
const MAX_WARNINGS: usize = 20;

/// The columns that a source's sample had, and those that have been warned of since.
#[derive(Clone, Debug)]
pub struct Sampled {
    step: String,
    names: HashSet<String>,
    warnings: usize,
}

impl Sampled {
    pub fn new<'a>(step: &str, names: impl Iterator<Item = &'a str>) -> Self {
        Self { step: step.to_owned(), names: names.map(loosen).collect(), warnings: 0 }
    }

    pub(crate) fn meet(&mut self, name: &str) {
        if self.warnings < MAX_WARNINGS && self.names.insert(loosen(name)) {
            self.warnings += 1;
            warn_once(&format!(
                "step `{}` leaves out `{}`, which was not in the sample that its columns came \
                 from; declare a `schema` to read it",
                self.step,
                excerpt(name)
            ));
        }
    }
}
