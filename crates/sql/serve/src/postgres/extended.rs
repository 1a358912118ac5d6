//! The extended protocol: prepared statements and portals.
//!
//! A prepared statement is kept parsed, and is planned with each set of parameters.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use noetl_core::{Context, Error, Result};
use noetl_net::MAX_MESSAGE_BYTES;
use noetl_types::{ColumnBuilder, ColumnWriter, Type};
use pgwire::messages::{
    data::ParameterDescription,
    extendedquery::{BindComplete, CloseComplete, ParseComplete, PortalSuspended},
    response::{CommandComplete, EmptyQueryResponse},
};

use super::{
    connection::{Connection, Started},
    output::{Formats, OID_OID},
    wire::{Body, protocol_violation},
};
use crate::{
    query::Output,
    session::Description,
    sql::{self, Parameter, Statement},
};

const MAX_STATEMENTS: usize = 10_000;
const MAX_PORTALS: usize = 100;

const JSON_OID: u32 = 114;

#[derive(Default)]
pub(super) struct Prepared {
    statements: HashMap<String, Arc<Parsed>>,
    text_bytes: usize,
    portals: HashMap<String, Portal>,
}

struct Parsed {
    /// `None` for an empty one.
    statement: Option<Statement>,
    /// One for each parameter; 0 where the client gave none.
    oids: Vec<u32>,
    declared: Vec<Option<Type>>,
    description: OnceLock<Description>,
    /// The columns that the client was first told of. It may not ask again.
    columns: OnceLock<Vec<Output>>,
}

impl Parsed {
    fn text_bytes(&self) -> usize {
        self.statement.as_ref().map_or(0, |statement| statement.text.len())
    }
}

struct Portal {
    parsed: Arc<Parsed>,
    parameters: Vec<Parameter>,
    formats: Formats,
    started: Option<Started>,
    suspended: bool,
}

impl Prepared {
    pub(super) fn has_portals(&self) -> bool {
        !self.portals.is_empty()
    }

    pub(super) fn close_portals(&mut self) {
        self.portals.clear();
    }

    pub(super) fn deallocate(&mut self, name: &str) -> Result<()> {
        self.statement(name)?;
        self.remove(name);
        Ok(())
    }

    fn remove(&mut self, name: &str) {
        self.text_bytes -= self.statements.remove(name).map_or(0, |parsed| parsed.text_bytes());
    }

    fn statement(&self, name: &str) -> Result<Arc<Parsed>> {
        self.statements.get(name).cloned().ok_or_else(|| {
            let message = format!("prepared statement \"{name}\" does not exist");
            Error::invalid(message).with_sqlstate("26000")
        })
    }

    fn take_portal(&mut self, name: &str) -> Result<Portal> {
        self.portals.remove(name).ok_or_else(|| {
            Error::invalid(format!("portal \"{name}\" does not exist")).with_sqlstate("34000")
        })
    }
}

impl Connection {
    pub(super) async fn parse(&mut self, mut body: Body) -> Result<()> {
        let (name, text) = (body.string()?, body.string()?);
        let mut oids = body.list(|body| Ok(body.int()? as u32))?;
        let prepared = &mut self.prepared;
        if name.is_empty() {
            prepared.remove(&name);
        } else if prepared.statements.contains_key(&name) {
            let message = format!("prepared statement \"{name}\" already exists");
            return Err(Error::invalid(message).with_sqlstate("42P05"));
        }
        if prepared.statements.len() >= MAX_STATEMENTS
            || prepared.text_bytes + text.len() > MAX_MESSAGE_BYTES
        {
            let message = format!("a session keeps at most {MAX_STATEMENTS} statements, of 64 MB");
            return Err(Error::exhausted(message).with_sqlstate("54000"));
        }
        let pool = self.session.server.runtime.memory_pool.clone();
        let mut statements = self.placed(sql::parse(&text, &pool), &text, 0)?;
        let statement = statements.next().transpose()?;
        if statements.next().is_some() {
            return Err(sql::syntax_error("a prepared statement cannot hold several statements"));
        }
        oids.resize(statement.as_ref().map_or(0, Statement::parameter_count).max(oids.len()), 0);
        statement.iter().for_each(|statement| statement.declare_oids(&mut oids));
        let declared = |&oid: &u32| Type::from_oid(oid, -1);
        let parsed = Parsed {
            statement,
            declared: oids.iter().map(declared).collect(),
            oids,
            description: OnceLock::new(),
            columns: OnceLock::new(),
        };
        // One that is kept for later should fail now. Other errors may rest on its parameters' values.
        if !name.is_empty()
            && let Err(error) = self.description(&parsed).await
        {
            if error.sqlstate() == Some("42P01") {
                return Err(error);
            }
            self.error_position = None;
        }
        self.prepared.text_bytes += parsed.text_bytes();
        self.prepared.statements.insert(name, Arc::new(parsed));
        self.wire.send(ParseComplete::new())
    }

