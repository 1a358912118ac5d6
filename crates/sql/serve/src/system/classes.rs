//! The catalog of objects, as PostgreSQL's catalogs see it.

use std::sync::Arc;

use datafusion::sql::sqlparser::tokenizer::Token;
use noetl_catalog::{Catalog, DEFAULT_OWNER, PUBLIC, TEMPORARY, is_relation};
use noetl_core::Result;
use noetl_expr::quote_identifier;
use noetl_pb::{CatalogObject, ObjectColumn, ObjectKind, ObjectState, Uniqueness};
use noetl_types::Type;

use super::{
    INFORMATION_SCHEMA, PG_CATALOG, build, control, pg_types,
    tables::{array, or_null},
};
use crate::{
    Committed,
    catalog::{Relations, Stored},
    query::Scope,
    server::ServerState,
    variables::Variables,
};

/// Objects' oids start here. Each takes two: its own, and its primary key's or its query's.
const FIRST_USER_OID: i64 = 16_384;
pub(super) const ADMINISTRATOR_OID: i64 = 10;
const TEMPORARY_OID: i64 = 97;

pub(crate) fn oid_of(object: u64) -> i64 {
    FIRST_USER_OID + object as i64 * 2
}

/// All that one query knows of the system.
pub(super) struct System {
    pub server: Arc<ServerState>,
    pub committed: Arc<Committed>,
    pub relations: Arc<Relations>,
    pub variables: Variables,
    pub limit: crate::query::Limit,
    pub namespaces: Vec<(i64, String)>,
    /// Relations and sequences, each followed by its indexes.
    pub classes: Vec<Class>,
}

#[derive(Clone, Default)]
pub(super) struct Class {
    /// A primary key's index has its table's.
    pub id: u64,
    pub oid: i64,
    pub schema: String,
    pub name: String,
    /// `relkind`.
    pub kind: char,
    pub is_live: bool,
    pub columns: Vec<Attribute>,
    pub index: Option<Index>,
    /// Each CHECK's name and condition.
    pub checks: Vec<(String, String)>,
}

#[derive(Clone)]
pub(super) struct Index {
    pub table: i64,
    pub table_name: String,
    /// Its columns' numbers in the table.
    pub numbers: Vec<usize>,
    pub uniqueness: Uniqueness,
}

#[derive(Clone)]
pub(super) struct Attribute {
    pub name: String,
    pub sql_type: Type,
    pub type_oid: i64,
    pub modifier: i64,
    pub not_null: bool,
    pub default: Option<String>,
    pub identity: String,
    pub sequence: Option<u64>,
    pub comment: String,
}

pub(super) struct Constraint<'a> {
    pub oid: i64,
    pub name: &'a str,
    /// `contype`.
    pub kind: char,
    /// Its index, or for a CHECK its table.
    pub class: &'a Class,
    pub definition: String,
}

impl Attribute {
    fn new(name: &str, sql_type: Type, declared: Option<&str>) -> Self {
        let (type_oid, modifier) = pg_types::of_column(&sql_type, declared);
        let (name, identity, comment) = (name.to_owned(), String::new(), String::new());
        Self {
            name,
            sql_type,
            type_oid,
            modifier,
            not_null: false,
            default: None,
            identity,
            sequence: None,
            comment,
        }
    }
}

impl Class {
    pub(super) fn is_relation(&self) -> bool {
        "rvm".contains(self.kind)
    }

    pub(super) fn column_list(&self) -> String {
        Vec::from_iter(self.columns.iter().map(|column| quote_identifier(&column.name))).join(", ")
    }

    /// The oid of a part that has none of its own, such as a default or a CHECK.
    pub(super) fn part_oid(&self, number: usize) -> i64 {
        (1 << 30) + (self.id as i64 * 2048 + number as i64) % (1 << 30)
    }

    pub(super) fn index_definition(&self) -> Option<String> {
        let index = self.index.as_ref()?;
        let unique = if index.uniqueness == Uniqueness::None { "" } else { "UNIQUE " };
        let [name, schema, table] =
            [&self.name, &self.schema, &index.table_name].map(|name| quote_identifier(name));
        Some(format!(
            "CREATE {unique}INDEX {name} ON {schema}.{table} USING btree ({})",
            self.column_list()
        ))
    }
}

