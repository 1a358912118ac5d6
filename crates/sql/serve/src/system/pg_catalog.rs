//! The rows of `pg_catalog`. A table of things that NoETL does not have, such as triggers, is empty.

use noetl_pb::{CatalogObject, Uniqueness};

use super::{
    NULL,
    classes::{ADMINISTRATOR_OID, Attribute, Class, System, oid_of},
    control::time,
    pg_types::{self, DEFAULT_COLLATION},
    tables::{NamedRow, array, named_row, or_null},
};
use crate::postgres::type_size;

const PG_CLASS: i64 = 1259;
const PG_PROC: i64 = 1255;
const PG_NAMESPACE: i64 = 2615;
const PG_REWRITE: i64 = 2618;
const HEAP: i64 = 2;
const BTREE: i64 = 403;
const DATABASE: i64 = 5;
const TABLESPACE: i64 = 1663;
const SQL: i64 = 14;
const PAGE_BYTES: u64 = 8192;

/// Each column of each class, with its number.
pub(super) fn attributes(system: &System) -> impl Iterator<Item = (&Class, usize, &Attribute)> {
    system.classes.iter().flat_map(|class| {
        (1..).zip(&class.columns).map(move |(number, column)| (class, number, column))
    })
}

pub(super) fn functions(
    system: &System,
) -> impl Iterator<Item = (&CatalogObject, &noetl_pb::Function, (&str, &str))> {
    system.catalog().objects().filter_map(|object| {
        let (schema, name) = system.catalog().name_of(object);
        system.namespace(schema)?;
        Some((object, object.function.as_ref()?, (schema, name.trim_end_matches("()"))))
    })
}

pub(super) fn rows(system: &System, table: &str) -> Vec<NamedRow> {
    of_relations(system, table).or_else(|| of_server(system, table)).unwrap_or_default()
}

