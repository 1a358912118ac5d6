//! The functions that ask about the catalog or the session. Each takes and gives its values as text.

use std::{fmt, hash::Hash, sync::Arc};

use arrow::{array::ArrayRef, datatypes::DataType};
use datafusion::{
    common::DataFusionError,
    logical_expr::{
        ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, TypeSignature,
        Volatility,
    },
};
use noetl_core::{Error, Result};
use noetl_expr::quote_identifier;
use noetl_proto::CatalogObject;
use noetl_types::{ColumnBuilder, ColumnWriter, Type};

use super::{
    PG_CATALOG,
    classes::{ADMINISTRATOR_OID, System, oid_of},
    pg_catalog::descriptions,
    pg_types,
    tables::{self, TABLES, array},
};
use crate::{
    advisory, sequences, server,
    sql::{self, Name},
    variables::values_of,
};

/// One row's arguments, of which the first is not NULL. Any other that is NULL or missing is empty.
struct Call<'a> {
    system: &'a System,
    values: Vec<String>,
}

type Answer = fn(&Call) -> Result<Option<String>>;

fn some(value: impl ToString) -> Result<Option<String>> {
    Ok(Some(value.to_string()))
}

/// Names, parted by spaces, with their result's type.
const FUNCTIONS: &[(&str, &str, Answer)] = &[
    ("regclassin", "oid", |call| some(call.class(0)?)),
    ("to_regclass", "oid", |call| Ok(call.class(0).ok().map(|oid| oid.to_string()))),
    ("regclassout", "text", |call| some(call.class_name().unwrap_or_else(|| call.text(0).into()))),
    ("regtypein", "oid", |call| call.oid_or(pg_types::named, "type", "42704")),
    ("to_regtype", "oid", |call| Ok(pg_types::named(call.text(0)).map(|oid| oid.to_string()))),
    ("regtypeout", "text", |call| some(pg_types::format(call.number(0), -1))),
    ("regprocin", "oid", |call| {
        call.oid_or(
            |name| {
                call.functions()
                    .find(|own| own.1 == name.trim_start_matches("pg_catalog."))
                    .map(|own| own.0)
            },
            "function",
            "42883",
        )
    }),
    ("regprocout", "text", |call| {
        some(call.functions().find(|own| own.0 == call.number(0)).map_or("-".into(), |own| own.1))
    }),
    ("regnamespacein", "oid", |call| {
        call.oid_or(|name| call.system.namespace(name.trim_matches('"')), "schema", "3F000")
    }),
    ("regnamespaceout", "text", |call| {
        Ok(call
            .system
            .namespaces
            .iter()
            .find(|own| own.0 == call.number(0))
            .map(|own| quote_identifier(&own.1).into()))
    }),
    ("regrolein", "oid", |call| {
        call.oid_or(|name| Some(call.system.role_oid(name)), "role", "42704")
    }),
    ("pg_get_userbyid regroleout", "text", |call| {
        some(call.object().map_or(call.system.administrator(), |role| &role.name))
    }),
    ("format_type", "text", |call| {
        some(pg_types::format(call.number(0), call.text(1).parse().unwrap_or(-1)))
    }),
    ("pg_table_is_visible pg_function_is_visible", "bool", |call| {
        let object = call.system.object(call.number(0) / 2 * 2);
        some(object.map_or(call.system.class(call.number(0)).is_none(), |object| {
            call.system.is_visible(object)
        }))
    }),
    (
        "pg_type_is_visible pg_collation_is_visible pg_opclass_is_visible has_database_privilege",
        "bool",
        |_| some(true),
    ),
    ("pg_is_other_temp_schema pg_is_in_recovery pg_relation_is_publishable", "bool", |_| {
        some(false)
    }),
    ("pg_my_temp_schema", "oid", |call| {
        some(call.system.namespace(&call.system.variables.temporary_schema).unwrap_or(0))
    }),
    ("pg_encoding_to_char getdatabaseencoding pg_client_encoding", "text", |_| some("UTF8")),
    // Each describes a kind of object that does not exist here.
    (
        "pg_get_triggerdef pg_get_ruledef pg_get_partkeydef pg_get_statisticsobjdef pg_get_statisticsobjdef_columns",
        "text",
        |_| Ok(None),
    ),
    ("pg_tablespace_location", "text", |_| some("")),
    ("pg_get_expr", "text", |call| some(call.text(0))),
    ("pg_get_viewdef", "text", |call| {
        Ok(call
            .system
            .object(call.class(0)?)
            .filter(|view| !view.query.is_empty())
            .map(|view| call.system.definition(view) + ";"))
    }),
    ("pg_get_indexdef", "text", |call| {
        let index = call.system.class(call.class(0)?);
        Ok(match usize::try_from(call.number(1) - 1) {
            Ok(place) => index
                .and_then(|index| index.columns.get(place))
                .map(|column| quote_identifier(&column.name).into()),
            Err(_) => index.and_then(|index| index.index_definition()),
        })
    }),
    ("pg_get_constraintdef", "text", |call| {
        Ok(call
            .system
            .constraints()
            .into_iter()
            .find(|own| own.oid == call.number(0))
            .map(|own| own.definition))
    }),
    ("pg_get_function_arguments pg_get_function_identity_arguments", "text", |call| {
        Ok(call.object().and_then(|own| Some(parameter_list(&own.function.as_ref()?.parameters))))
    }),
    ("pg_get_function_result", "text", |call| Ok(call.object().and_then(result_of))),
    ("pg_get_functiondef", "text", |call| {
        Ok(call.object().and_then(|own| function_definition(call.system, own)))
    }),
    ("pg_get_serial_sequence", "text", |call| {
        let column = call
            .system
            .class(call.class(0)?)
            .and_then(|table| table.columns.iter().find(|own| own.name == call.text(1)));
        let name = column
            .and_then(|column| call.system.catalog().get(column.sequence?))
            .map(|sequence| call.system.catalog().name_of(sequence));
        Ok(name.map(|(schema, name)| {
            format!("{}.{}", quote_identifier(schema), quote_identifier(name))
        }))
    }),
    ("obj_description", "text", |call| Ok(call.description(0))),
    ("col_description", "text", |call| Ok(call.description(call.number(1)))),
    ("shobj_description", "text", |call| {
        Ok(call.object().map(|role| role.comment.clone()).filter(|text| !text.is_empty()))
    }),
    ("pg_relation_size pg_table_size", "int8", |call| call.size(true, false)),
    ("pg_indexes_size", "int8", |call| call.size(false, true)),
    ("pg_total_relation_size", "int8", |call| call.size(true, true)),
    ("pg_database_size", "int8", |call| {
        some(
            call.system
                .catalog()
                .objects()
                .map(|object| call.system.size(object.id).0)
                .sum::<u64>(),
        )
    }),
    ("pg_size_pretty", "text", |call| {
        some(pretty_size(call.text(0).parse::<f64>().unwrap_or_default() as i64))
    }),
    ("has_table_privilege has_any_column_privilege has_sequence_privilege", "bool", |call| {
        call.has_privilege(|at| Ok(call.system.object(call.class(at)?)))
    }),
    ("has_schema_privilege", "bool", |call| {
        call.has_privilege(|at| {
            Ok(call.system.object(call.system.namespace(call.text(at)).unwrap_or(call.number(at))))
        })
    }),
    ("pg_has_role", "bool", |call| {
        let (role, at) = call.asked_role();
        let group = call.system.object(call.number(at)).map_or(call.text(at), |group| &group.name);
        some(
            call.system.catalog().is_superuser(role)
                || call.system.catalog().memberships(role).contains(group),
        )
    }),
    ("acldefault", "text[]", |call| {
        let owner = quote_identifier(
            call.system
                .object(call.number(1))
                .map_or(call.system.administrator(), |role| &role.name),
        );
        let privileges = [("r", "arwdDxt"), ("n", "UC"), ("s", "rwU"), ("f", "X")]
            .into_iter()
            .find(|own| own.0 == call.text(0));
        some(array([format!("{owner}={}/{owner}", privileges.map_or("U", |own| own.1))]))
    }),
    // Reads of an index are not counted.
    ("pg_stat_get_numscans", "int8", |_| Ok(None)),
    ("parse_ident", "text[]", |call| {
        let name = sql::parse_name(call.text(0))?;
        let parts =
            Vec::from_iter(name.0.iter().filter_map(|part| part.as_ident()).map(sql::folded));
        some(array(parts.iter().map(String::as_str)))
    }),
    ("current_schemas", "text[]", |call| {
        let path = call.system.variables.search_path[1..]
            .iter()
            .map(String::as_str)
            .filter(|schema| call.system.namespace(schema).is_some());
        let path = Vec::from_iter(path);
        let implied = [(PG_CATALOG, call.text(0).starts_with('t')), (noetl_catalog::PUBLIC, true)]
            .map(|(name, is_on)| Some(name).filter(|name| is_on && !path.contains(name)));
        some(array(implied[0].into_iter().chain(path.iter().copied()).chain(implied[1])))
    }),
    ("current_setting", "text", |call| match call.system.variables.get(call.text(0)) {
        Err(_) if call.text(1).starts_with('t') => Ok(None),
        value => value.map(Some),
    }),
    ("set_config", "text", |call| {
        let (name, mut changed) =
            (call.text(0).to_ascii_lowercase(), call.system.variables.clone());
        changed.set(&name, &values_of(&name, call.text(1)))?;
        changed.effects.lock().settings.push((
            name.clone(),
            call.text(1).into(),
            call.text(2).starts_with('t'),
        ));
        changed.get(&name).map(Some)
    }),
    ("pg_advisory_lock", "text", |call| call.lock(true, false).and(some(""))),
    ("pg_advisory_xact_lock", "text", |call| call.lock(true, true).and(some(""))),
    ("pg_try_advisory_lock", "bool", |call| some(call.lock(false, false)?)),
    ("pg_try_advisory_xact_lock", "bool", |call| some(call.lock(false, true)?)),
    ("pg_advisory_unlock", "bool", |call| some(call.unlock()?)),
    ("pg_advisory_unlock_all", "text", |call| call.unlock().and(some(""))),
    ("nextval", "int8", |call| Ok(call.next_values(1)?.pop().map(|value| value.to_string()))),
    ("setval", "int8", |call| {
        let (system, sequence, value, is_used) = (
            call.system.server.clone(),
            call.sequence("UPDATE")?,
            call.number(1),
            !call.text(2).starts_with('f'),
        );
        wait(async move { sequences::set(&system, &sequence, value, is_used).await })
            .and(some(value))
    }),
    ("currval lastval", "int8", |call| {
        let id = if call.values.is_empty() { 0 } else { call.sequence("USAGE")?.id };
        let unknown = || {
            Error::failed("this session has no value of the sequence: use RETURNING")
                .with_sqlstate("55000")
        };
        call.system.variables.effects.lock().last_values.get(&id).ok_or_else(unknown).and_then(some)
    }),
];

