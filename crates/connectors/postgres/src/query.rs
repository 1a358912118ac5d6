//! The `query` source: one statement, run in a read-only transaction and streamed.

use std::sync::{Arc, Mutex, PoisonError};

use async_stream::try_stream;
use async_trait::async_trait;
use bytes::Bytes;
use noetl_connect::{Discovered, Environment, Piece, Pieces, Source, Split, Variables};
use noetl_core::{Error, Result};
use noetl_database::rows::Cutter;
use postgres_protocol::message::frontend;

use crate::wire::{Connection, Field, Reader, Target, output_settings};

/// Connections kept for the next pass of a drain, or the next parent of a `for_each`.
const IDLE_CONNECTIONS: usize = 8;

#[derive(Default)]
struct Idle(Mutex<Vec<Connection>>);

impl Idle {
    fn take(&self) -> Option<Connection> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).pop()
    }

    fn keep(&self, connection: Connection) {
        let mut idle = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if idle.len() < IDLE_CONNECTIONS {
            idle.push(connection);
        }
    }
}

pub(crate) struct QuerySource {
    auth: String,
    template: String,
    environment: Environment,
    idle: Arc<Idle>,
}

impl QuerySource {
    pub(crate) fn new(auth: &str, template: &str, environment: &Environment) -> Self {
        let (auth, template) = (auth.to_owned(), template.to_owned());
        Self { auth, template, environment: environment.clone(), idle: Arc::default() }
    }

    /// Starts the transaction and prepares the query. As a prepared statement, it cannot be several.
    async fn prepare(&self, variables: &Variables) -> Result<(Connection, Vec<Field>)> {
        let sql = self.environment.scope(variables).sql(&self.template)?;
        let prepare = async |mut connection: Connection| {
            connection.send_parse("BEGIN READ ONLY", &[])?;
            connection.send_execute(&[])?;
            connection.send_parse(&output_settings(true), &[])?;
            connection.send_execute(&[])?;
            connection.send_parse(&sql, &[])?;
            frontend::describe(b'S', "", &mut connection.output)?;
            match connection.sync().await?.fields {
                fields if fields.is_empty() => Err(Error::failed(
                    "a source's `query` must return rows; use a plain step's `command` to change data",
                )),
                fields => Ok((connection, fields)),
            }
        };
        while let Some(connection) = self.idle.take() {
            match prepare(connection).await {
                Err(closed) if closed.is_transient() => {}
                prepared => return prepared,
            }
        }
        prepare(Target::of(&self.auth, &self.environment)?.connect().await?).await
    }
}

#[async_trait]
impl Source for QuerySource {
    async fn discover(&self, variables: &Variables) -> Result<Discovered> {
        Ok(self.prepare(variables).await?.1.iter().map(Field::column).collect::<Vec<_>>().into())
    }

    async fn open(&self, variables: &Variables, _: &Split, _: Option<Bytes>) -> Result<Pieces> {
        let (mut connection, fields) = self.prepare(variables).await?;
        connection.send_execute(&[])?;
        connection.send_parse("ROLLBACK", &[])?;
        connection.send_execute(&[])?;
        frontend::sync(&mut connection.output);
        let (idle, mut cutter) = (self.idle.clone(), Cutter::default());
        describe(&mut cutter, &fields);
        Ok(Box::pin(try_stream! {
            let mut more = true;
            while more {
                more = fill(&mut connection, &mut cutter).await?;
                if !cutter.is_empty() {
                    yield Piece { chunk: cutter.cut()?, offset: Bytes::new() };
                }
            }
            idle.keep(connection);
        }))
    }
}

fn describe(cutter: &mut Cutter, fields: &[Field]) {
    let name = |field: &Field| field.name.clone();
    cutter.columns = fields.iter().map(name).collect();
    cutter.padded = fields.iter().filter(|field| field.is_padded()).map(name).collect();
}

/// Reads rows until a chunk is full, and says whether the server has more to send.
pub(crate) async fn fill(connection: &mut Connection, cutter: &mut Cutter) -> Result<bool> {
    while !cutter.is_full() {
        let message = connection.receive().await?;
        match message.tag {
            b'T' => describe(cutter, &Reader(&message.body).fields()?),
            b'D' => cutter.push_data_row(&message.body),
            b'Z' => return Ok(false),
            _ => {}
        }
    }
    Ok(true)
}
