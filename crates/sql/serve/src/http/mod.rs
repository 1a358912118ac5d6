//! The HTTP front: `POST /api/sql`.

mod sessions;

use std::{sync::Arc, time::Instant};

use axum::{
    body::Bytes,
    extract::{Extension, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use datafusion::execution::memory_pool::MemoryReservation;
use noetl_core::{Error, ErrorKind, Result};
use noetl_net::{Caller, MAX_MESSAGE_BYTES};
use noetl_types::Type;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

pub(crate) use self::sessions::Sessions;
use crate::{
    query::Rows,
    server::{self, ServerState},
    session::{Outcome, Session},
    sql::{self, Parameter},
};

/// An answer of this size is given even when memory is full.
const UNCOUNTED_BYTES: usize = 256 << 10;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct SqlRequest {
    #[serde(alias = "query")]
    sql: String,
    #[serde(default, alias = "params")]
    parameters: Vec<Value>,
    /// Each result is cut off after this many.
    max_rows: Option<usize>,
    /// Send every value as PostgreSQL's text, which loses no digits in JavaScript.
    #[serde(default)]
    text: bool,
    /// A session to run in, or `new`. Without it, the request is a session of its own.
    session: Option<String>,
    /// It must rise with each request of a session.
    number: Option<u64>,
    /// End the session afterwards.
    #[serde(default)]
    close: bool,
}

#[derive(Default)]
struct Answer {
    results: Vec<Vec<u8>>,
    /// The fields beside `results` and `error`.
    fields: serde_json::Map<String, Value>,
    /// Where the error lies in the SQL, in characters from 1.
    position: Option<usize>,
}

impl Answer {
    fn take_messages(&mut self, session: &mut Session) {
        for (name, list) in [("warnings", &mut session.warnings), ("notices", &mut session.notices)]
        {
            list.dedup();
            self.fields
                .extend((!list.is_empty()).then(|| (name.into(), json!(std::mem::take(list)))));
        }
    }

    fn into_response(mut self, error: Option<Error>) -> Response {
        if let Some(error) = &error {
            let mut shown = error_json(error);
            self.position.into_iter().for_each(|position| shown["position"] = position.into());
            self.fields.insert("error".into(), shown);
        }
        let mut body = [b"{\"results\":[", &self.results.join(&b',')[..], b"]"].concat();
        for (name, value) in self.fields {
            body.extend(format!(",\"{name}\":{value}").bytes());
        }
        body.push(b'}');
        let status = error.as_ref().map_or(StatusCode::OK, status);
        (status, [(header::CONTENT_TYPE, "application/json")], body).into_response()
    }
}

/// Answers with a result for each statement that ran, and the error that stopped the rest.
pub(crate) async fn post_sql(
    State(server): State<Arc<ServerState>>,
    Extension(caller): Extension<Caller>,
    body: Bytes,
) -> Response {
    let cancel = CancellationToken::new();
    let _cancel_when_dropped = cancel.clone().drop_guard();
    let answer = server::spawn(async move {
        let mut answer = Answer::default();
        let outcome = serve(server, caller, cancel, &body, &mut answer).await;
        answer.into_response(outcome.err())
    });
    answer.await.unwrap_or_else(|error| error_response(&error.into()))
}

async fn serve(
    server: Arc<ServerState>,
    caller: Caller,
    cancel: CancellationToken,
    body: &[u8],
    answer: &mut Answer,
) -> Result<()> {
    let request = match sql::utf8(body)? {
        json if json.trim_start().starts_with('{') => serde_json::from_str(json)
            .map_err(|error| Error::invalid(format!("the request's body: {error}")))?,
        sql => SqlRequest { sql: sql.to_owned(), ..SqlRequest::default() },
    };
    let id = match request.session.as_deref() {
        None if request.number.is_some() || request.close => {
            return Err(Error::invalid("`number` and `close` need a `session`"));
        }
        None => {
            let mut session = Session::for_request(server, caller);
            session.cancel = cancel;
            let outcome = run(&mut session, &request, answer).await;
            let outcome = session.finish(outcome).await;
            answer.take_messages(&mut session);
            return outcome;
        }
        Some("new") => server.http_sessions.open(&server, &caller)?,
        Some(id) => id.to_owned(),
    };
    let mut kept = server.http_sessions.enter(&id, &caller).await?;
    let mut outcome = kept.refuse_repeat(request.number);
    let session = &mut kept.session;
    if outcome.is_ok() {
        session.cancel = cancel;
        outcome = run(session, &request, answer).await;
        if outcome.is_err() {
            session.fail().await;
        }
        outcome = outcome.and(session.end_request().await);
        session.note_idle();
    }
    answer.take_messages(session);
    let transaction =
        session.transaction.as_ref().map(|own| if own.has_failed { "failed" } else { "open" });
    answer
        .fields
        .extend([("session".into(), json!(id)), ("transaction".into(), json!(transaction))]);
    kept.last_used = Instant::now();
    if request.close {
        server.http_sessions.close(&id);
    }
    outcome
}

pub(crate) fn error_response(error: &Error) -> Response {
    (status(error), axum::Json(json!({"error": error_json(error)}))).into_response()
}

fn error_json(error: &Error) -> Value {
    json!({"message": error.to_string(), "sqlstate": sql::sqlstate(error)})
}

fn status(error: &Error) -> StatusCode {
    match error.kind() {
        ErrorKind::Denied => StatusCode::FORBIDDEN,
        ErrorKind::Conflict => StatusCode::CONFLICT,
        ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        ErrorKind::Corrupt | ErrorKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        _ => StatusCode::BAD_REQUEST,
    }
}

async fn run(session: &mut Session, request: &SqlRequest, answer: &mut Answer) -> Result<()> {
    let parameters: Vec<_> = request.parameters.iter().map(parameter).collect();
    let (text, pool) = (&request.sql, session.server.runtime.memory_pool.clone());
    let statements = sql::parse(text, &pool)
        .inspect_err(|error| answer.position = sql::error_position(text, 0, error))?;
    session.server.catch_up().await;
    let (mut room, memory) = (MAX_MESSAGE_BYTES, session.server.reservation("answer"));
    for statement in statements {
        let statement = statement?;
        let result = async {
            match session.execute(&statement, &parameters).await? {
                Outcome::Rows(rows) => {
                    session.variables.locale.scope(rows_json(rows, request, room, &memory)).await
                }
                Outcome::Done(tag) => Ok(json!({"tag": tag}).to_string().into_bytes()),
                Outcome::CopyIn(_) | Outcome::CopyOut(..) => {
                    Err(sql::unsupported("COPY over HTTP"))
                }
            }
        };
        let result = result.await.inspect_err(|error| {
            let whole = || text[..statement.start].chars().count() + 1;
            answer.position =
                Some(sql::error_position(text, statement.start, error).unwrap_or_else(whole));
        })?;
        room = room.saturating_sub(result.len());
        answer.results.push(result);
    }
    Ok(())
}

/// A string takes its type from its place in the statement.
fn parameter(value: &Value) -> Parameter {
    let (sql_type, text) = match value {
        Value::Null => return Parameter::default(),
        Value::String(text) => (None, text.clone()),
        Value::Bool(_) => (Some(Type::Bool), value.to_string()),
        Value::Number(number) if number.is_i64() => (Some(Type::Int8), value.to_string()),
        Value::Number(_) => (Some(Type::Numeric), value.to_string()),
        Value::Array(_) | Value::Object(_) => (Some(Type::Jsonb), value.to_string()),
    };
    Parameter { sql_type, text: Some(text) }
}

async fn rows_json(
    mut rows: Rows,
    request: &SqlRequest,
    room: usize,
    memory: &MemoryReservation,
) -> Result<Vec<u8>> {
    let columns =
        rows.columns.iter().map(|c| json!({"name": c.name, "type": c.sql_type.to_string()}));
    let mut out = format!("{{\"columns\":{},\"rows\":[", Value::from_iter(columns)).into_bytes();
    let (most, mut sent) = (request.max_rows.unwrap_or(usize::MAX), 0);
    while sent < most
        && let Some(batch) = rows.next(most - sent).await?
    {
        let (writers, before) = (batch.writers()?, out.len());
        for row in 0..batch.rows {
            out.extend(if sent + row == 0 { "[" } else { ",[" }.bytes());
            for (position, writer) in writers.iter().enumerate() {
                if position > 0 {
                    out.push(b',');
                }
                match request.text.then(|| writer.string(row)).flatten() {
                    Some(text) => noetl_types::json::write_string(&text, &mut out),
                    None => writer.json(row, &mut out),
                }
            }
            out.push(b']');
            if out.len() > room {
                let message =
                    "the answer is over 64 MB: set `max_rows`, or use the Postgres protocol";
                return Err(Error::exhausted(message).with_sqlstate("54000"));
            }
        }
        sent += batch.rows;
        if out.len() > UNCOUNTED_BYTES {
            // It is copied once more, into the response.
            memory.try_grow(2 * (out.len() - before)).map_err(crate::query::error)?;
        }
    }
    let truncated = sent == most && rows.next(1).await?.is_some();
    out.extend(format!("],\"truncated\":{truncated},\"tag\":{}}}", json!(rows.tag(sent))).bytes());
    Ok(out)
}
