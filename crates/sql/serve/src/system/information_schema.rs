//! The rows of `information_schema`. As in PostgreSQL, a role sees only the relations that it may use.

use noetl_types::Type;

use super::{
    NULL,
    classes::{Attribute, Class, System},
    pg_catalog::{attributes, functions, inputs},
    pg_types,
    tables::{NamedRow, named_row, or_null},
};

const PRIVILEGES: [&str; 5] = ["SELECT", "INSERT", "UPDATE", "DELETE", "TRUNCATE"];

fn yes(is_so: bool) -> &'static str {
    if is_so { "YES" } else { "NO" }
}

pub(super) fn rows(system: &System, table: &str) -> Vec<NamedRow> {
    let (database, catalog, role) =
        (&system.variables.database, system.catalog(), &system.variables.role);
    let is_shown = |class: &Class| {
        catalog.get(class.id).map_or(catalog.is_superuser(role), |own| {
            PRIVILEGES.iter().any(|what| catalog.has_privilege(role, own, what))
        })
    };
    let relations = || system.classes.iter().filter(|class| class.is_relation() && is_shown(class));
    let of_table = |schema: &str, name: &str, own: NamedRow| {
        [named_row![table_catalog = database, table_schema = schema, table_name = name], own]
            .concat()
    };
    let constraints = system.constraints();
    let constraints =
        || constraints.iter().filter(|own| system.class(own.table().0).is_some_and(is_shown));
    let named = |own: &super::classes::Constraint| {
        named_row![
            constraint_catalog = database,
            constraint_schema = own.class.schema,
            constraint_name = own.name
        ]
    };
    let of_constraint = |own, more: NamedRow| {
        [named(own), of_table(&own.class.schema, own.table().1, more)].concat()
    };
    let key_columns = || {
        constraints().filter(|own| own.kind != 'c').flat_map(|own| {
            (1..).zip(&own.class.columns).map(move |(number, column)| (own, number, column))
        })
    };
    match table {
        "schemata" => system
            .namespaces
            .iter()
            .map(|(oid, name)| {
                named_row![
                    catalog_name = database,
                    schema_name = name,
                    schema_owner = system.owner(system.object(*oid).map_or(0, |own| own.id))
                ]
            })
            .collect(),
        "tables" => relations()
            .map(|class| {
                let kind = match class.kind {
                    'r' if system.is_temporary(class) => "LOCAL TEMPORARY",
                    'r' => "BASE TABLE",
                    'm' => "MATERIALIZED VIEW",
                    _ => "VIEW",
                };
                let is_written = system
                    .relations
                    .stored(class.id)
                    .is_some_and(|own| own.relation.writes_node.is_some());
                of_table(
                    &class.schema,
                    &class.name,
                    named_row![
                        table_type = kind,
                        is_insertable_into = yes(is_written),
                        is_typed = "NO"
                    ],
                )
            })
            .collect(),
        "columns" => attributes(system)
            .filter(|own| own.0.is_relation() && is_shown(own.0))
            .map(|(class, number, column)| {
                of_table(&class.schema, &class.name, column_row(database, number, column))
            })
            .collect(),
        "views" => relations()
            .filter(|class| class.kind == 'v')
            .map(|view| {
                let definition =
                    or_null(system.object(view.oid).map(|view| system.definition(view)));
                of_table(
                    &view.schema,
                    &view.name,
                    named_row![
                        view_definition = definition,
                        check_option = "NONE",
                        is_updatable = "NO",
                        is_insertable_into = "NO"
                    ],
                )
            })
            .collect(),
        "view_table_usage" => relations()
            .filter_map(|view| Some((view, system.object(view.oid).filter(|_| view.kind != 'r')?)))
            .flat_map(|(view, object)| {
                Vec::from_iter(inputs(system, object).filter(|input| input.function.is_none()).map(
                    |input| {
                        let (schema, name) = catalog.name_of(input);
                        of_table(
                            schema,
                            name,
                            named_row![
                                view_catalog = database,
                                view_schema = view.schema,
                                view_name = view.name
                            ],
                        )
                    },
                ))
            })
            .collect(),
        "table_constraints" => constraints()
            .map(|own| {
                let kind = own.definition.split(" (").next().unwrap_or_default();
                of_constraint(
                    own,
                    named_row![
                        constraint_type = kind,
                        is_deferrable = "NO",
                        initially_deferred = "NO",
                        enforced = "YES"
                    ],
                )
            })
            .collect(),
        "key_column_usage" => key_columns()
            .map(|(own, number, column)| {
                of_constraint(own, named_row![column_name = column.name, ordinal_position = number])
            })
            .collect(),
        "constraint_column_usage" => key_columns()
            .map(|(own, _, column)| of_constraint(own, named_row![column_name = column.name]))
            .collect(),
        "check_constraints" => constraints()
            .filter_map(|own| {
                Some(
                    [named(own), named_row![check_clause = own.definition.strip_prefix("CHECK ")?]]
                        .concat(),
                )
            })
            .collect(),
        "table_privileges" | "role_table_grants" => relations()
            .flat_map(|class| {
                let (owner, grants) = (
                    system.owner(class.id),
                    system.object(class.oid).into_iter().flat_map(|own| &own.grants),
                );
                let others = grants.map(|grant| {
                    (
                        if grant.role == noetl_catalog::EVERYONE { "PUBLIC" } else { &grant.role },
                        grant.privilege.as_str(),
                    )
                });
                Vec::from_iter(PRIVILEGES.into_iter().map(|what| (owner, what)).chain(others).map(
                    |(role, what)| {
                        of_table(
                            &class.schema,
                            &class.name,
                            named_row![
                                grantor = owner,
                                grantee = role,
                                privilege_type = what,
                                is_grantable = yes(role == owner)
                            ],
                        )
                    },
                ))
            })
            .collect(),
        "sequences" => system
            .classes
            .iter()
            .filter_map(|class| {
                let own = system.object(class.oid)?.sequence.as_ref()?;
                Some(named_row![
                    sequence_catalog = database,
                    sequence_schema = class.schema,
                    sequence_name = class.name,
                    data_type = own.r#type,
                    start_value = own.start,
                    minimum_value = own.least,
                    maximum_value = own.greatest,
                    increment = own.increment,
                    cycle_option = "NO",
                ])
            })
            .collect(),
        "routines" => functions(system)
            .map(|(object, function, (schema, name))| {
                named_row![
                    specific_catalog = database,
                    specific_schema = schema,
                    specific_name = name,
                    routine_catalog = database,
                    routine_schema = schema,
                    routine_name = name,
                    routine_type = "FUNCTION",
                    routine_body = "SQL",
                    routine_definition = object.query,
                    external_language = "SQL",
                    data_type =
                        if function.result.is_empty() { "record" } else { &function.result },
                ]
            })
            .collect(),
        _ => Vec::new(),
    }
}