fn of_relations(system: &System, table: &str) -> Option<Vec<NamedRow>> {
    let of_kind =
        |kinds: &'static str| system.classes.iter().filter(move |class| kinds.contains(class.kind));
    let has_index = |class: &Class| {
        system
            .classes
            .iter()
            .any(|other| other.index.as_ref().is_some_and(|index| index.table == class.oid))
    };
    let definition =
        |class: &Class| or_null(system.object(class.oid).map(|view| system.definition(view)));
    let sequences = || {
        of_kind("S").filter_map(|class| Some((class, system.object(class.oid)?.sequence.as_ref()?)))
    };
    Some(match table {
        "pg_class" => {
            system.classes.iter().map(|class| class_row(system, class, has_index(class))).collect()
        }
        "pg_attribute" => attributes(system).map(attribute_row).collect(),
        "pg_attrdef" => attributes(system)
            .filter(|own| own.0.kind == 'r')
            .filter_map(|(class, number, column)| {
                Some(named_row![
                    oid = class.part_oid(number),
                    adrelid = class.oid,
                    adnum = number,
                    adbin = column.default.as_ref()?
                ])
            })
            .collect(),
        "pg_index" => system.classes.iter().filter_map(index_row).collect(),
        "pg_constraint" => system
            .constraints()
            .iter()
            .map(|own| {
                let index = own.class.index.as_ref();
                named_row![
                    oid = own.oid,
                    conname = own.name,
                    connamespace = system.namespace(&own.class.schema).unwrap_or(0),
                    contype = own.kind,
                    convalidated = true,
                    conrelid = own.table().0,
                    conindid = index.map_or(0, |_| own.oid),
                    conislocal = true,
                    conkey = or_null(index.map(|index| array(&index.numbers))),
                    conbin = or_null(own.definition.strip_prefix("CHECK ")),
                ]
            })
            .collect(),
        "pg_rewrite" => of_kind("vm")
            .map(|view| {
                named_row![
                    oid = view.oid + 1,
                    rulename = "_RETURN",
                    ev_class = view.oid,
                    ev_type = 1,
                    ev_enabled = 'O',
                    is_instead = true
                ]
            })
            .collect(),
        "pg_depend" => {
            system.classes.iter().flat_map(|class| dependencies(system, class)).collect()
        }
        "pg_description" => descriptions(system)
            .map(|(class, oid, number, text)| {
                named_row![classoid = class, objoid = oid, objsubid = number, description = text]
            })
            .collect(),
        "pg_sequence" => sequences()
            .map(|(class, own)| {
                named_row![
                    seqrelid = class.oid,
                    seqtypid = pg_types::named(&own.r#type).unwrap_or(0),
                    seqstart = own.start,
                    seqincrement = own.increment,
                    seqmax = own.greatest,
                    seqmin = own.least,
                    seqcache = 1,
                ]
            })
            .collect(),
        "pg_sequences" => sequences()
            .map(|(class, own)| {
                named_row![
                    schemaname = class.schema,
                    sequencename = class.name,
                    sequenceowner = system.owner(class.id),
                    data_type = own.r#type,
                    start_value = own.start,
                    min_value = own.least,
                    max_value = own.greatest,
                    increment_by = own.increment,
                    cycle = false,
                    cache_size = 1,
                ]
            })
            .collect(),
        "pg_tables" => of_kind("r")
            .map(|own| {
                named_row![
                    schemaname = own.schema,
                    tablename = own.name,
                    tableowner = system.owner(own.id),
                    hasindexes = has_index(own),
                    hasrules = false,
                    hastriggers = false,
                    rowsecurity = false,
                ]
            })
            .collect(),
        "pg_views" => of_kind("v")
            .map(|own| {
                named_row![
                    schemaname = own.schema,
                    viewname = own.name,
                    viewowner = system.owner(own.id),
                    definition = definition(own)
                ]
            })
            .collect(),
        "pg_matviews" => of_kind("m")
            .map(|own| {
                named_row![
                    schemaname = own.schema,
                    matviewname = own.name,
                    matviewowner = system.owner(own.id),
                    hasindexes = false,
                    ispopulated = own.is_live,
                    definition = definition(own),
                ]
            })
            .collect(),
        "pg_indexes" => of_kind("i")
            .filter_map(|own| {
                Some(named_row![
                    schemaname = own.schema,
                    tablename = own.index.as_ref()?.table_name,
                    indexname = own.name,
                    indexdef = own.index_definition()?
                ])
            })
            .collect(),
        "pg_stat_user_tables" => of_kind("rm")
            .map(|own| {
                named_row![
                    relid = own.oid,
                    schemaname = own.schema,
                    relname = own.name,
                    n_live_tup = system.size(own.id).1
                ]
            })
            .collect(),
        _ => return None,
    })
}

fn class_row(system: &System, class: &Class, has_index: bool) -> NamedRow {
    let (bytes, rows) = system.size(class.id);
    named_row![
        oid = class.oid,
        relname = class.name,
        relnamespace = system.namespace(&class.schema).unwrap_or(0),
        relkind = class.kind,
        relowner = system.role_oid(system.owner(class.id)),
        relnatts = class.columns.len(),
        relchecks = class.checks.len(),
        relam = match class.kind {
            'r' | 'm' => HEAP,
            'i' => BTREE,
            _ => 0,
        },
        relhasindex = has_index,
        relispopulated = class.is_live,
        relpersistence = if system.is_temporary(class) { 't' } else { 'p' },
        relreplident = 'd',
        reltuples = rows,
        // Rows are not in pages, and a client that is told of some would ask for them by `ctid`.
        relpages = u64::from(bytes > PAGE_BYTES),
        relhasrules = "vm".contains(class.kind),
        relacl = system.acl(system.object(class.oid)),
    ]
}

fn attribute_row((class, number, column): (&Class, usize, &Attribute)) -> NamedRow {
    let (length, scalar) =
        (type_size(&column.sql_type), column.sql_type.element().unwrap_or(&column.sql_type));
    named_row![
        attrelid = class.oid,
        attname = column.name,
        atttypid = column.type_oid,
        attstattarget = -1,
        attlen = length,
        attnum = number,
        attndims = u8::from(column.sql_type.element().is_some()),
        attcacheoff = -1,
        atttypmod = column.modifier,
        attalign = 'i',
        attstorage = 'p',
        attnotnull = column.not_null,
        atthasdef = column.default.is_some() && class.kind == 'r',
        attidentity = column.identity,
        attislocal = true,
        attcollation = if *scalar == noetl_types::Type::Text { DEFAULT_COLLATION } else { 0 },
    ]
}

fn index_row(class: &Class) -> Option<NamedRow> {
    let index = class.index.as_ref()?;
    let zeros = array(index.numbers.iter().map(|_| 0));
    Some(named_row![
        indexrelid = class.oid,
        indrelid = index.table,
        indnatts = index.numbers.len(),
        indnkeyatts = index.numbers.len(),
        indisunique = index.uniqueness != Uniqueness::None,
        indisprimary = index.uniqueness == Uniqueness::PrimaryKey,
        indimmediate = true,
        indisvalid = class.is_live,
        indisready = true,
        indislive = true,
        indkey = array(&index.numbers),
        indcollation = zeros,
        indclass = zeros,
        indoption = zeros,
    ])
}

/// As in PostgreSQL, it is a view's rule that depends on what the view reads.
fn dependencies(system: &System, class: &Class) -> Vec<NamedRow> {
    let row = |(catalog, oid): (i64, i64),
               (its_catalog, its_oid, column): (i64, i64, usize),
               kind: char| {
        named_row![
            classid = catalog,
            objid = oid,
            refclassid = its_catalog,
            refobjid = its_oid,
            refobjsubid = column,
            deptype = kind
        ]
    };
    let mut all = match &class.index {
        Some(index) => {
            return index
                .numbers
                .iter()
                .map(|number| row((PG_CLASS, class.oid), (PG_CLASS, index.table, *number), 'a'))
                .collect();
        }
        None => vec![row(
            (PG_CLASS, class.oid),
            (PG_NAMESPACE, system.namespace(&class.schema).unwrap_or(0), 0),
            'n',
        )],
    };
    for (number, column) in (1..).zip(&class.columns) {
        let kind = if column.identity.is_empty() { 'a' } else { 'i' };
        all.extend(column.sequence.map(|sequence| {
            row((PG_CLASS, oid_of(sequence)), (PG_CLASS, class.oid, number), kind)
        }));
    }
    if let Some(view) = system.object(class.oid).filter(|_| "vm".contains(class.kind)) {
        all.push(row((PG_REWRITE, class.oid + 1), (PG_CLASS, class.oid, 0), 'i'));
        for input in inputs(system, view) {
            all.push(row(
                (PG_REWRITE, class.oid + 1),
                (if input.function.is_some() { PG_PROC } else { PG_CLASS }, oid_of(input.id), 0),
                'n',
            ));
        }
    }
    all
}

/// What a view's own query names.
pub(super) fn inputs<'a>(
    system: &'a System,
    view: &CatalogObject,
) -> impl Iterator<Item = &'a CatalogObject> {
    let ids = std::collections::BTreeSet::from_iter(
        system.catalog().bindings(view).into_iter().map(|name| name.object),
    );
    ids.into_iter().filter_map(|id| system.catalog().get(id))
}

