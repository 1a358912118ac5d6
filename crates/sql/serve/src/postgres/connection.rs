//! One session's message loop, with the simple protocol and COPY.

use std::pin::pin;

use noetl_core::{Error, Result};
use pgwire::messages::{
    copy::CopyInResponse,
    response::{CommandComplete, EmptyQueryResponse, ReadyForQuery, TransactionStatus},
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
};

pub(super) struct Connection {
    pub wire: Wire,
    pub session: Session,
    pub prepared: Prepared,
    registration: Registration,
}

/// A statement that has run, as far as it can before its rows are asked for.
pub(super) enum Started {
    Rows(Rows),
    Done(String),
}

impl Connection {
    pub(super) fn new(wire: Wire, session: Session, registration: Registration) -> Self {
        registration.set_cancel_token(session.cancel.clone());
        Self { wire, session, prepared: Prepared::default(), registration }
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
                b'P' => self.parse(body),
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
            if let Err(error) = &result {
                self.wire.error(error)?;
            }
            let ends_cycle = matches!(kind, b'Q' | b'S');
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
        let limit = self.session.variables.idle_timeout;
        let Some(limit) =
            limit.filter(|_| self.session.in_transaction() || self.prepared.has_portals())
        else {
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
        self.session.end_request();
        let mut status = TransactionStatus::Transaction;
        if !self.session.in_transaction() {
            self.prepared.close_portals();
            status = TransactionStatus::Idle;
        }
        self.wire.send(ReadyForQuery::new(status))
    }

    async fn simple_query(&mut self, mut body: Body) -> Result<()> {
        let (text, pool) = (body.string()?, self.session.server.runtime.memory_pool.clone());
        drop(body);
        let mut statements = sql::parse(&text, &pool)?.peekable();
        if statements.peek().is_none() {
            return self.wire.send(EmptyQueryResponse::new());
        }
        for statement in statements {
            let tag = match self.start(&statement?, &[]).await? {
                Started::Done(tag) => tag,
                Started::Rows(mut rows) => {
                    let text = Formats::default();
                    self.wire.describe(Some(&rows.columns), &text)?;
                    let sent = self.wire.rows(&mut rows, &text, usize::MAX).await?;
                    rows.tag(sent)
                }
            };
            self.wire.send(CommandComplete::new(tag))?;
            if self.wire.is_full() {
                self.wire.flush().await?;
            }
        }
        Ok(())
    }

    pub(super) async fn start(
        &mut self,
        statement: &Statement,
        parameters: &[Parameter],
    ) -> Result<Started> {
        match &statement.kind {
            Kind::SessionCommand(SessionCommand::Deallocate(Some(name))) => {
                self.prepared.deallocate(name)?
            }
            Kind::SessionCommand(SessionCommand::Deallocate(None) | SessionCommand::DiscardAll) => {
                self.prepared = Prepared::default();
            }
            _ => {}
        }
        let mut outcome = self.execute_statement(statement, parameters).await;
        for warning in self.session.warnings.drain(..) {
            self.wire.warning(&warning)?;
        }
        for notice in self.session.notices.drain(..) {
            self.wire.notice(&notice)?;
        }
        loop {
            return Ok(match outcome? {
                Outcome::Rows(rows) => Started::Rows(rows),
                Outcome::Done(tag) => Started::Done(tag),
                Outcome::CopyOut(rows, format) => {
                    Started::Done(self.wire.copy_out(rows, &format).await?)
                }
                Outcome::CopyIn(copy) => {
                    outcome = Box::pin(self.copy_in(*copy)).await;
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
        self.wire.send(CopyInResponse::new(0, copy.width() as i16, vec![0; copy.width()]))?;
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
