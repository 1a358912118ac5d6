//! Our functions as DataFusion sees them: by name while a query is planned, and then bound to one
//! overload, whose types no later rewrite can change.

use std::sync::{Arc, LazyLock};

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::{
    common::{Result as DfResult, ScalarValue, internal_err},
    logical_expr::{
        Case, ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
        Signature, TypeSignature, Volatility,
        simplify::{ExprSimplifyResult, SimplifyContext},
    },
};
use noetl_core::{Error, Result};
use noetl_types::{Locale, Type};

use super::{
    bind::{self, Operand},
    error::{error, external},
};
use crate::{
    foreign::{from_columnar, to_columnar},
    registry::{self, Function},
};

/// What `syntax` writes for the constructs that are not functions.
pub(super) const NUMBER: &str = "number";
pub(super) const CAST: &str = "cast";
pub(super) const CASE: &str = "case";
pub(super) const CASE_OF: &str = "case_of";

static ANY_ARGUMENTS: LazyLock<Signature> = LazyLock::new(|| {
    Signature::one_of(
        vec![TypeSignature::VariadicAny, TypeSignature::Nullary],
        Volatility::Immutable,
    )
});

static NEVER_FOLDED: LazyLock<Signature> =
    LazyLock::new(|| Signature::variadic_any(Volatility::Volatile));

pub(super) static FUNCTIONS: LazyLock<Vec<Arc<ScalarUDF>>> = LazyLock::new(|| {
    let names = registry::names().chain([NUMBER, CAST, CASE, CASE_OF]);
    names.map(|name| Arc::new(UnboundFunction(name).into())).collect()
});

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct UnboundFunction(pub(super) &'static str);

impl ScalarUDFImpl for UnboundFunction {
    fn name(&self) -> &str {
        self.0
    }

    /// As the user wrote it, since errors quote it.
    fn schema_name(&self, args: &[Expr]) -> DfResult<String> {
        let shown = |arg: &Expr| match arg {
            Expr::Literal(ScalarValue::Utf8(Some(text)), _) => {
                format!("'{}'", text.replace('\'', "''"))
            }
            other => other.schema_name().to_string(),
        };
        Ok(match (self.0, args) {
            (NUMBER, [Expr::Literal(text, _)]) => format!("({text})"),
            (CAST, [value, Expr::Literal(ty, _)]) => format!("{}::{ty}", shown(value)),
            (name, [left, right]) if registry::is_operator(name) => {
                format!("({} {name} {})", shown(left), shown(right))
            }
            (name, _) => {
                format!("{name}({})", args.iter().map(shown).collect::<Vec<_>>().join(", "))
            }
        })
    }

    fn signature(&self) -> &Signature {
        &ANY_ARGUMENTS
    }

    fn return_type(&self, _: &[DataType]) -> DfResult<DataType> {
        internal_err!("`{}` is typed by its argument fields", self.0)
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> DfResult<FieldRef> {
        let known = args.arg_fields.iter().zip(args.scalar_arguments);
        let known = known.map(|(field, literal)| Operand::new(field.data_type(), *literal));
        let ty =
            known.collect::<Result<Vec<_>>>().and_then(|known| bind::result_type(self.0, &known));
        Ok(Arc::new(Field::new(self.0, ty.map_err(external)?.arrow(), true)))
    }

    /// Binds a call that never met the analyzer, such as an argument of a table function.
    fn simplify(&self, args: Vec<Expr>, context: &SimplifyContext) -> DfResult<ExprSimplifyResult> {
        let bound = bind::Binder(context.schema()).call(self.0, args);
        Ok(ExprSimplifyResult::Simplified(bound.map_err(external)?))
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> DfResult<ColumnarValue> {
        internal_err!("`{}` was called before its types were settled", self.0)
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct BoundFunction {
    pub(super) name: &'static str,
    /// Absent for a cast.
    pub(super) function: Option<Function>,
    pub(super) result: Type,
    /// DataFusion calls it on threads of its own.
    locale: Locale,
}

impl BoundFunction {
    pub(super) fn call(
        name: &'static str,
        function: Option<Function>,
        result: Type,
        args: Vec<Expr>,
    ) -> Expr {
        ScalarUDF::from(Self { name, function, result, locale: Locale::current() }).call(args)
    }

    fn invoke(&self, args: &ScalarFunctionArgs) -> Result<ColumnarValue> {
        let mut values = args.args.iter().map(from_columnar);
        to_columnar(match &self.function {
            Some(function) => {
                let values = values.zip(&function.arguments).map(|(value, ty)| value?.cast(ty));
                function.invoke(
                    &values.collect::<Result<Vec<_>>>()?,
                    args.number_rows,
                    &self.result,
                )?
            }
            None => values
                .next()
                .ok_or_else(|| Error::internal("a cast of nothing"))??
                .cast(&self.result)?,
        })
    }
}

impl ScalarUDFImpl for BoundFunction {
    fn name(&self) -> &str {
        self.name
    }

    /// DataFusion would turn a constant series into a literal, and print its millions of values many
    /// times over while it plans. It leaves a volatile call alone.
    fn signature(&self) -> &Signature {
        if self.name == "generate_series" { &NEVER_FOLDED } else { &ANY_ARGUMENTS }
    }

    fn return_type(&self, _: &[DataType]) -> DfResult<DataType> {
        Ok(self.result.arrow())
    }

    /// As a `CASE`, `coalesce` evaluates no more than it needs.
    fn simplify(&self, mut args: Vec<Expr>, _: &SimplifyContext) -> DfResult<ExprSimplifyResult> {
        let Some(last) = args.pop_if(|_| self.name == "coalesce") else {
            return Ok(ExprSimplifyResult::Original(args));
        };
        let branch = |arg: Expr| (Box::new(arg.clone().is_not_null()), Box::new(arg));
        Ok(ExprSimplifyResult::Simplified(match args.is_empty() {
            true => last,
            false => Expr::Case(Case::new(
                None,
                args.into_iter().map(branch).collect(),
                Some(Box::new(last)),
            )),
        }))
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> DfResult<ColumnarValue> {
        self.locale.enter(|| self.invoke(&args)).map_err(external)
    }
}

/// The implementation behind a function, if it is of this type.
pub(super) fn implementation<T: 'static>(function: &ScalarUDF) -> Option<&T> {
    (function.inner().as_ref() as &dyn std::any::Any).downcast_ref()
}

pub(super) fn scalar(array: &arrow::array::ArrayRef) -> Result<ScalarValue> {
    ScalarValue::try_from_array(array, 0).map_err(error)
}
