//! Marks each table that a JSON function takes whole, as in `jsonb_agg(orders)`. `noetl-expr` plans the mark.

use datafusion::sql::sqlparser::ast::{
    DictionaryField, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, Ident,
    Select, Value,
};
use noetl_core::Result;

use super::{
    names::{folded, last_part},
    using::tables_of,
    walk::{Part, walk},
};

const TAKE_ROWS: [&str; 7] = [
    "to_json",
    "to_jsonb",
    "row_to_json",
    "json_agg",
    "jsonb_agg",
    "json_build_object",
    "jsonb_build_object",
];

pub(super) fn mark_whole_rows(select: &mut Select) -> Result<()> {
    let (tables, mut depth) = (Vec::from_iter(select.from.iter().flat_map(tables_of)), 0);
    let mark = |argument: &mut FunctionArg| {
        let name = match &*argument {
            FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Identifier(name))) => folded(name),
            FunctionArg::Unnamed(FunctionArgExpr::QualifiedWildcard(name)) => last_part(name),
            _ => return,
        };
        if let Some((_, is_padded)) = tables.iter().find(|table| table.0 == name) {
            let field = DictionaryField {
                key: Ident::with_quote('"', name),
                value: Box::new(Expr::value(Value::Boolean(*is_padded))),
            };
            *argument = FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Dictionary(vec![field])));
        }
    };
    walk(select, &mut |part| {
        match part {
            Part::QueryStart(_) => depth += 1,
            Part::Query(_) => depth -= 1,
            Part::Expr(Expr::Function(Function {
                name,
                args: FunctionArguments::List(list),
                ..
            })) if depth == 0 && TAKE_ROWS.contains(&last_part(name).as_str()) => {
                list.args.iter_mut().for_each(mark);
            }
            _ => {}
        }
        Ok(())
    })
}
