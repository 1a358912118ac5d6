//! `pg_catalog` and `information_schema`. The tables that describe relations are made from the
//! catalog. The rest, such as `pg_type`, are datafusion-pg-catalog's copies of PostgreSQL's.

use std::sync::{Arc, LazyLock};

use datafusion::catalog::{CatalogProviderList, MemoryCatalogProviderList, TableProvider};
use datafusion_pg_catalog::pg_catalog::{
    PG_CATALOG_TABLES, PgCatalogSchemaProvider, PgCatalogStaticTables,
    context::EmptyContextProvider,
};
use noetl_catalog::PUBLIC;
use noetl_core::Result;
use noetl_proto::{CatalogObject, ObjectColumn, ObjectKind, ObjectState};
use noetl_types::Type;

use super::{NULL, Row, build, control, planner::quote_ident, row};
use crate::{
    catalog::{Relations, Stored},
    postgres::type_size,
    query::{self, Scope},
    sql::Name,
};

const PG_CATALOG: &str = "pg_catalog";
const INFORMATION_SCHEMA: &str = "information_schema";
const OWN_TABLES: [&str; 3] = ["pg_matviews", "pg_indexes", "pg_user"];

/// Objects' oids start here. Each takes two: its own, and its primary key's.
const FIRST_USER_OID: u64 = 16_384;

static STATIC_TABLES: LazyLock<Arc<PgCatalogStaticTables>> = LazyLock::new(|| {
    Arc::new(PgCatalogStaticTables::try_new().expect("the library's own tables are readable"))
});

pub(super) fn claims(name: &Name) -> bool {
    match name.schema.as_deref() {
        Some(schema) => schema == PG_CATALOG || schema == INFORMATION_SCHEMA,
        None => {
            let name = name.relation.as_str();
            name.starts_with("pg_")
                && (PG_CATALOG_TABLES.contains(&name) || OWN_TABLES.contains(&name))
        }
    }
}

/// A relation, as the catalogs see it.
pub(super) struct Class {
    pub oid: i32,
    pub namespace: i32,
    pub schema: String,
    pub name: String,
    /// `relkind`.
    pub kind: char,
    pub is_populated: bool,
    pub columns: Vec<Attribute>,
    /// Positions in `columns`.
    pub key: Vec<usize>,
    pub query: Option<String>,
    /// The primary key's first.
    pub indexes: Vec<Index>,
}

pub(super) struct Index {
    pub oid: i32,
    pub name: String,
    /// Positions in the relation's columns.
    pub columns: Vec<usize>,
    pub is_primary: bool,
    pub is_valid: bool,
}

pub(super) struct Attribute {
    pub name: String,
    pub sql_type: Type,
    pub not_null: bool,
    pub default: Option<String>,
}

fn oid(object: &CatalogObject) -> i32 {
    (FIRST_USER_OID + object.id * 2) as i32
}

pub(super) fn namespaces(catalog: &Relations) -> Vec<(i32, &str)> {
    let fixed = [(11, PG_CATALOG), (98, INFORMATION_SCHEMA), (99, control::SCHEMA), (2200, PUBLIC)];
    let playbooks = catalog.objects.objects().filter(|object| {
        object.kind() == ObjectKind::Schema && fixed.iter().all(|own| own.1 != object.name)
    });
    fixed.into_iter().chain(playbooks.map(|schema| (oid(schema), schema.name.as_str()))).collect()
}

