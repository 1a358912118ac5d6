//! One session's message loop, with the simple protocol and COPY.

use std::pin::pin;

use noetl_core::{Error, Result};
use pgwire::messages::{
    copy::CopyInResponse,
    response::{CommandComplete, EmptyQueryResponse, ReadyForQuery, TransactionStatus},
    startup::ParameterStatus,
};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::{
    Registration,
    extended::Prepared,
    output::Formats,
    wire::{Body, Wire, protocol_violation},
};
use crate::{
    copy::CopyIn,
    query::Rows,
    session::{Outcome, Session},
    sql::{self, Kind, Parameter, SessionCommand, Statement},
    variables::REPORTED,
};

pub(super) struct Connection {
    pub wire: Wire,
    pub session: Session,
    pub prepared: Prepared,
    /// The place in its statement of the error that is about to be sent.
    pub error_position: Option<usize>,
    registration: Registration,
    /// What the client was last told of each of the [`REPORTED`] settings.
    reported: [Option<String>; REPORTED.len()],
    /// Whether one of those may have changed since.
    must_report: bool,
}

/// A statement that has run, as far as it can before its rows are asked for.
pub(super) enum Started {
    Rows(Rows),
    Done(String),
}

impl Connection {
    pub(super) fn new(wire: Wire, session: Session, registration: Registration) -> Self {
        registration.set_cancel_token(session.cancel.clone());
        Self {
            wire,
            session,
            prepared: Prepared::default(),
            error_position: None,
            registration,
            reported: Default::default(),
            must_report: true,
        }
    }

    pub(super) async fn run(mut self) -> Result<()> {
        self.ready()?;
        // After an error in the extended protocol, everything up to the next Sync is skipped.
        let mut skipping = false;
        loop {
            let (kind, body) = self.next_message().await?;
            if self.session.cancel.is_cancelled() {
                self.session.cancel = CancellationToken::new();
                self.registration.set_cancel_token(self.session.cancel.clone());
            }
            let result = match kind {
                b'X' => return self.wire.flush().await,
                b'S' => Ok(()),
                _ if skipping => continue,
                b'Q' => self.simple_query(body).await,
                b'P' => self.parse(body).await,
                b'B' => self.bind(body).await,
                b'D' => self.describe(body).await,
                b'E' => self.execute(body).await,
                b'C' => self.close(body),
                b'H' => self.wire.flush().await,
                // Data that the client sent before it learned that its COPY had failed.
                b'd' | b'c' | b'f' => continue,
                _ => {
                    let error = protocol_violation(&format!("message type {:?}", char::from(kind)));
                    return Err(self.wire.fatal(error).await);
                }
            };
            let ends_cycle = matches!(kind, b'Q' | b'S');
            if result.is_err() {
                Box::pin(self.session.fail()).await;
            }
            self.must_report |= self.session.transaction.is_some()
                || !self.session.variables.effects.lock().settings.is_empty();
            let result =
                if ends_cycle { result.and(self.session.end_request().await) } else { result };
            if let Err(error) = &result {
                self.wire.error(error, self.error_position.take())?;
            }
            skipping = result.is_err() && !ends_cycle;
            if ends_cycle {
                self.ready()?;
            }
            if self.wire.is_full() {
                self.wire.flush().await?;
            }
        }
    }

    async fn next_message(&mut self) -> Result<(u8, Body)> {
        let limit = self.session.variables.idle_timeout.filter(|_| !self.wire.has_message());
        let Some(limit) = limit.filter(|_| {
            self.session.transaction.is_some()
                || self.prepared.has_portals()
                || self.session.cursors.is_any_open()
        }) else {
            return self.wire.read().await;
        };
        self.wire.flush().await?;
        if let Ok(message) = timeout(limit, self.wire.read()).await {
            return message;
        }
        self.prepared.close_portals();
        let error = Error::exhausted("terminating connection due to idle-in-transaction timeout");
        Err(self.wire.fatal(error.with_sqlstate("25P03")).await)
    }

    fn ready(&mut self) -> Result<()> {
        self.session.note_idle();
        if std::mem::take(&mut self.must_report) {
            for (name, told) in REPORTED.into_iter().zip(&mut self.reported) {
                let value = self.session.variables.get(name)?;
                if told.as_ref() != Some(&value) {
                    self.wire
                        .send(ParameterStatus::new(name.into(), told.insert(value).clone()))?;
                }
            }
        }
        let status = match &self.session.transaction {
            Some(own) if own.has_failed => TransactionStatus::Error,
            Some(_) => TransactionStatus::Transaction,
            None => {
                self.prepared.close_portals();
                TransactionStatus::Idle
            }
        };
        self.wire.send(ReadyForQuery::new(status))
    }

