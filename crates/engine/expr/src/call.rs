//! One call of a kernel: its arguments, and the loops that apply a function to each row.

use std::{borrow::Cow, sync::Arc};

use arrow::{
    array::*,
    buffer::{Buffer, NullBuffer, OffsetBuffer, ScalarBuffer},
    compute,
    datatypes::{ByteArrayType, DataType, Field, IntervalMonthDayNano, i256},
};
use noetl_core::{Error, Result};
use noetl_types::Type;

/// A column, or one value that stands for every row.
#[derive(Clone, Debug)]
pub(crate) struct Value {
    pub(crate) array: ArrayRef,
    pub(crate) scalar: bool,
}

impl Value {
    pub(crate) fn column(array: ArrayRef) -> Self {
        Self { array, scalar: false }
    }

    pub(crate) fn scalar(array: ArrayRef) -> Self {
        Self { array, scalar: true }
    }

    /// Where a row's value lies in the array.
    #[inline]
    pub(crate) fn index(&self, row: usize) -> usize {
        if self.scalar { 0 } else { row }
    }

    #[inline]
    pub(crate) fn is_null(&self, row: usize) -> bool {
        self.array.is_null(self.index(row))
    }

    pub(crate) fn expand(&self, rows: usize) -> Result<ArrayRef> {
        if !self.scalar || rows == 1 {
            return Ok(self.array.clone());
        }
        Ok(compute::take(&self.array, &UInt32Array::from_value(0, rows), None)?)
    }

    pub(crate) fn cast(&self, to: &Type) -> Result<Self> {
        Ok(Self { array: noetl_types::cast(&self.array, to)?, scalar: self.scalar })
    }

    pub(crate) fn sql_type(&self) -> Result<Type> {
        Type::from_arrow(self.array.data_type())
    }
}

impl Datum for Value {
    fn get(&self) -> (&dyn Array, bool) {
        (&self.array, self.scalar)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub(crate) args: &'a [Value],
    pub(crate) rows: usize,
    pub(crate) result: &'a Type,
}

impl<'a> Call<'a> {
    pub(crate) fn returning(self, result: &'a Type) -> Self {
        Self { result, ..self }
    }

    /// The rows where some argument is NULL.
    pub(crate) fn nulls(self) -> Option<NullBuffer> {
        self.args.iter().fold(None, |nulls, arg| match arg.scalar {
            true if arg.is_null(0) => Some(NullBuffer::new_null(self.rows)),
            true => nulls,
            false => NullBuffer::union(nulls.as_ref(), arg.array.nulls()),
        })
    }

    /// Builds the result from each row's number.
    #[inline]
    pub(crate) fn each_row<O: Output>(
        self,
        mut value: impl FnMut(usize) -> Result<O>,
    ) -> Result<ArrayRef> {
        let mut builder = O::builder(self.rows);
        for row in 0..self.rows {
            value(row)?.push(&mut builder);
        }
        O::finish(builder, self.result)
    }

    /// Applies a function to the rows where no argument is NULL.
    #[inline]
    pub(crate) fn map<I: Inputs<'a>, O: Output>(
        self,
        mut function: impl FnMut(I) -> Result<O>,
    ) -> Result<ArrayRef> {
        let (columns, nulls) = (I::columns(self.args), self.nulls());
        self.each_row(|row| match nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            true => Ok(None),
            false => function(I::get(&columns, row)).map(Some),
        })
    }

    /// As `map`, for a function that writes text or `jsonb` into a buffer.
    pub(crate) fn write<I: Inputs<'a>>(
        self,
        mut function: impl FnMut(I, &mut String) -> Result<()>,
    ) -> Result<ArrayRef> {
        let (columns, nulls) = (I::columns(self.args), self.nulls());
        let (mut builder, mut text) = (<&str>::builder(self.rows), String::new());
        for row in 0..self.rows {
            if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                builder.append_null();
            } else {
                text.clear();
                function(I::get(&columns, row), &mut text)?;
                check_text_size(builder.values_slice().len() + text.len())?;
                builder.append_value(&text);
            }
        }
        <&str>::finish(builder, self.result)
    }

    /// Reads one argument, NULLs included.
    pub(crate) fn reader<T: Input<'a>>(self, index: usize) -> impl Fn(usize) -> Option<T> {
        let arg = &self.args[index];
        let column = T::column(&arg.array);
        move |row| (!arg.is_null(row)).then(|| T::get(&column, arg.index(row)))
    }
}