/// These change something, so they must run once for each row.
const VOLATILE: [&str; 5] = ["set_config", "nextval", "setval", "currval", "lastval"];

fn find(name: &str) -> Option<(&'static str, &'static str, Answer)> {
    FUNCTIONS.iter().find_map(|(names, result, answer)| {
        Some((names.split(' ').find(|own| *own == name)?, *result, *answer))
    })
}

pub(crate) fn is_function(name: &str) -> bool {
    find(name).is_some()
}

pub(super) fn named(name: &str, system: Arc<System>) -> Option<Arc<ScalarUDF>> {
    let (name, result, answer) = find(name)?;
    let volatility = if VOLATILE.contains(&name) || name.contains("_advisory_") {
        Volatility::Volatile
    } else {
        Volatility::Stable
    };
    let signature =
        Signature::one_of(vec![TypeSignature::VariadicAny, TypeSignature::Nullary], volatility);
    Some(Arc::new(
        SystemFunction { name, signature, result: result.parse().ok()?, answer, system }.into(),
    ))
}

/// A query's thread may block, and the work runs on another.
fn wait<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    tokio::task::block_in_place(|| {
        futures::executor::block_on(tokio::task::unconstrained(server::spawn(work)))
    })?
}

impl Call<'_> {
    fn text(&self, at: usize) -> &str {
        self.values.get(at).map_or("", String::as_str)
    }

    fn number(&self, at: usize) -> i64 {
        self.text(at).parse().unwrap_or_default()
    }

    fn object(&self) -> Option<&CatalogObject> {
        self.system.object(self.number(0))
    }

    fn oid_or(
        &self,
        find: impl Fn(&str) -> Option<i64>,
        kind: &str,
        sqlstate: &str,
    ) -> Result<Option<String>> {
        let found = self
            .text(0)
            .parse()
            .ok()
            .or_else(|| find(self.text(0)))
            .or((self.text(0) == "-").then_some(0));
        found.map_or_else(
            || {
                Err(Error::invalid(format!("{kind} \"{}\" does not exist", self.text(0)))
                    .with_sqlstate(sqlstate))
            },
            some,
        )
    }

    /// The oid of a relation that is given by its oid or its name.
    fn class(&self, at: usize) -> Result<i64> {
        if let Ok(oid) = self.text(at).parse() {
            return Ok(oid);
        }
        let (name, catalog, path) = (
            Name::of(&sql::parse_name(self.text(at))?)?,
            self.system.catalog(),
            &self.system.variables.search_path,
        );
        let object = catalog
            .resolve((&name).into(), path)?
            .or_else(|| catalog.find((&name).into(), path, |_| true));
        let is_it = |class: &&super::classes::Class| {
            class.name == name.relation
                && name.schema.as_ref().map_or(class.id != 0, |schema| *schema == class.schema)
        };
        let found =
            tables::find(&name).map(|table| table.oid).or(object.map(|object| oid_of(object.id)));
        let found = found.or_else(|| self.system.classes.iter().find(is_it).map(|class| class.oid));
        found.ok_or_else(|| {
            Error::invalid(format!("relation \"{name}\" does not exist")).with_sqlstate("42P01")
        })
    }

    fn class_name(&self) -> Option<String> {
        let built_in = || {
            TABLES
                .iter()
                .find(|table| table.oid == self.number(0))
                .map(|table| table.name.to_owned())
        };
        let other =
            || self.system.class(self.number(0)).map(|class| quote_identifier(&class.name).into());
        self.object().map(|object| self.system.shown_name(object)).or_else(built_in).or_else(other)
    }

    fn functions(&self) -> impl Iterator<Item = (i64, String)> {
        pg_types::functions().chain(
            super::pg_catalog::functions(self.system)
                .map(|own| (oid_of(own.0.id), own.2.1.to_owned())),
        )
    }

    fn description(&self, column: i64) -> Option<String> {
        descriptions(self.system)
            .find(|own| (own.1, own.2 as i64) == (self.number(0), column))
            .map(|own| own.3.to_owned())
    }

    fn size(&self, with_own: bool, with_indexes: bool) -> Result<Option<String>> {
        let oid = self.class(0)?;
        // A primary key is how its table is stored, and takes nothing more.
        let Some(object) = self.system.object(oid) else {
            return Ok(self.system.class(oid).map(|_| "0".into()));
        };
        let indexes = self.system.catalog().indexes_of(object.id).filter(|_| with_indexes);
        some(
            indexes
                .chain(with_own.then_some(object))
                .map(|own| self.system.size(own.id).0)
                .sum::<u64>(),
        )
    }

    /// The role that a question is about, and the place of the argument after it.
    fn asked_role(&self) -> (&str, usize) {
        let named = self.object().map_or(self.text(0), |role| &role.name);
        match self.values.len() {
            ..3 => (&self.system.variables.role, 0),
            _ if named == self.system.administrator() || self.number(0) == ADMINISTRATOR_OID => {
                (noetl_catalog::ADMINISTRATOR, 1)
            }
            _ => (named, 1),
        }
    }

    /// Whether the role has any of the listed privileges. All may read the system's own.
    fn has_privilege<'a>(
        &self,
        find: impl Fn(usize) -> Result<Option<&'a CatalogObject>>,
    ) -> Result<Option<String>> {
        let (role, at) = self.asked_role();
        let (object, catalog) = (find(at)?, self.system.catalog());
        let has = |what: String| match object {
            Some(object) => catalog.has_privilege(role, object, &what),
            None => catalog.is_superuser(role) || what == "SELECT" || what == "USAGE",
        };
        some(self.text(at + 1).split(',').map(|what| what.trim().to_uppercase()).any(has))
    }

    /// Whoever may add a row to a table may take its number.
    fn sequence(&self, privilege: &str) -> Result<CatalogObject> {
        let (catalog, role) = (self.system.catalog(), &self.system.variables.role);
        let sequence =
            self.system.object(self.class(0)?).filter(|object| object.sequence.is_some());
        let sequence = sequence.ok_or_else(|| {
            Error::invalid(format!("\"{}\" is not a sequence", self.text(0))).with_sqlstate("42809")
        })?;
        let table = sequence.depends_on.first().and_then(|table| catalog.get(*table));
        if privilege != "USAGE"
            || table.is_none_or(|table| !catalog.has_privilege(role, table, "INSERT"))
        {
            catalog.check_privilege(role, sequence, privilege)?;
        }
        if self.system.variables.is_read_only() {
            return Err(Error::invalid("cannot use a sequence in a read-only transaction")
                .with_sqlstate("25006"));
        }
        Ok(sequence.clone())
    }

    fn lock(&self, waits: bool, until_commit: bool) -> Result<bool> {
        let (server, limit) = (self.system.server.clone(), self.system.limit.clone());
        let (session, key) =
            (self.system.variables.temporary_schema.clone(), self.values.join(","));
        wait(async move {
            match waits {
                true => limit
                    .run(advisory::lock(&server, &session, &key, until_commit))
                    .await
                    .map(|()| true),
                false => advisory::try_lock(&server, &session, &key, until_commit).await,
            }
        })
    }

    /// With no key it gives up all of the session's locks.
    fn unlock(&self) -> Result<bool> {
        let (server, key, mut was_held) =
            (self.system.server.clone(), self.values.join(","), false);
        server.advisory_locks.change(&self.system.variables.temporary_schema, |own, hold| {
            if hold.count > 0 && (key.is_empty() || own == key) {
                (hold.count, was_held) = (if key.is_empty() { 0 } else { hold.count - 1 }, true);
            }
        });
        if was_held {
            wait(async move { advisory::release_unheld(&server).await })?;
        }
        Ok(was_held)
    }

    fn next_values(&self, count: usize) -> Result<Vec<i64>> {
        let (server, sequence) = (self.system.server.clone(), self.sequence("USAGE")?);
        let id = sequence.id;
        let values = wait(async move { sequences::next(&server, &sequence, count).await })?;
        self.system
            .variables
            .effects
            .lock()
            .last_values
            .extend(values.last().into_iter().flat_map(|last| [(id, *last), (0, *last)]));
        Ok(values)
    }
}