    async fn simple_query(&mut self, mut body: Body) -> Result<()> {
        let (text, pool) = (body.string()?, self.session.server.runtime.memory_pool.clone());
        drop(body);
        let mut statements = self.placed(sql::parse(&text, &pool), &text, 0)?.peekable();
        if statements.peek().is_none() {
            return self.wire.send(EmptyQueryResponse::new());
        }
        let mut is_script = false;
        while let Some(statement) = statements.next().transpose()? {
            is_script |= statements.peek().is_some();
            if is_script {
                self.session.begin_implicit();
            }
            let started = self.start(&statement, &[]).await;
            let tag = match self.placed(started, &text, statement.start)? {
                Started::Done(tag) => tag,
                Started::Rows(mut rows) => {
                    let text = Formats::default();
                    self.wire.describe(Some(&rows.columns), &text)?;
                    let sent = self
                        .session
                        .variables
                        .locale
                        .scope(self.wire.rows(&mut rows, &text, usize::MAX))
                        .await?;
                    rows.tag(sent)
                }
            };
            // The last tag tells the client that the whole script has been committed.
            if is_script && statements.peek().is_none() {
                self.session.apply_effects()?;
                self.session.commit_implicit().await?;
            }
            self.wire.send(CommandComplete::new(tag))?;
            if self.wire.is_full() {
                self.wire.flush().await?;
            }
        }
        Ok(())
    }

    /// Notes where in `sql` an error of the statement at byte `start` lies.
    pub(super) fn placed<T>(&mut self, result: Result<T>, sql: &str, start: usize) -> Result<T> {
        result.inspect_err(|error| self.error_position = sql::error_position(sql, start, error))
    }

    pub(super) async fn start(
        &mut self,
        statement: &Statement,
        parameters: &[Parameter],
    ) -> Result<Started> {
        match &statement.kind {
            Kind::SessionCommand(SessionCommand::Deallocate(Some(name)))
                if !self.session.cursors.is_prepared(name) =>
            {
                self.prepared.deallocate(name)?
            }
            Kind::SessionCommand(SessionCommand::Deallocate(None) | SessionCommand::DiscardAll) => {
                self.prepared = Prepared::default();
            }
            _ => {}
        }
        self.must_report |= matches!(statement.kind, Kind::SessionCommand(_))
            || !self.session.variables.effects.lock().settings.is_empty();
        let mut outcome = self.execute_statement(statement, parameters).await;
        let (variables, locale) = (&self.session.variables, self.session.variables.locale);
        for warning in self.session.warnings.drain(..).filter(|_| variables.shows("warning")) {
            self.wire.warning(&warning)?;
        }
        for notice in self.session.notices.drain(..).filter(|_| variables.shows("notice")) {
            self.wire.notice(&notice)?;
        }
        loop {
            return Ok(match outcome? {
                Outcome::Rows(rows) => Started::Rows(rows),
                Outcome::Done(tag) => Started::Done(tag),
                Outcome::CopyOut(rows, format) => {
                    Started::Done(locale.scope(self.wire.copy_out(rows, &format)).await?)
                }
                Outcome::CopyIn(copy) => {
                    outcome = Box::pin(locale.scope(self.copy_in(*copy))).await;
                    continue;
                }
            });
        }
    }

    /// A client that goes away cancels the statement, which then ends as it would for a cancel request.
    async fn execute_statement(
        &mut self,
        statement: &Statement,
        parameters: &[Parameter],
    ) -> Result<Outcome> {
        let mut running = pin!(self.session.execute(statement, parameters));
        tokio::select! {
            biased;
            outcome = &mut running => return outcome,
            _ = self.wire.disconnected(Instant::now()) => self.registration.cancel(),
        }
        running.await
    }

    async fn copy_in(&mut self, mut copy: CopyIn) -> Result<Outcome> {
        self.wire.send(CopyInResponse::new(
            copy.is_binary().into(),
            copy.width() as i16,
            vec![copy.is_binary().into(); copy.width()],
        ))?;
        loop {
            match self.wire.read().await? {
                (b'd', data) => copy.push(&data.0)?,
                (b'c', _) => return self.session.finish_copy(copy).await,
                (b'f', mut reason) => {
                    let message = format!("COPY from stdin failed: {}", reason.string()?);
                    return Err(Error::cancelled(message));
                }
                (b'H' | b'S', _) => {}
                _ => return Err(protocol_violation("a message other than data during COPY")),
            }
        }
    }
}