/// Each comment, after its catalog's oid, its object's, and its column's number.
pub(super) fn descriptions(system: &System) -> impl Iterator<Item = (i64, i64, usize, &str)> {
    let objects =
        system.catalog().objects().filter(|object| object.role.is_none()).map(
            |object| match object.schema.as_str() {
                "" => (
                    PG_NAMESPACE,
                    system.namespace(&object.name).unwrap_or(0),
                    0,
                    object.comment.as_str(),
                ),
                _ => (
                    if object.function.is_some() { PG_PROC } else { PG_CLASS },
                    oid_of(object.id),
                    0,
                    object.comment.as_str(),
                ),
            },
        );
    let columns = attributes(system)
        .filter(|own| own.0.is_relation())
        .map(|(class, number, column)| (PG_CLASS, class.oid, number, column.comment.as_str()));
    objects.chain(columns).filter(|own| !own.3.is_empty())
}

fn of_server(system: &System, table: &str) -> Option<Vec<NamedRow>> {
    let roles = || {
        let others = system.roles().map(|(object, role)| {
            (oid_of(object.id), object.name.as_str(), role.is_superuser, role.can_log_in)
        });
        [(ADMINISTRATOR_OID, system.administrator(), true, true)].into_iter().chain(others)
    };
    Some(match table {
        "pg_namespace" => system
            .namespaces
            .iter()
            .map(|(oid, name)| {
                let object = system.object(*oid);
                let owner =
                    object.map_or(ADMINISTRATOR_OID, |schema| system.role_oid(&schema.owner));
                named_row![oid = oid, nspname = name, nspowner = owner, nspacl = system.acl(object)]
            })
            .collect(),
        "pg_type" => pg_types::rows(),
        "pg_proc" => procedures(system),
        "pg_am" => vec![
            named_row![oid = HEAP, amname = "heap", amtype = 't'],
            named_row![oid = BTREE, amname = "btree", amtype = 'i'],
        ],
        "pg_language" => vec![named_row![
            oid = SQL,
            lanname = "sql",
            lanowner = ADMINISTRATOR_OID,
            lanpltrusted = true
        ]],
        "pg_tablespace" => {
            vec![named_row![oid = TABLESPACE, spcname = "pg_default", spcowner = ADMINISTRATOR_OID]]
        }
        "pg_collation" => [(DEFAULT_COLLATION, "default"), (950, "C"), (951, "POSIX")]
            .map(|(oid, name)| {
                named_row![
                    oid = oid,
                    collname = name,
                    collnamespace = 11,
                    collowner = ADMINISTRATOR_OID,
                    collprovider = 'c',
                    collisdeterministic = true,
                    collencoding = -1
                ]
            })
            .into(),
        "pg_database" => vec![named_row![
            oid = DATABASE,
            datname = system.variables.database,
            datdba = ADMINISTRATOR_OID,
            encoding = 6,
            datlocprovider = 'c',
            datallowconn = true,
            datconnlimit = -1,
            dattablespace = TABLESPACE,
            datcollate = 'C',
            datctype = 'C',
        ]],
        "pg_roles" => roles()
            .map(|(oid, name, is_superuser, can_log_in)| {
                named_row![
                    oid = oid,
                    rolname = name,
                    rolsuper = is_superuser,
                    rolinherit = true,
                    rolcreaterole = is_superuser,
                    rolcreatedb = false,
                    rolcanlogin = can_log_in,
                    rolreplication = false,
                    rolconnlimit = -1,
                    rolpassword = "********",
                    rolbypassrls = false,
                ]
            })
            .collect(),
        "pg_user" => roles()
            .filter(|role| role.3)
            .map(|(oid, name, is_superuser, _)| {
                named_row![
                    usename = name,
                    usesysid = oid,
                    usecreatedb = false,
                    usesuper = is_superuser,
                    userepl = false,
                    usebypassrls = false,
                    passwd = "********"
                ]
            })
            .collect(),
        "pg_auth_members" => system
            .roles()
            .flat_map(|(object, role)| {
                role.member_of.iter().map(|group| {
                    named_row![
                        roleid = system.role_oid(group),
                        member = oid_of(object.id),
                        grantor = ADMINISTRATOR_OID
                    ]
                })
            })
            .collect(),
        "pg_settings" => system
            .variables
            .all()
            .iter()
            .map(|(name, value)| {
                named_row![name = name, setting = value, reset_val = value, vartype = "string"]
            })
            .collect(),
        "pg_stat_activity" => system
            .server
            .activities
            .all()
            .iter()
            .map(|own| {
                let is_shown = own.user == system.variables.user
                    || system.catalog().is_superuser(&system.variables.role);
                named_row![
                    datid = DATABASE,
                    datname = own.database,
                    pid = own.process_id,
                    usesysid = system.role_oid(&own.user),
                    usename = own.user,
                    application_name = own.application,
                    backend_start = time(Some(own.started_micros)),
                    xact_start = time(own.transaction_micros),
                    query_start = time(own.query_micros),
                    state = if is_shown { own.state } else { NULL },
                    backend_type = "client backend",
                    query = if is_shown { &own.query } else { "<insufficient privilege>" },
                ]
            })
            .collect(),
        "pg_get_keywords" => noetl_expr::RESERVED_WORDS
            .split(' ')
            .map(|word| named_row![word = word, catcode = 'R'])
            .collect(),
        _ => return None,
    })
}

fn procedures(system: &System) -> Vec<NamedRow> {
    let type_oid = |name: &str| pg_types::named(name).unwrap_or(0);
    let own = functions(system).map(|(object, function, (schema, name))| {
        named_row![
            oid = oid_of(object.id),
            proname = name,
            pronamespace = system.namespace(schema).unwrap_or(0),
            prolang = SQL,
            prokind = 'f',
            proowner = system.role_oid(&object.owner),
            proisstrict = function.is_strict,
            proretset = function.result.is_empty(),
            provolatile = 'v',
            proparallel = 'u',
            pronargs = function.parameters.len(),
            prorettype = type_oid(&function.result),
            prosrc = object.query,
            procost = 100,
            proargtypes = array(function.parameters.iter().map(|own| type_oid(&own.r#type))),
            proargnames = array(function.parameters.iter().map(|own| &own.name)),
        ]
    });
    let of_types = pg_types::functions().map(|(oid, name)| {
        named_row![
            oid = oid,
            proname = name,
            pronamespace = 11,
            proowner = ADMINISTRATOR_OID,
            prokind = 'f'
        ]
    });
    own.chain(of_types).collect()
}
