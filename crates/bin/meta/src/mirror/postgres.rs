//! Keeps `noetl.execution`, `noetl.command`, `noetl.event` and `noetl.errors` in PostgreSQL.

use std::{collections::BTreeSet, time::Duration};

use noetl_core::{Error, Result};
use serde_json::{Value, json};
use sqlx::{Connection, PgConnection};
use tokio::time::timeout;

use super::{Target, after, payload, timestamp};
use crate::{
    leader::Leader,
    state::{History, Mirrored, State},
};

const TIMEOUT: Duration = Duration::from_secs(30);

/// `CREATE SCHEMA IF NOT EXISTS` would need the right to make one even if it is there.
const CREATE: &str = "
    DO $$ BEGIN IF to_regnamespace('noetl') IS NULL THEN CREATE SCHEMA noetl; END IF; END $$;
    CREATE TABLE IF NOT EXISTS noetl.execution (
        cluster_id text, execution_id bigint, playbook text, status text, started_at timestamptz,
        ended_at timestamptz, error text, PRIMARY KEY (cluster_id, execution_id));
    CREATE TABLE IF NOT EXISTS noetl.command (
        cluster_id text, command_id bigint, execution_id bigint, step text, actor integer,
        worker_id bigint, vnodes text, status text, issued_at timestamptz, ended_at timestamptz,
        PRIMARY KEY (cluster_id, command_id));
    CREATE TABLE IF NOT EXISTS noetl.event (
        cluster_id text, event_id bigint, execution_id bigint, event_type text, step text,
        created_at timestamptz, payload jsonb, PRIMARY KEY (cluster_id, event_id));
    CREATE TABLE IF NOT EXISTS noetl.errors (
        cluster_id text, error_id bigint, execution_id bigint, pipeline text, step text,
        message text, row_text text, epoch bigint, created_at timestamptz,
        PRIMARY KEY (cluster_id, error_id))";

/// One for each of the arrays that `batch` returns.
const WRITES: [&str; 4] = [
    "INSERT INTO noetl.execution SELECT * FROM jsonb_populate_recordset(NULL::noetl.execution, $1)
     ON CONFLICT (cluster_id, execution_id) DO UPDATE
     SET status = excluded.status, ended_at = excluded.ended_at, error = excluded.error",
    "INSERT INTO noetl.command SELECT * FROM jsonb_populate_recordset(NULL::noetl.command, $1)
     ON CONFLICT (cluster_id, command_id) DO UPDATE
     SET status = excluded.status, ended_at = excluded.ended_at",
    "INSERT INTO noetl.event SELECT * FROM jsonb_populate_recordset(NULL::noetl.event, $1)
     ON CONFLICT (cluster_id, event_id) DO NOTHING",
    "INSERT INTO noetl.errors SELECT * FROM jsonb_populate_recordset(NULL::noetl.errors, $1)
     ON CONFLICT (cluster_id, error_id) DO NOTHING",
];

pub(super) struct Tables(PgConnection);

async fn with_timeout<T>(work: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    match timeout(TIMEOUT, work).await {
        // Its message could quote the URL's password.
        Ok(Err(sqlx::Error::Configuration(_))) => {
            Err(Error::invalid("NOETL_POSTGRES_URL is not a PostgreSQL URL"))
        }
        Ok(result) => result.map_err(Error::unavailable),
        Err(_) => Err(Error::unavailable("no answer")),
    }
}

impl Target for Tables {
    const NAME: &str = "PostgreSQL";

    fn is_behind(history: &History) -> bool {
        after(&history.events, history.mirrored.postgres_event).next().is_some()
            || after(&history.errors, history.mirrored.postgres_error).next().is_some()
    }

    async fn connect(leader: &Leader) -> Result<Self> {
        let url = leader.node.settings.postgres_url.as_ref().map_or("", |url| url.expose());
        let connect = async {
            // A pooler refuses this start-up parameter.
            PgConnection::connect_with(
                &url.parse::<sqlx::postgres::PgConnectOptions>()?.extra_float_digits(None),
            )
            .await
        };
        let mut connection = with_timeout(connect).await?;
        with_timeout(sqlx::Executor::execute(&mut connection, sqlx::raw_sql(CREATE))).await?;
        Ok(Self(connection))
    }

    async fn copy(&mut self, leader: &Leader) -> Result<Mirrored> {
        let (tables, reached) = batch(&leader.state());
        // Unnamed statements in a transaction stay on one of a pooler's connections.
        let mut transaction = with_timeout(self.0.begin()).await?;
        for (write, mut rows) in WRITES.into_iter().zip(tables) {
            remove_nul(&mut rows);
            with_timeout(
                sqlx::query(write).bind(rows).persistent(false).execute(&mut *transaction),
            )
            .await?;
        }
        with_timeout(transaction.commit()).await?;
        Ok(reached)
    }
}

/// The next events and errors, with the executions and commands that the events are about.
fn batch(state: &State) -> ([Value; 4], Mirrored) {
    let (cluster, history) = (&state.cluster_id, &state.history);
    let events = after(&history.events, history.mirrored.postgres_event);
    let errors = after(&history.errors, history.mirrored.postgres_error);
    let reached = Mirrored {
        postgres_event: events.clone().last().map_or(0, |(id, _)| *id),
        postgres_error: errors.clone().last().map_or(0, |(id, _)| *id),
        ..Mirrored::default()
    };
    let touched: BTreeSet<_> = events.clone().map(|(_, event)| event.execution).collect();
    let executions = touched.iter().filter_map(|id| state.executions.get(id)).map(|record| {
        let execution = &record.execution;
        json!({
            "cluster_id": cluster, "execution_id": execution.id, "playbook": execution.playbook,
            "status": execution.status().word(), "started_at": timestamp(execution.started_micros),
            "ended_at": execution.ended_micros.and_then(timestamp),
            "error": execution.failure.as_ref().map(|failure| &failure.message),
        })
    });
    let commands = history.commands.values().filter(|c| touched.contains(&c.execution)).map(|c| {
        json!({
            "cluster_id": cluster, "command_id": c.id, "execution_id": c.execution, "step": c.step,
            "actor": c.actor, "worker_id": c.worker, "vnodes": c.vnodes, "status": c.status,
            "issued_at": timestamp(c.issued_micros), "ended_at": c.ended_micros.and_then(timestamp),
        })
    });
    let events = events.map(|(id, event)| {
        json!({
            "cluster_id": cluster, "event_id": id, "execution_id": event.execution,
            "event_type": event.r#type, "step": event.step,
            "created_at": timestamp(event.at_micros), "payload": payload(&event.payload_json),
        })
    });
    let errors = errors.map(|(id, error)| {
        json!({
            "cluster_id": cluster, "error_id": id, "execution_id": error.execution,
            "pipeline": error.pipeline, "step": error.step, "message": error.message,
            "row_text": error.row, "epoch": error.epoch, "created_at": timestamp(error.at_micros),
        })
    });
    ([executions.collect(), commands.collect(), events.collect(), errors.collect()], reached)
}

/// A bad row may hold a NUL, which PostgreSQL would refuse for ever.
fn remove_nul(value: &mut Value) {
    match value {
        Value::String(text) => text.retain(|c| c != '\0'),
        Value::Array(items) => items.iter_mut().for_each(remove_nul),
        Value::Object(fields) => fields.values_mut().for_each(remove_nul),
        _ => {}
    }
}