    async fn description<'a>(&mut self, parsed: &'a Parsed) -> Result<&'a Description> {
        if let Some(description) = parsed.description.get() {
            return Ok(description);
        }
        let description = match &parsed.statement {
            Some(statement) => self.describe_statement(statement, &parsed.declared).await?,
            None => Description { parameters: parsed.declared.clone(), columns: None },
        };
        if let Some(columns) = &description.columns {
            parsed.columns.get_or_init(|| columns.clone());
        }
        Ok(parsed.description.get_or_init(|| description))
    }

    async fn describe_statement(
        &mut self,
        statement: &Statement,
        declared: &[Option<Type>],
    ) -> Result<Description> {
        let described = Box::pin(
            self.session.variables.locale.scope(self.session.describe(statement, declared)),
        )
        .await;
        self.placed(described, &statement.text, 0).inspect_err(|_| self.shift_position(statement))
    }

    /// A prepared statement is kept without the comments and spaces before it.
    fn shift_position(&mut self, statement: &Statement) {
        self.error_position = self.error_position.map(|position| position + statement.start);
    }

    pub(super) async fn bind(&mut self, mut body: Body) -> Result<()> {
        let (name, parsed) = (body.string()?, self.prepared.statement(&body.string()?)?);
        let (formats, values) = (Formats(body.list(Body::short)?), body.list(Body::value)?);
        let result_formats = Formats(body.list(Body::short)?);
        formats.check(values.len())?;
        if values.len() != parsed.oids.len() {
            let (given, wanted) = (values.len(), parsed.oids.len());
            return Err(protocol_violation(&format!("{given} parameters are bound, for {wanted}")));
        }
        if !name.is_empty() && self.prepared.portals.contains_key(&name) {
            return Err(
                Error::invalid(format!("portal \"{name}\" already exists")).with_sqlstate("42P03")
            );
        }
        if self.prepared.portals.len() >= MAX_PORTALS && !self.prepared.portals.contains_key(&name)
        {
            let message = format!("a session keeps at most {MAX_PORTALS} portals");
            return Err(Error::exhausted(message).with_sqlstate("54000"));
        }
        let open = |(i, value): (usize, &Option<Bytes>)| {
            value.is_some() && formats.is_binary(i) && parsed.declared[i].is_none()
        };
        if values.iter().enumerate().any(open) {
            self.description(&parsed).await?;
        }
        let types = parsed.description.get().map_or(&parsed.declared, |known| &known.parameters);
        let mut parameters = Vec::with_capacity(values.len());
        for (i, (value, sql_type)) in values.iter().zip(types).enumerate() {
            // The binary form of `json` is its text.
            let binary = formats.is_binary(i) && parsed.oids[i] != JSON_OID;
            // Only an oid is a `bigint` of four bytes.
            if binary
                && *sql_type == Some(Type::Int8)
                && parsed.oids[i] != OID_OID
                && value.as_ref().is_some_and(|bytes| bytes.len() != 8)
            {
                return Err(Error::invalid(format!(
                    "parameter ${}: a binary bigint has 8 bytes",
                    i + 1
                ))
                .with_sqlstate("22P03"));
            }
            let text =
                value.as_ref().map(|value| text_of(value, sql_type.as_ref().filter(|_| binary)));
            let text = text.transpose().with_context(|| format!("parameter ${}", i + 1))?;
            parameters.push(Parameter { sql_type: sql_type.clone(), text });
        }
        let portal =
            Portal { parsed, parameters, formats: result_formats, started: None, suspended: false };
        self.prepared.portals.insert(name, portal);
        self.wire.send(BindComplete::new())
    }

    pub(super) async fn describe(&mut self, mut body: Body) -> Result<()> {
        let (what, name) = (body.byte()?, body.string()?);
        if what == b'S' {
            let parsed = self.prepared.statement(&name)?;
            let description = self.description(&parsed).await?;
            let oids = parsed.oids.iter().zip(&description.parameters).map(|pair| match pair {
                (0, inferred) => inferred.as_ref().unwrap_or(&Type::Text).oid(),
                (&declared, _) => declared,
            });
            self.wire.send(ParameterDescription::new(oids.collect()))?;
            return self.wire.describe(description.columns.as_deref(), &Formats::default());
        }
        if let Some(columns) = self.session.cursors.columns(&name) {
            return self.wire.describe(Some(&columns), &Formats::default());
        }
        let mut portal = self.prepared.take_portal(&name)?;
        let parsed = portal.parsed.clone();
        let columns = match &parsed.statement {
            // Starting a query changes nothing, and spares planning it twice.
            Some(statement) if statement.is_query() => {
                self.start_portal(&mut portal, statement).await?;
                parsed.columns.get()
            }
            Some(statement) if statement.may_return_rows() => {
                self.description(&parsed).await?.columns.as_ref()
            }
            _ => None,
        };
        self.wire.describe(columns.map(Vec::as_slice), &portal.formats)?;
        self.prepared.portals.insert(name, portal);
        Ok(())
    }

    async fn start_portal(&mut self, portal: &mut Portal, statement: &Statement) -> Result<()> {
        if portal.started.is_some() {
            return Ok(());
        }
        // All the statements before a Sync are one transaction. One that comes alone needs none.
        if !statement.is_read_only() && !self.wire.is_sync_next() {
            self.session.begin_implicit();
        }
        let started = self.start(statement, &portal.parameters).await;
        let mut started = self
            .placed(started, &statement.text, 0)
            .inspect_err(|_| self.shift_position(statement))?;
        if let Started::Rows(rows) = &mut started {
            let described = portal.parsed.columns.get_or_init(|| rows.columns.clone());
            if *described != rows.columns {
                // The values of parameters may change a type too, and the rows are then cast.
                let mut is_same =
                    described.iter().map(|c| &c.name).eq(rows.columns.iter().map(|c| &c.name));
                let types =
                    |columns: &[Output]| Vec::from_iter(columns.iter().map(|c| c.sql_type.clone()));
                if types(described) != types(&rows.columns) {
                    let now = self
                        .describe_statement(statement, &portal.parsed.declared)
                        .await?
                        .columns
                        .unwrap_or_default();
                    let then =
                        portal.parsed.description.get().and_then(|known| known.columns.as_ref());
                    is_same &= then.map_or(types(&now) != types(&rows.columns), |then| {
                        types(then) == types(&now)
                    });
                }
                if !is_same {
                    return Err(Error::invalid("cached plan must not change result type")
                        .with_sqlstate("0A000"));
                }
                rows.columns.clone_from(described);
            }
        }
        portal.started = Some(started);
        Ok(())
    }

    pub(super) async fn execute(&mut self, mut body: Body) -> Result<()> {
        let name = body.string()?;
        let max_rows = usize::try_from(body.int()?)
            .ok()
            .filter(|&max_rows| max_rows > 0)
            .unwrap_or(usize::MAX);
        let mut portal = self.prepared.take_portal(&name)?;
        let parsed = portal.parsed.clone();
        if let Some(statement) = &parsed.statement {
            self.start_portal(&mut portal, statement).await?;
        }
        match &mut portal.started {
            None => self.wire.send(EmptyQueryResponse::new())?,
            Some(Started::Done(tag)) => self.wire.send(CommandComplete::new(tag.clone()))?,
            Some(Started::Rows(rows)) => {
                if portal.suspended {
                    rows.limit = Some(self.session.limit());
                }
                let sent = self
                    .session
                    .variables
                    .locale
                    .scope(self.wire.rows(rows, &portal.formats, max_rows))
                    .await?;
                portal.suspended = sent == max_rows;
                if portal.suspended {
                    self.wire.send(PortalSuspended::new())?;
                } else {
                    self.wire.send(CommandComplete::new(rows.tag(sent)))?;
                    // Lets go of the version that the query read.
                    portal.started = Some(Started::Done(rows.tag(0)));
                }
            }
        }
        self.prepared.portals.insert(name, portal);
        Ok(())
    }

    pub(super) fn close(&mut self, mut body: Body) -> Result<()> {
        match (body.byte()?, body.string()?) {
            (b'S', name) => self.prepared.remove(&name),
            (_, name) => drop(self.prepared.portals.remove(&name)),
        }
        self.wire.send(CloseComplete::new())
    }
}

/// A parameter's text, from its text or from the binary form of a type.
fn text_of(value: &[u8], binary: Option<&Type>) -> Result<String> {
    let Some(sql_type) = binary else { return sql::utf8(value).map(Into::into) };
    let mut builder = ColumnBuilder::new(sql_type, 1);
    builder.push_binary(value)?;
    Ok(ColumnWriter::new(&builder.finish())?.string(0).unwrap_or_default())
}