impl System {
    pub(super) fn new(scope: &Scope<'_>) -> Result<Self> {
        let fixed =
            [(11, PG_CATALOG), (98, INFORMATION_SCHEMA), (99, control::SCHEMA), (2200, PUBLIC)];
        let objects = &scope.catalog.objects;
        let schemas = objects.objects().filter(|object| {
            object.kind() == ObjectKind::Schema && fixed.iter().all(|own| own.1 != object.name)
        });
        let temporary = objects
            .members(&scope.variables.temporary_schema)
            .next()
            .map(|_| (TEMPORARY_OID, scope.variables.temporary_schema.as_str()));
        let namespaces = fixed
            .into_iter()
            .chain(schemas.map(|schema| (oid_of(schema.id), schema.name.as_str())))
            .chain(temporary);
        let mut system = Self {
            server: scope.server.clone(),
            committed: scope.committed.clone(),
            relations: scope.catalog.clone(),
            variables: scope.variables.clone(),
            limit: scope.limit.clone(),
            namespaces: namespaces.map(|(oid, name)| (oid, name.to_owned())).collect(),
            classes: Vec::new(),
        };
        for object in
            objects.objects().filter(|object| is_relation(object) || object.sequence.is_some())
        {
            if system.namespace(objects.name_of(object).0).is_some() {
                system.add(object)?;
            }
        }
        for (oid, (name, columns)) in (16_000..).step_by(2).zip(control::TABLES.iter().copied()) {
            let fields = build(columns, [])?.schema();
            let columns = fields.fields().iter().map(|field| {
                Ok(Attribute::new(field.name(), Type::from_arrow(field.data_type())?, None))
            });
            let (schema, name, columns) =
                (control::SCHEMA.into(), name.into(), columns.collect::<Result<_>>()?);
            system.classes.push(Class {
                oid,
                schema,
                name,
                kind: 'v',
                is_live: true,
                columns,
                ..Class::default()
            });
        }
        Ok(system)
    }

    fn add(&mut self, object: &CatalogObject) -> Result<()> {
        let (relations, stored) =
            (self.relations.clone(), self.relations.stored(object.id).cloned());
        let named = |object: &CatalogObject| {
            let ((schema, name), is_live) =
                (relations.objects.name_of(object), object.state() == ObjectState::Live);
            Class {
                id: object.id,
                oid: oid_of(object.id),
                schema: schema.into(),
                name: name.into(),
                is_live,
                ..Class::default()
            }
        };
        let kind = match object.kind() {
            ObjectKind::View => 'v',
            ObjectKind::MaterializedView => 'm',
            ObjectKind::Sequence => 'S',
            _ => 'r',
        };
        let columns = object
            .columns
            .iter()
            .map(|column| self.attribute(column, stored.as_deref()))
            .collect::<Result<_>>()?;
        let checks = stored.iter().flat_map(|stored| stored.rules.checks.clone()).collect();
        let class = Class { kind, columns, checks, ..named(object) };
        let index = |base: Class, columns: &[usize], table: &Stored, uniqueness| {
            let places = Vec::from_iter(
                columns
                    .iter()
                    .filter_map(|column| table.visible.iter().position(|own| own == column)),
            );
            let index = Index {
                table: class.oid,
                table_name: class.name.clone(),
                numbers: places.iter().map(|at| at + 1).collect(),
                uniqueness,
            };
            Class {
                kind: 'i',
                columns: places.iter().map(|at| class.columns[*at].clone()).collect(),
                index: Some(index),
                ..base
            }
        };
        let mut indexes = Vec::new();
        if let Some(table) = stored.as_ref().filter(|_| kind == 'r') {
            let key = Class { oid: class.oid + 1, name: table.key_name(), ..named(object) };
            indexes.extend(
                table
                    .primary_key()
                    .map(|columns| index(key, columns, table, Uniqueness::PrimaryKey)),
            );
            for other in relations
                .objects
                .indexes_of(object.id)
                .filter(|other| !noetl_catalog::is_hidden(other))
            {
                let entries = relations.stored(other.id);
                indexes.extend(entries.map(|own| {
                    index(named(other), &table.columns_of(own), table, own.relation.uniqueness())
                }));
            }
        }
        self.classes.extend([class].into_iter().chain(indexes));
        Ok(())
    }