pub(super) fn classes(catalog: &Relations) -> Result<Vec<Class>> {
    let namespaces = namespaces(catalog);
    let namespace = |name: &str| namespaces.iter().find(|n| n.1 == name).map_or(0, |n| n.0);
    let mut classes = Vec::new();
    for object in catalog.objects.objects() {
        if noetl_catalog::is_relation(object) {
            let stored = catalog.stored(object.id).map(Arc::as_ref);
            let class = Class::new(object, stored, namespace(&object.schema))?;
            classes.push(class.with_indexes(catalog.objects.indexes_of(object.id)));
        }
    }
    for (oid, (name, columns)) in (16_000..).step_by(2).zip(control::TABLES.iter().copied()) {
        let fields = build(columns, [])?.schema();
        let attribute = |field: &Arc<arrow::datatypes::Field>| {
            let sql_type = Type::from_arrow(field.data_type())?;
            Ok(Attribute { name: field.name().clone(), sql_type, not_null: false, default: None })
        };
        classes.push(Class {
            oid,
            namespace: namespace(control::SCHEMA),
            schema: control::SCHEMA.into(),
            name: name.into(),
            kind: 'v',
            is_populated: true,
            columns: fields.fields().iter().map(attribute).collect::<Result<_>>()?,
            key: Vec::new(),
            query: None,
            indexes: Vec::new(),
        });
    }
    Ok(classes)
}

impl Class {
    fn new(object: &CatalogObject, stored: Option<&Stored>, namespace: i32) -> Result<Self> {
        let attribute = |(position, column): (usize, &ObjectColumn)| {
            Ok(Attribute {
                name: column.name.clone(),
                sql_type: column.r#type.parse()?,
                not_null: stored.is_some_and(|s| s.refuses_null(s.visible[position])),
                default: stored.and_then(|s| s.default_of(s.visible[position])).map(Into::into),
            })
        };
        let is_view = object.kind() == ObjectKind::MaterializedView;
        let key = stored.filter(|_| !is_view).and_then(|table| {
            let position = |key: &usize| table.visible.iter().position(|column| column == key);
            table.primary_key()?.iter().map(position).collect()
        });
        Ok(Self {
            oid: oid(object),
            namespace,
            schema: object.schema.clone(),
            name: object.name.clone(),
            kind: if is_view { 'm' } else { 'r' },
            is_populated: object.state() == ObjectState::Live,
            columns: object.columns.iter().enumerate().map(attribute).collect::<Result<_>>()?,
            key: key.unwrap_or_default(),
            query: is_view.then(|| object.query.clone()),
            indexes: Vec::new(),
        })
    }

    fn with_indexes<'a>(self, others: impl Iterator<Item = &'a CatalogObject>) -> Self {
        let (name, columns) = (self.key_name(), self.key.clone());
        let primary =
            Index { oid: self.key_oid(), name, columns, is_primary: true, is_valid: true };
        let place = |wanted: &ObjectColumn| self.columns.iter().position(|c| c.name == wanted.name);
        let others = others.map(|index| Index {
            oid: oid(index),
            name: index.name.clone(),
            columns: index.columns.iter().filter_map(place).collect(),
            is_primary: false,
            is_valid: index.state() == ObjectState::Live,
        });
        Self {
            indexes: self.has_key().then_some(primary).into_iter().chain(others).collect(),
            ..self
        }
    }

    pub(super) fn has_key(&self) -> bool {
        !self.key.is_empty()
    }

    /// The oid of its primary key's index and constraint.
    pub(super) fn key_oid(&self) -> i32 {
        self.oid + 1
    }

    pub(super) fn key_name(&self) -> String {
        format!("{}_pkey", self.name)
    }

    pub(super) fn column_list(&self, positions: &[usize]) -> String {
        let names = positions.iter().map(|&at| quote_ident(&self.columns[at].name));
        names.collect::<Vec<_>>().join(", ")
    }

    pub(super) fn index_definition(&self, index: &Index) -> String {
        let unique = if index.is_primary { "UNIQUE " } else { "" };
        let [name, schema, table] = [&index.name, &self.schema, &self.name].map(|n| quote_ident(n));
        let columns = self.column_list(&index.columns);
        format!("CREATE {unique}INDEX {name} ON {schema}.{table} USING btree ({columns})")
    }
}

fn column_numbers(positions: &[usize]) -> String {
    let numbers: Vec<_> = positions.iter().map(|at| (at + 1).to_string()).collect();
    format!("{{{}}}", numbers.join(","))
}