/// Equality that is quick for a scalar argument, which lies at one address in every row.
#[inline]
pub(crate) fn same_text(a: &str, b: &str) -> bool {
    std::ptr::eq(a, b) || a == b
}

pub(crate) fn check_text_size(bytes: usize) -> Result<()> {
    const LIMIT: usize = 256 << 20;
    if bytes > LIMIT {
        return Err(Error::exhausted("requested length too large: the limit is 256 MB a batch")
            .with_sqlstate("54000"));
    }
    Ok(())
}

/// A Rust value that is read from a column. Dates and timestamps are read as their integers.
pub(crate) trait Input<'a>: Sized {
    type Column;
    fn column(array: &'a ArrayRef) -> Self::Column;
    fn get(column: &Self::Column, index: usize) -> Self;
}

/// One `Input` for each argument.
pub(crate) trait Inputs<'a> {
    type Columns;
    fn columns(args: &'a [Value]) -> Self::Columns;
    fn get(columns: &Self::Columns, row: usize) -> Self;
}

pub(crate) trait Output: Sized {
    type Builder;
    fn builder(rows: usize) -> Self::Builder;
    fn push(self, builder: &mut Self::Builder);
    fn push_null(builder: &mut Self::Builder);
    fn finish(builder: Self::Builder, ty: &Type) -> Result<ArrayRef>;
}

macro_rules! tuples {
    ($(($($name:ident $index:tt),+))*) => {$(
        #[allow(unused_parens)]
        impl<'a, $($name: Input<'a>),+> Inputs<'a> for ($($name),+) {
            /// Each column with a mask for the row number, which is 0 for a scalar.
            type Columns = ($(($name::Column, usize),)+);

            fn columns(args: &'a [Value]) -> Self::Columns {
                ($(($name::column(&args[$index].array), args[$index].index(usize::MAX)),)+)
            }

            #[inline]
            fn get(columns: &Self::Columns, row: usize) -> Self {
                ($($name::get(&columns.$index.0, row & columns.$index.1)),+)
            }
        }
    )*};
}

tuples! {
    (A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
}

macro_rules! primitives {
    ($($native:ty),*) => {$(
        impl Input<'_> for $native {
            type Column = ScalarBuffer<Self>;

            fn column(array: &ArrayRef) -> Self::Column {
                let data = array.to_data();
                ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len())
            }

            #[inline]
            fn get(column: &Self::Column, index: usize) -> Self {
                column[index]
            }
        }

        impl Output for $native {
            type Builder = (Vec<Self>, Vec<usize>);

            fn builder(rows: usize) -> Self::Builder {
                (Vec::with_capacity(rows), Vec::new())
            }

            #[inline]
            fn push(self, builder: &mut Self::Builder) {
                builder.0.push(self);
            }

            #[inline]
            fn push_null((values, null_rows): &mut Self::Builder) {
                null_rows.push(values.len());
                values.push(Self::default());
            }

            fn finish((values, null_rows): Self::Builder, ty: &Type) -> Result<ArrayRef> {
                finish_primitives(values.len(), Buffer::from_vec(values), &null_rows, ty)
            }
        }
    )*};
}

primitives!(i16, i32, i64, i128, i256, f32, f64, IntervalMonthDayNano);

fn finish_primitives(rows: usize, values: Buffer, nulls: &[usize], ty: &Type) -> Result<ArrayRef> {
    let valid = (!nulls.is_empty()).then(|| {
        let mut valid = BooleanBufferBuilder::new(rows);
        valid.append_n(rows, true);
        nulls.iter().for_each(|row| valid.set_bit(*row, false));
        NullBuffer::new(valid.finish())
    });
    Ok(make_array(
        ArrayData::builder(ty.arrow()).len(rows).add_buffer(values).nulls(valid).build()?,
    ))
}

/// Text, or `jsonb` in its stored form.
impl<'a> Input<'a> for &'a str {
    type Column = Result<&'a StringArray, &'a LargeStringArray>;

    fn column(array: &'a ArrayRef) -> Self::Column {
        array.as_string_opt().ok_or_else(|| array.as_string())
    }

    #[inline]
    fn get(column: &Self::Column, index: usize) -> Self {
        column.map_or_else(|json| json.value(index), |text| text.value(index))
    }
}

impl<'a> Input<'a> for &'a [u8] {
    type Column = &'a BinaryArray;

    fn column(array: &'a ArrayRef) -> Self::Column {
        array.as_binary()
    }

    fn get(column: &Self::Column, index: usize) -> Self {
        column.value(index)
    }
}

