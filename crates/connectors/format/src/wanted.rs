//! A column that a decoder is to give, and where an input has it.

use arrow::{
    array::{ArrayRef, UInt32Array},
    compute::take,
};
use noetl_core::{Context, Error, Result};
use noetl_options::nearest;
use noetl_pb::Column;
use noetl_types::{Type, literal};

use crate::{DecodeOptions, chunk::Origin, convert::excerpt, folders};

pub(crate) enum Found {
    /// Its place among the input's columns.
    At(usize),
    /// What all its rows have.
    Constant(Option<String>),
}

pub(crate) struct Wanted {
    pub name: String,
    pub loose_name: String,
    pub optional: bool,
    pub ty: Type,
}

/// A name without the case, spaces and punctuation that people vary.
pub(crate) fn loosen(name: &str) -> String {
    let kept = name.chars().filter(|c| !c.is_whitespace() && !"_-\u{feff}".contains(*c));
    kept.flat_map(char::to_lowercase).collect()
}

impl Wanted {
    pub(crate) fn all(columns: &[Column], options: &DecodeOptions) -> Result<Vec<Self>> {
        let wanted = columns.iter().zip(noetl_types::types(columns)?).map(|(column, ty)| Self {
            name: column.name.clone(),
            loose_name: loosen(&column.name),
            optional: options.optional.contains(&column.name),
            ty,
        });
        Ok(wanted.collect())
    }

    /// By its exact name, or else loosely, or else in a folder's name.
    pub(crate) fn find(&self, names: &[String], origin: &Origin) -> Result<Found> {
        let matching = |is_it: &dyn Fn(&String) -> bool| -> Vec<usize> {
            (0..names.len()).filter(|at| is_it(&names[*at])).collect()
        };
        let mut found = matching(&|name| *name == self.name);
        if found.is_empty() {
            found = matching(&|name| loosen(name) == self.loose_name);
        }
        let name = &self.name;
        let may_lack =
            self.optional || origin.file.as_ref().is_some_and(|own| own.may_lack_columns);
        match (&found[..], self.in_folder(origin)) {
            ([only], _) => Ok(Found::At(*only)),
            ([], Some(value)) => Ok(Found::Constant(value)),
            ([], None) if may_lack => Ok(Found::Constant(None)),
            ([], None) => {
                let near = nearest(name, names.iter().map(String::as_str));
                let hint = near.map_or(String::new(), |near| format!(" (did you mean `{near}`?)"));
                let names = excerpt(&names.join("`, `"));
                Err(Error::failed(format!("there is no column `{name}`{hint}; it has `{names}`")))
            }
            _ => Err(Error::failed(format!("more than one column is named `{name}`"))),
        }
    }

    /// The value of the innermost folder that is named for it.
    pub(crate) fn in_folder(&self, origin: &Origin) -> Option<Option<String>> {
        origin.file.as_ref()?;
        folders::of(&origin.name).rfind(|(key, _)| loosen(key) == self.loose_name).map(|own| own.1)
    }

    pub(crate) fn repeated(&self, value: Option<&str>, rows: usize) -> Result<ArrayRef> {
        let value = value.filter(|text| !text.is_empty() || self.ty == Type::Text);
        let one =
            literal(&self.ty, value).with_context(|| format!("the folder of `{}`", self.name))?;
        Ok(take(&one, &UInt32Array::from_value(0, rows), None)?)
    }
}