fn parameter_list(list: &[noetl_proto::ObjectColumn]) -> String {
    let shown = |own: &noetl_proto::ObjectColumn| {
        if own.name.is_empty() {
            own.r#type.clone()
        } else {
            format!("{} {}", quote_identifier(&own.name), own.r#type)
        }
    };
    Vec::from_iter(list.iter().map(shown)).join(", ")
}

fn result_of(object: &CatalogObject) -> Option<String> {
    let result = object.function.as_ref()?.result.clone();
    Some(if result.is_empty() {
        format!("TABLE({})", parameter_list(&object.columns))
    } else {
        result
    })
}

fn function_definition(system: &System, object: &CatalogObject) -> Option<String> {
    let (function, body) = (object.function.as_ref()?, noetl_expr::quote_literal(&object.query));
    let (name, parameters, strict) = (
        system.shown_name(object),
        parameter_list(&function.parameters),
        if function.is_strict { " STRICT" } else { "" },
    );
    Some(format!(
        "CREATE OR REPLACE FUNCTION {name}({parameters})\n RETURNS {}\n LANGUAGE sql{strict}\nAS {body}\n",
        result_of(object)?
    ))
}

/// In the largest unit that leaves it 10 or more.
fn pretty_size(bytes: i64) -> String {
    let rounded = |power: u32| (bytes as f64 / 1024_f64.powi(power as i32)).round() as i64;
    let power = (0..5).find(|power| rounded(*power).abs() < 10 * 1024).unwrap_or(5);
    format!("{} {}", rounded(power), ["bytes", "kB", "MB", "GB", "TB", "PB"][power as usize])
}

struct SystemFunction {
    name: &'static str,
    signature: Signature,
    result: Type,
    answer: Answer,
    system: Arc<System>,
}

impl SystemFunction {
    fn invoke(&self, arguments: &[ArrayRef], rows: usize) -> Result<ArrayRef> {
        let texts = arguments
            .iter()
            .map(|values| noetl_types::cast(values, &Type::Text))
            .collect::<Result<Vec<_>>>()?;
        let writers = texts
            .iter()
            .map(|values| ColumnWriter::new(values.as_ref()))
            .collect::<Result<Vec<_>>>()?;
        let call = |row| {
            let is_null = writers.first().is_some_and(|first| first.is_null(row));
            (!is_null).then(|| Call {
                system: &self.system,
                values: writers.iter().map(|own| own.string(row).unwrap_or_default()).collect(),
            })
        };
        let calls = Vec::from_iter((0..rows).map(call));
        // A batch takes all its numbers in one trip to meta.
        if self.name == "nextval"
            && let Some(Some(first)) = calls.first()
            && calls.iter().all(|own| own.as_ref().is_some_and(|own| own.values == first.values))
        {
            return Ok(Arc::new(arrow::array::Int64Array::from(first.next_values(rows)?)));
        }
        let mut builder = ColumnBuilder::new(&self.result, rows);
        for call in calls {
            match call.map_or(Ok(None), |call| (self.answer)(&call))? {
                Some(text) => builder.push_text(&text)?,
                None => builder.push_null(),
            }
        }
        Ok(builder.finish())
    }
}

impl fmt::Debug for SystemFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl PartialEq for SystemFunction {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for SystemFunction {}

impl Hash for SystemFunction {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for SystemFunction {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType, DataFusionError> {
        Ok(self.result.arrow())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue, DataFusionError> {
        let arguments = call
            .args
            .iter()
            .map(|values| values.to_array(call.number_rows))
            .collect::<Result<Vec<_>, _>>()?;
        self.invoke(&arguments, call.number_rows)
            .map(ColumnarValue::Array)
            .map_err(|error| DataFusionError::External(Box::new(error)))
    }
}