pub(super) fn indexes(classes: &[Class]) -> impl Iterator<Item = (&Class, &Index)> {
    classes.iter().flat_map(|class| class.indexes.iter().map(move |index| (class, index)))
}

pub(super) fn table(scope: &Scope, name: &Name) -> Result<Option<Arc<dyn TableProvider>>> {
    let classes = classes(&scope.catalog)?;
    let made = match name.schema.as_deref() {
        Some(INFORMATION_SCHEMA) => {
            super::information_schema::table(scope, &classes, &name.relation)
        }
        _ => pg_catalog(scope, &classes, &name.relation),
    };
    match made {
        Some((columns, rows)) => build(columns, rows).map(Some),
        None if name.schema.as_deref() == Some(INFORMATION_SCHEMA) => Ok(None),
        None => {
            let nothing: Arc<dyn CatalogProviderList> = Arc::new(MemoryCatalogProviderList::new());
            PgCatalogSchemaProvider::try_new(nothing, STATIC_TABLES.clone(), EmptyContextProvider)
                .and_then(|library| library.build_table_by_name(&name.relation))
                .and_then(|table| table.map(|table| table.try_into_table_provider()).transpose())
                .map_err(query::error)
        }
    }
}

/// Each column of each relation, with its number.
pub(super) fn attributes(classes: &[Class]) -> impl Iterator<Item = (&Class, usize, &Attribute)> {
    classes.iter().flat_map(|c| (1..).zip(&c.columns).map(move |(number, a)| (c, number, a)))
}

