//! A table's row as one `jsonb` value, as in `to_jsonb(orders)`.
//!
//! Its columns are not known while the syntax is rewritten. So it is spelt as a dictionary, which no
//! user can write, and which DataFusion hands to a planner along with the columns in scope.

use datafusion::{
    common::{DFSchema, Result, ScalarValue},
    logical_expr::{
        Expr, ScalarUDF, col, lit,
        planner::{ExprPlanner, PlannerResult, RawDictionaryExpr},
    },
};

use super::udf::UnboundFunction;

#[derive(Debug)]
pub(super) struct WholeRows;

impl ExprPlanner for WholeRows {
    /// The one key is the table's name. Its value is whether an outer join may pad the table.
    fn plan_dictionary_literal(
        &self,
        raw: RawDictionaryExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawDictionaryExpr>> {
        let ([Expr::Literal(ScalarValue::Utf8(Some(table)), _)], [is_padded]) =
            (&raw.keys[..], &raw.values[..])
        else {
            return Ok(PlannerResult::Original(raw));
        };
        // A column goes before a table of the same name.
        if schema.has_column_with_unqualified_name(table) {
            return Ok(PlannerResult::Planned(col(
                schema.qualified_field_with_unqualified_name(table)?
            )));
        }
        let call = |name, arguments| ScalarUDF::from(UnboundFunction(name)).call(arguments);
        let object = |is_null: bool| {
            let own = schema.iter().filter(|(of, _)| of.is_some_and(|of| of.table() == table));
            let pairs = own.flat_map(|column| {
                [lit(column.1.name()), if is_null { lit(ScalarValue::Null) } else { col(column) }]
            });
            call("jsonb_build_object", pairs.collect())
        };
        Ok(PlannerResult::Planned(match *is_padded == lit(true) {
            true => call("nullif", vec![object(false), object(true)]),
            false => object(false),
        }))
    }
}
