//! The functions that ask about the catalog or the session. Each takes and gives its values as text.

use noetl_core::{Error, Result};
use noetl_expr::quote_identifier;
use noetl_pb::CatalogObject;

use super::{
    PG_CATALOG,
    call::{Call, wait},
    classes::System,
    pg_types,
    tables::array,
};
use crate::{sequences, sql, variables::values_of};

pub(super) type Answer = fn(&Call) -> Result<Option<String>>;

pub(super) fn some(value: impl ToString) -> Result<Option<String>> {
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

pub(super) fn find(name: &str) -> Option<(&'static str, &'static str, Answer)> {
    FUNCTIONS.iter().find_map(|(names, result, answer)| {
        Some((names.split(' ').find(|own| *own == name)?, *result, *answer))
    })
}

pub(crate) fn is_function(name: &str) -> bool {
    find(name).is_some()
}

fn parameter_list(list: &[noetl_pb::ObjectColumn]) -> String {
    let shown = |own: &noetl_pb::ObjectColumn| {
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
