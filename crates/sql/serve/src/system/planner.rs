//! Plans the queries that tools send to `pg_catalog`. They use types and functions that exist only
//! there, so they get a planner of their own.

use std::{
    collections::{HashMap, HashSet},
    ops::ControlFlow,
    sync::Arc,
};

use arrow::{
    array::{ArrayRef, AsArray, StringArray},
    compute::cast,
    datatypes::DataType,
};
use datafusion::{
    common::DataFusionError,
    execution::{FunctionRegistry, SessionState, SessionStateBuilder, runtime_env::RuntimeEnv},
    logical_expr::{
        ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
    },
    prelude::SessionContext,
    sql::sqlparser::ast::{Expr, Query, visit_expressions, visit_relations},
};
use datafusion_pg_catalog::{pg_catalog::context::EmptyContextProvider, setup_pg_catalog};
use noetl_core::Result;
use noetl_types::Type;

use super::pg_catalog::{self, Class};
use crate::{
    query::{self, Scope},
    sql::{Name, last_part, quoted},
};

pub(crate) fn reads_pg_catalog(query: &Query) -> bool {
    let found = visit_relations(query, |name| match Name::of(name) {
        Ok(name) if pg_catalog::claims(&name) => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    });
    let called = visit_expressions(query, |expr| match expr {
        Expr::Function(call) if is_catalog_function(&last_part(&call.name)) => {
            ControlFlow::Break(())
        }
        _ => ControlFlow::Continue(()),
    });
    found.is_break() || called.is_break()
}

fn is_catalog_function(name: &str) -> bool {
    name.starts_with("pg_get_") || ["current_schemas", "format_type", "to_regtype"].contains(&name)
}

/// The part of the planner that is the same for every query.
pub(crate) fn base_planner(runtime: Arc<RuntimeEnv>) -> SessionState {
    let mut builder = SessionStateBuilder::new().with_default_features();
    *builder.file_formats() = None;
    *builder.table_factories() = None;
    let state = builder.with_runtime_env(runtime).build();
    let catalog = state.config_options().catalog.default_catalog.clone();
    let context = SessionContext::new_with_state(state);
    setup_pg_catalog(&context, &catalog, EmptyContextProvider).expect("the default catalog exists");
    let mut state = context.state();
    query::configure(&mut state, 1);
    state
}

pub(crate) fn planner(scope: &Scope) -> Result<SessionState> {
    let mut state = scope.server.catalog_planner();
    for function in functions(scope, &pg_catalog::classes(&scope.catalog)?) {
        state.register_udf(Arc::new(ScalarUDF::from(function))).map_err(query::error)?;
    }
    Ok(state)
}

fn functions(scope: &Scope, classes: &[Class]) -> Vec<Answers> {
    let by_oid = |name, result, answer: &dyn Fn(&Class) -> Option<(i32, String)>| {
        let known = classes.iter().filter_map(answer).map(|(oid, text)| (oid.to_string(), text));
        let known: HashMap<_, _> = known.collect();
        Answers::new(name, result, move |oid| known.get(oid).cloned())
    };
    let mut visible = HashSet::new();
    for class in classes {
        let bare = Name { schema: None, relation: class.name.clone() };
        let found = scope.catalog.objects.resolve((&bare).into(), &scope.variables.search_path);
        if found.ok().flatten().is_some_and(|object| object.schema == class.schema) {
            let oids = class.indexes.iter().map(|index| index.oid).chain([class.oid]);
            visible.extend(oids.map(|oid| oid.to_string()));
        }
    }
    let definitions: HashMap<_, _> = super::pg_catalog::indexes(classes)
        .map(|(c, i)| (i.oid.to_string(), c.index_definition(i)))
        .collect();
    let user = scope.variables.user.clone();
    vec![
        Answers::new("pg_table_is_visible", DataType::Boolean, move |oid| {
            Some(visible.contains(oid).to_string())
        }),
        Answers::new("to_regtype", DataType::Int32, |name| {
            Some(name.parse::<Type>().ok()?.oid().to_string())
        }),
        by_oid("pg_get_viewdef", DataType::Utf8, &|c| Some((c.oid, c.query.clone()?))),
        Answers::new("pg_get_indexdef", DataType::Utf8, move |oid| definitions.get(oid).cloned()),
        by_oid("pg_get_constraintdef", DataType::Utf8, &|c| {
            Some((c.key_oid(), format!("PRIMARY KEY ({})", c.column_list(&c.key))))
        }),
        Answers::new("pg_get_expr", DataType::Utf8, |text| Some(text.to_owned())),
        Answers::new("pg_get_userbyid", DataType::Utf8, move |_| Some(user.clone())),
        Answers::new("pg_table_size", DataType::Int64, |_| None),
        Answers::new("pg_size_pretty", DataType::Utf8, |_| None),
        Answers::new("obj_description", DataType::Utf8, |_| None),
        Answers::new("col_description", DataType::Utf8, |_| None),
    ]
}

pub(super) fn quote_ident(name: &str) -> String {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
    if name.chars().all(plain) { name.to_owned() } else { quoted(name) }
}

type Answer = dyn Fn(&str) -> Option<String> + Send + Sync;

/// A function that answers from the text of its first argument.
struct Answers {
    name: &'static str,
    signature: Signature,
    result: DataType,
    answer: Box<Answer>,
}

impl Answers {
    fn new(
        name: &'static str,
        result: DataType,
        answer: impl Fn(&str) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        let signature = Signature::variadic_any(Volatility::Stable);
        Self { name, signature, result, answer: Box::new(answer) }
    }
}

impl std::fmt::Debug for Answers {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name)
    }
}

impl PartialEq for Answers {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Answers {}

impl std::hash::Hash for Answers {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for Answers {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType, DataFusionError> {
        Ok(self.result.clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue, DataFusionError> {
        let given = cast(&call.args[0].to_array(call.number_rows)?, &DataType::Utf8)?;
        let answers = given.as_string::<i32>().iter().map(|text| text.and_then(&self.answer));
        let answers: ArrayRef = Arc::new(answers.collect::<StringArray>());
        Ok(ColumnarValue::Array(cast(&answers, &self.result)?))
    }
}