impl<'a> Input<'a> for bool {
    type Column = &'a BooleanArray;

    fn column(array: &'a ArrayRef) -> Self::Column {
        array.as_boolean()
    }

    fn get(column: &Self::Column, index: usize) -> Self {
        column.value(index)
    }
}

/// One row of an array column: a range of the column's elements.
#[derive(Clone)]
pub(crate) struct List<'a> {
    pub(crate) elements: &'a ArrayRef,
    pub(crate) range: std::ops::Range<usize>,
}

impl<'a> List<'a> {
    pub(crate) fn texts(&self) -> impl Iterator<Item = Option<&'a str>> + use<'a> {
        let texts = self.elements.as_string::<i32>();
        self.range.clone().map(|index| texts.is_valid(index).then(|| texts.value(index)))
    }
}

impl<'a> Input<'a> for List<'a> {
    type Column = &'a ListArray;

    fn column(array: &'a ArrayRef) -> Self::Column {
        array.as_list()
    }

    fn get(column: &Self::Column, index: usize) -> Self {
        Self { elements: column.values(), range: noetl_types::element_range(column, index) }
    }
}

macro_rules! built {
    ($($value:ty => $builder:ty, $start:expr;)*) => {$(
        impl Output for $value {
            type Builder = $builder;

            fn builder(rows: usize) -> Self::Builder {
                $start(rows)
            }

            #[inline]
            fn push(self, builder: &mut Self::Builder) {
                builder.append_value(self);
            }

            #[inline]
            fn push_null(builder: &mut Self::Builder) {
                builder.append_null();
            }

            fn finish(mut builder: Self::Builder, ty: &Type) -> Result<ArrayRef> {
                relabel(Arc::new(builder.finish()), ty)
            }
        }
    )*};
}

built! {
    bool => BooleanBuilder, BooleanBuilder::with_capacity;
    &str => LargeStringBuilder, bytes_builder;
    Cow<'_, str> => LargeStringBuilder, bytes_builder;
    Vec<u8> => LargeBinaryBuilder, bytes_builder;
}

fn bytes_builder<T: ByteArrayType>(rows: usize) -> GenericByteBuilder<T> {
    GenericByteBuilder::with_capacity(rows, rows * 8)
}

/// Text and `jsonb` differ only in the width of their offsets.
fn relabel(array: ArrayRef, ty: &Type) -> Result<ArrayRef> {
    Ok(compute::cast(&array, &ty.arrow())?)
}

impl<T: Output> Output for Option<T> {
    type Builder = T::Builder;

    fn builder(rows: usize) -> Self::Builder {
        T::builder(rows)
    }

    #[inline]
    fn push(self, builder: &mut Self::Builder) {
        match self {
            Some(value) => value.push(builder),
            None => T::push_null(builder),
        }
    }

    #[inline]
    fn push_null(builder: &mut Self::Builder) {
        T::push_null(builder);
    }

    fn finish(builder: Self::Builder, ty: &Type) -> Result<ArrayRef> {
        T::finish(builder, ty)
    }
}

/// An array value, from its elements.
pub(crate) struct Elements<I>(pub(crate) I);

impl<I: IntoIterator<Item: Output>> Output for Elements<I> {
    type Builder = (<I::Item as Output>::Builder, Vec<Option<usize>>);

    fn builder(rows: usize) -> Self::Builder {
        (I::Item::builder(rows), Vec::with_capacity(rows))
    }

    fn push(self, (elements, lengths): &mut Self::Builder) {
        lengths.push(Some(self.0.into_iter().map(|element| element.push(elements)).count()));
    }

    fn push_null(builder: &mut Self::Builder) {
        builder.1.push(None);
    }

    fn finish((elements, lengths): Self::Builder, ty: &Type) -> Result<ArrayRef> {
        lists(I::Item::finish(elements, ty.element().unwrap_or(ty))?, &lengths)
    }
}

/// Cuts elements into arrays of these lengths.
pub(crate) fn lists(elements: ArrayRef, lengths: &[Option<usize>]) -> Result<ArrayRef> {
    let field = Arc::new(Field::new_list_field(DataType::clone(elements.data_type()), true));
    let offsets = OffsetBuffer::from_lengths(lengths.iter().map(|length| length.unwrap_or(0)));
    let nulls = lengths.iter().map(Option::is_some).collect();
    Ok(Arc::new(ListArray::try_new(field, offsets, elements, Some(nulls))?))
}