    fn attribute(&self, column: &ObjectColumn, stored: Option<&Stored>) -> Result<Attribute> {
        let plain = |declared| {
            Ok(Attribute {
                comment: column.comment.clone(),
                ..Attribute::new(&column.name, column.r#type.parse()?, declared)
            })
        };
        let Some((stored, place)) =
            stored.and_then(|stored| Some((stored, stored.find_column(&column.name)?)))
        else {
            return plain(None);
        };
        let numbered = stored.rules.sequences.get(&(place as u32));
        let default = match numbered {
            Some(own) => self.catalog().get(own.sequence).filter(|_| own.identity.is_empty()).map(
                |sequence| {
                    format!(
                        "nextval({}::regclass)",
                        noetl_expr::quote_literal(&self.shown_name(sequence))
                    )
                },
            ),
            None => stored.default_of(place),
        };
        let (identity, sequence) = (
            numbered.map(|own| own.identity.clone()).unwrap_or_default(),
            numbered.map(|own| own.sequence),
        );
        let declared = stored.rules.declared_types.get(&(place as u32)).map(String::as_str);
        Ok(Attribute {
            not_null: stored.refuses_null(place),
            default,
            identity,
            sequence,
            ..plain(declared)?
        })
    }

    pub(super) fn catalog(&self) -> &Catalog {
        &self.relations.objects
    }

    pub(super) fn object(&self, oid: i64) -> Option<&CatalogObject> {
        match oid {
            2200 => self.catalog().schema(PUBLIC),
            _ => self.catalog().get(
                u64::try_from(oid - FIRST_USER_OID).ok().filter(|offset| offset % 2 == 0)? / 2,
            ),
        }
    }

    pub(super) fn class(&self, oid: i64) -> Option<&Class> {
        self.classes.iter().find(|class| class.oid == oid)
    }

    pub(super) fn namespace(&self, name: &str) -> Option<i64> {
        self.namespaces.iter().find(|own| own.1 == name).map(|own| own.0)
    }

    /// The administrator is no role, and goes by any name that no role has.
    pub(super) fn administrator(&self) -> &str {
        if self.variables.login_role.is_empty() { &self.variables.user } else { DEFAULT_OWNER }
    }

    pub(super) fn roles(&self) -> impl Iterator<Item = (&CatalogObject, &noetl_pb::Role)> {
        self.catalog().objects().filter_map(|object| Some((object, object.role.as_ref()?)))
    }

    pub(super) fn role_oid(&self, name: &str) -> i64 {
        self.catalog()
            .in_schema(noetl_catalog::ROLES, name)
            .map_or(ADMINISTRATOR_OID, |role| oid_of(role.id))
    }

    pub(super) fn owner(&self, id: u64) -> &str {
        let owner = self.catalog().get(id).map(|object| self.catalog().owner(object));
        owner.filter(|owner| !owner.is_empty()).unwrap_or(self.administrator())
    }

    /// An object's grants as `aclitem`s, which are NULL until there is one.
    pub(super) fn acl(&self, object: Option<&CatalogObject>) -> String {
        let Some(object) = object.filter(|object| !object.grants.is_empty()) else {
            return or_null(None::<&str>);
        };
        let letters = [
            ("INSERT", 'a'),
            ("SELECT", 'r'),
            ("UPDATE", 'w'),
            ("DELETE", 'd'),
            ("TRUNCATE", 'D'),
            ("USAGE", 'U'),
            ("CREATE", 'C'),
        ];
        let owner = quote_identifier(self.owner(object.id));
        let item = |role: &str| {
            let has = |privilege: &str| {
                object.grants.iter().any(|grant| grant.role == role && grant.privilege == privilege)
            };
            let letters: String =
                letters.iter().filter(|own| has(own.0)).map(|own| own.1).collect();
            format!(
                "{}={letters}/{owner}",
                if role == noetl_catalog::EVERYONE { "".into() } else { quote_identifier(role) }
            )
        };
        let all = match object.kind() {
            ObjectKind::Schema => "UC",
            ObjectKind::Sequence => "rwU",
            _ => "arwdDxt",
        };
        let roles = std::collections::BTreeSet::from_iter(
            object.grants.iter().map(|grant| grant.role.as_str()),
        );
        array([format!("{owner}={all}/{owner}")].into_iter().chain(roles.into_iter().map(item)))
    }

    /// Whether its bare name means it.
    pub(super) fn is_visible(&self, object: &CatalogObject) -> bool {
        let (name, path) = (
            noetl_catalog::Name { schema: None, relation: self.catalog().name_of(object).1 },
            &self.variables.search_path,
        );
        let found = match is_relation(object) {
            true => self.catalog().resolve(name, path).ok().flatten(),
            false => self.catalog().find(name, path, |_| true),
        };
        found.is_some_and(|found| found.id == object.id)
    }

    /// Its name, with its schema if it needs that.
    pub(super) fn shown_name(&self, object: &CatalogObject) -> String {
        let (schema, name) = self.catalog().name_of(object);
        let name = quote_identifier(name.trim_end_matches("()"));
        if self.is_visible(object) {
            name.into()
        } else {
            format!("{}.{name}", quote_identifier(schema))
        }
    }

    /// A view's query, with the present names of what has been renamed.
    pub(super) fn definition(&self, view: &CatalogObject) -> String {
        let renamed = |binding: &noetl_pb::Binding| {
            let (schema, name) = self.catalog().name_of(self.catalog().get(binding.object)?);
            let is_same =
                name == binding.name && ["", schema, "pg_temp"].contains(&binding.schema.as_str());
            (!is_same).then(|| format!("{}.{}", quote_identifier(schema), quote_identifier(name)))
        };
        let tokens = noetl_plan::tokenize(&view.query)
            .ok()
            .filter(|_| view.bindings.iter().any(|name| renamed(name).is_some()));
        let Some(tokens) = tokens else { return view.query.clone() };
        let (mut text, mut path, mut start) = (String::new(), Vec::new(), 0);
        for token in tokens.iter().map(|token| &token.token).chain([&Token::EOF]) {
            if !matches!(token, Token::Word(_) | Token::Period) {
                let is_it = |name: &&noetl_pb::Binding| {
                    path.last() == Some(&name.name)
                        && path.iter().rev().nth(1).map_or("", String::as_str) == name.schema
                };
                if let Some(name) = view.bindings.iter().find(is_it).and_then(renamed) {
                    text.replace_range(start.., &name);
                }
                path.clear();
            }
            match token {
                Token::EOF => {}
                Token::SingleQuotedString(value) => text += &noetl_expr::quote_literal(value),
                other => text += &other.to_string(),
            }
            match token {
                Token::Word(word) => path.push(if word.quote_style.is_some() {
                    word.value.clone()
                } else {
                    word.value.to_ascii_lowercase()
                }),
                Token::Period => {}
                _ => start = text.len(),
            }
        }
        text
    }

    pub(super) fn constraints(&self) -> Vec<Constraint<'_>> {
        let mut all = Vec::new();
        for class in &self.classes {
            let words = class.index.as_ref().and_then(|index| match index.uniqueness {
                Uniqueness::PrimaryKey => Some(('p', "PRIMARY KEY")),
                Uniqueness::Constraint => Some(('u', "UNIQUE")),
                _ => None,
            });
            let keyed = |(kind, words)| Constraint {
                oid: class.oid,
                name: &class.name,
                kind,
                class,
                definition: format!("{words} ({})", class.column_list()),
            };
            all.extend(words.map(keyed));
            for (number, (name, condition)) in (1700..).zip(&class.checks) {
                all.push(Constraint {
                    oid: class.part_oid(number),
                    name,
                    kind: 'c',
                    class,
                    definition: format!("CHECK (({condition}))"),
                });
            }
        }
        all
    }

    /// About how many bytes and rows an object stores.
    pub(super) fn size(&self, id: u64) -> (u64, u64) {
        let reader = self
            .relations
            .stored(id)
            .and_then(|stored| stored.reader(&self.committed).ok().flatten());
        reader.map_or((0, 0), |reader| (reader.estimated_bytes(), reader.estimated_rows()))
    }

    pub(super) fn is_temporary(&self, class: &Class) -> bool {
        class.schema.starts_with(TEMPORARY)
    }
}

impl Constraint<'_> {
    pub(super) fn table(&self) -> (i64, &str) {
        self.class
            .index
            .as_ref()
            .map_or((self.class.oid, &self.class.name), |index| (index.table, &index.table_name))
    }
}