fn pg_catalog(scope: &Scope, classes: &[Class], name: &str) -> Option<(&'static str, Vec<Row>)> {
    let user = &scope.variables.user;
    let keyed = || classes.iter().filter(|class| class.has_key());
    let of_kind = |kind| classes.iter().filter(move |class| class.kind == kind);
    Some(match name {
        "pg_namespace" => (
            "oid int, nspname, nspowner int = 10, nspacl text[]",
            namespaces(&scope.catalog).iter().map(|(oid, name)| row(&[oid, name])).collect(),
        ),
        "pg_class" => (
            "oid int, relname, relnamespace int, relkind, relnatts smallint, relhasindex bool, \
             relispopulated bool, \
             reltype int = 0, reloftype int = 0, relowner int = 10, relam int = 0, \
             relfilenode int = 0, reltablespace int = 0, relpages int = 0, reltuples real = -1, \
             reltoastrelid int = 0, relisshared bool = f, relpersistence text = p, \
             relchecks smallint = 0, relhasrules bool = f, relhastriggers bool = f, \
             relhassubclass bool = f, relrowsecurity bool = f, relforcerowsecurity bool = f, \
             relreplident text = d, relispartition bool = f, \
             relacl text[], reloptions text[], relpartbound",
            (classes.iter())
                .map(|c| {
                    row(&[
                        &c.oid,
                        &c.name,
                        &c.namespace,
                        &c.kind,
                        &c.columns.len(),
                        &!c.indexes.is_empty(),
                        &c.is_populated,
                    ])
                })
                .chain(indexes(classes).map(|(c, i)| {
                    row(&[&i.oid, &i.name, &c.namespace, &'i', &i.columns.len(), &false])
                }))
                .collect(),
        ),
        "pg_attribute" => (
            "attrelid int, attnum smallint, attname, atttypid int, attlen smallint, atttypmod int, \
             attnotnull bool, atthasdef bool, attndims int = 0, attstattarget int = -1, \
             attstorage text = p, attcompression text =, attidentity text =, attgenerated text =, \
             attisdropped bool = f, attislocal bool = t, attinhcount int = 0, attcollation int = 0, \
             atthasmissing bool = f, attacl text[], attoptions text[], attfdwoptions text[]",
            (attributes(classes))
                .map(|(c, number, Attribute { name, sql_type: t, not_null, default })| {
                    let (size, has_default) = (type_size(t), default.is_some());
                    row(&[
                        &c.oid,
                        &number,
                        name,
                        &t.oid(),
                        &size,
                        &t.typmod(),
                        not_null,
                        &has_default,
                    ])
                })
                .collect(),
        ),
        "pg_attrdef" => (
            "adrelid int, adnum smallint, adbin, oid int = 0",
            (attributes(classes))
                .filter_map(|(c, number, a)| Some(row(&[&c.oid, &number, a.default.as_ref()?])))
                .collect(),
        ),
        "pg_index" => (
            "indexrelid int, indrelid int, indnatts smallint, indnkeyatts smallint, \
             indkey smallint[], indisunique bool, indisprimary bool, indisvalid bool, \
             indnullsnotdistinct bool = f, indisexclusion bool = f, indimmediate bool = t, \
             indisclustered bool = f, indisready bool = t, indislive bool = t, \
             indisreplident bool = f, indoption smallint[], indexprs, indpred",
            (indexes(classes).map(|(c, Index { oid, columns, is_primary, is_valid, .. })| {
                let (count, numbers) = (columns.len(), column_numbers(columns));
                row(&[oid, &c.oid, &count, &count, &numbers, is_primary, is_primary, is_valid])
            }))
            .collect(),
        ),
        "pg_constraint" => (
            "oid int, conindid int, conname, connamespace int, conrelid int, conkey smallint[], \
             contype text = p, condeferrable bool = f, condeferred bool = f, convalidated bool = t, \
             conperiod bool = f, contypid int = 0, conparentid int = 0, confrelid int = 0, \
             confupdtype, confdeltype, confmatchtype, confkey smallint[], conbin",
            keyed()
                .map(|c| {
                    let oid = c.key_oid();
                    row(&[&oid, &oid, &c.key_name(), &c.namespace, &c.oid, &column_numbers(&c.key)])
                })
                .collect(),
        ),
        "pg_tables" => (
            "schemaname, tablename, tableowner, hasindexes bool, tablespace, hasrules bool = f, \
             hastriggers bool = f, rowsecurity bool = f",
            of_kind('r')
                .map(|c| row(&[&c.schema, &c.name, user, &!c.indexes.is_empty()]))
                .collect(),
        ),
        "pg_matviews" => (
            "schemaname, matviewname, matviewowner, definition, ispopulated bool, tablespace, \
             hasindexes bool = f",
            (of_kind('m').map(|c| {
                row(&[
                    &c.schema,
                    &c.name,
                    user,
                    &c.query.as_deref().unwrap_or(NULL),
                    &c.is_populated,
                ])
            }))
            .collect(),
        ),
        "pg_indexes" => (
            "schemaname, tablename, indexname, indexdef, tablespace",
            indexes(classes)
                .map(|(c, i)| row(&[&c.schema, &c.name, &i.name, &c.index_definition(i)]))
                .collect(),
        ),
        "pg_database" => (
            "datname, oid int = 5, datdba int = 10, encoding int = 6, datlocprovider text = c, \
             datcollate text = C, datctype text = C, daticulocale, datistemplate bool = f, \
             datallowconn bool = t, datconnlimit int = -1, dattablespace int = 1663, datacl text[]",
            vec![row(&[&scope.variables.database])],
        ),
        "pg_roles" => (
            "rolname, oid int = 10, rolsuper bool = f, rolinherit bool = t, rolcreaterole bool = f, \
             rolcreatedb bool = f, rolcanlogin bool = t, rolreplication bool = f, \
             rolbypassrls bool = f, rolconnlimit int = -1, rolvaliduntil timestamptz",
            vec![row(&[user])],
        ),
        "pg_user" => ("usename, usesysid int = 10, usesuper bool = f", vec![row(&[user])]),
        "pg_settings" => (
            "name, setting",
            scope.variables.all().iter().map(|(name, value)| row(&[name, value])).collect(),
        ),
        _ => return None,
    })
}