fn column_row(database: &str, number: usize, column: &Attribute) -> NamedRow {
    let digits = match column.sql_type {
        Type::Int2 => Some((16, 2, Some(0))),
        Type::Int4 => Some((32, 2, Some(0))),
        Type::Int8 => Some((64, 2, Some(0))),
        Type::Float4 => Some((24, 2, None)),
        Type::Float8 => Some((53, 2, None)),
        Type::Decimal { precision, scale } => Some((precision, 10, Some(scale))),
        _ => None,
    };
    let is_time = matches!(
        column.sql_type,
        Type::Time | Type::Timestamp | Type::TimestampTz | Type::Interval
    );
    named_row![
        column_name = column.name,
        ordinal_position = number,
        column_default = or_null(column.default.as_ref()),
        is_nullable = yes(!column.not_null),
        data_type = if column.sql_type.element().is_some() {
            "ARRAY".into()
        } else {
            pg_types::format(column.type_oid, -1)
        },
        character_maximum_length = or_null(
            (column.sql_type == Type::Text && column.modifier > 0).then_some(column.modifier - 4)
        ),
        numeric_precision = or_null(digits.map(|own| own.0)),
        numeric_precision_radix = or_null(digits.map(|own| own.1)),
        numeric_scale = or_null(digits.and_then(|own| own.2)),
        datetime_precision =
            or_null(is_time.then_some(if column.modifier < 0 { 6 } else { column.modifier })),
        udt_catalog = database,
        udt_schema = "pg_catalog",
        udt_name = or_null(pg_types::short_name(column.type_oid)),
        dtd_identifier = number,
        is_identity = yes(!column.identity.is_empty()),
        is_generated = "NEVER",
        is_self_referencing = "NO",
        is_updatable = "YES",
        identity_generation = match column.identity.as_str() {
            "a" => "ALWAYS",
            "d" => "BY DEFAULT",
            _ => NULL,
        },
    ]
}
