//! What a sample's values say of one column's type, and whether its user would expect another.

use noetl_core::Result;
use noetl_types::{Type, date_template::DateFormat};

use super::values::{json_type, may_mean_null, text_type, widen};
use crate::{
    Notation,
    convert::{excerpt, starts_with_day},
    notation::options_for_number,
};

/// With this many values of plain text, a column is judged.
const ENOUGH_TEXTS: usize = 1000;

/// A file's notation, ready for many values.
#[derive(Default)]
pub(super) struct Spelling<'a> {
    numbers: Option<&'a Notation>,
    dates: Option<DateFormat<'a>>,
}

impl<'a> Spelling<'a> {
    pub(super) fn of(notation: Option<&'a Notation>) -> Result<Self> {
        let dates = notation.map(Notation::dates).transpose()?.flatten();
        Ok(Self { numbers: notation.filter(|own| own.has_numbers()), dates })
    }
}

#[derive(Default)]
pub(super) struct Tally {
    ty: Option<Type>,
    /// Without `date_format`, which may match some numbers by chance.
    undated: Option<Type>,
    /// Numbers and dates, in any notation; and the other values.
    likely: usize,
    texts: usize,
    /// The first value in another notation, with the options that would read it.
    foreign: Option<(String, &'static str)>,
    marker: Option<String>,
    other: Option<String>,
}

fn merge(so_far: &mut Option<Type>, found: Option<Type>) {
    *so_far = so_far.take().into_iter().chain(found).reduce(widen);
}

impl Tally {
    pub(super) fn add_type(&mut self, ty: Option<Type>) {
        merge(&mut self.ty, ty.clone());
        merge(&mut self.undated, ty);
    }

    pub(super) fn add_field(&mut self, value: &[u8], spelling: &Spelling<'_>) {
        if self.texts < ENOUGH_TEXTS {
            self.add(&String::from_utf8_lossy(value), text_type(value), spelling);
        }
    }

    pub(super) fn add_json(&mut self, value: &str, spelling: &Spelling<'_>) {
        match value.strip_prefix('"').and_then(|inner| inner.strip_suffix('"')) {
            Some(_) if self.texts >= ENOUGH_TEXTS => {}
            Some(inner) => self.add(inner, json_type(value), spelling),
            None => self.add(value, json_type(value), &Spelling::default()),
        }
    }

    /// `plain` is its type in no notation.
    fn add(&mut self, text: &str, plain: Option<Type>, spelling: &Spelling<'_>) {
        let (Some(plain), text, mut respelled) = (plain, text.trim(), Vec::new()) else { return };
        let undated = match spelling.numbers {
            Some(numbers) if numbers.write_number(text, &mut respelled) => text_type(&respelled),
            Some(_) if plain.is_number() => Some(Type::Text),
            _ => Some(plain),
        };
        respelled.clear();
        let dates = spelling.dates.as_ref().filter(|own| own.write_iso(text, &mut respelled));
        let ty = dates.map_or_else(|| undated.clone(), |_| text_type(&respelled));
        match ty {
            Some(Type::Text) => self.note_text(text),
            Some(Type::Bool | Type::Jsonb) => {}
            _ => self.likely += 1,
        }
        merge(&mut self.ty, ty);
        merge(&mut self.undated, undated);
    }

    fn note_text(&mut self, text: &str) {
        let parts = text.split(' ').next().unwrap_or_default().split(['/', '.', '-']);
        let is_date = starts_with_day(text)
            && matches!(parts.map(str::len).collect::<Vec<_>>()[..], [_, 1 | 2, 2 | 4]);
        let options = if is_date {
            Some("`date_format`, such as `DD.MM.YYYY`")
        } else {
            options_for_number(text)
        };
        if let Some(options) = options {
            self.likely += 1;
            self.foreign.get_or_insert_with(|| (excerpt(text), options));
        } else if may_mean_null(text.as_bytes()) {
            self.marker.get_or_insert_with(|| text.to_owned());
        } else {
            self.texts += 1;
            // A code such as `007` or `+1555` is meant as text.
            if !text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'+') {
                self.other.get_or_insert_with(|| excerpt(text));
            }
        }
    }

    /// One with no value is text.
    pub(super) fn ty(&self) -> Type {
        self.ty
            .clone()
            .filter(|ty| *ty != Type::Text)
            .or(self.undated.clone())
            .unwrap_or(Type::Text)
    }

    /// What follows the column's name in a warning, if it is text against appearances.
    pub(super) fn surprise(&self) -> Option<String> {
        if self.ty() != Type::Text || self.likely == 0 || self.texts * 3 > self.likely {
            return None;
        }
        let start = "is text, although nearly all its values are numbers or dates";
        match (&self.foreign, &self.other, &self.marker) {
            (Some((value, options)), ..) => {
                Some(format!("{start}; for \"{value}\", set {options}"))
            }
            (_, Some(value), _) => Some(format!(
                "{start}, because it has \"{value}\"; declare its type in `schema` to have such values refused"
            )),
            (.., Some(marker)) if self.texts == 0 => Some(format!(
                "is text only because it has `{marker}`; if that means NULL in CSV, add it to `null_values`"
            )),
            _ => None,
        }
    }
}
