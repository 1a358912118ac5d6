//! The history's copies in PostgreSQL and JetStream.

use noetl_core::Secret;
use noetl_testkit::{Nats, Postgres};

use super::{
    worker::{FakeWorker, complete},
    *,
};

#[tokio::test(flavor = "multi_thread")]
async fn history_reaches_postgres_and_jetstream_and_an_outage_holds_nothing_up() {
    let (postgres, nats) = (Postgres::start(), Nats::start());
    let single = Single::open(TempDir::new().unwrap(), |options| {
        options.settings.postgres_url = Some(Secret::new(postgres.url()));
        options.settings.nats_url = Some(Secret::new(nats.url()));
        let env = nats.env();
        let value = |name| env.iter().find(|(key, _)| key == name).map(|(_, value)| value.clone());
        options.settings.nats_user = value("NATS_USER");
        options.settings.nats_password = value("NATS_PASSWORD").map(Secret::new);
    });
    let single = single.await;
    let worker = FakeWorker::join(&single.client, "a").await;
    let mut errors =
        vec![RowError { message: "bad".into(), row: "a\0'b".into(), ..Default::default() }];
    worker.script(move |_, _| {
        Some(BarrierReport { errors: std::mem::take(&mut errors), ..complete() })
    });
    let lease = start_execution(&single.client).await;
    let status = || postgres.try_psql("SELECT status FROM noetl.execution").unwrap_or_default();
    eventually("the start is copied", async || status() == "running").await;

    postgres.stop();
    single.client.flush(FlushRequest {}).await.unwrap();
    single.client.cancel(ExecutionRequest { id: lease.execution }).await.unwrap();
    postgres.restart();
    let leader = single.meta.node.leader().unwrap();
    tokio::time::timeout(LIMIT, crate::mirror::caught_up(&leader)).await.unwrap();

    let events = single.client.history(HistoryRequest {}).await.unwrap().events;
    assert_eq!(status(), "cancelled");
    assert_eq!(postgres.psql("SELECT count(*) FROM noetl.event"), events.len().to_string());
    assert_eq!(postgres.psql("SELECT row_text FROM noetl.errors"), "a'b");
    let commands = "SELECT actor, vnodes, status FROM noetl.command WHERE step = 'in' ORDER BY 1";
    assert_eq!(postgres.psql(commands), "0|0-7|cancelled\n1|8-15|cancelled");

    let jetstream =
        async_nats::jetstream::new(noetl_net::connect_nats(&leader.node.settings).await.unwrap());
    let stream = jetstream.get_stream("NOETL_EVENTS").await.unwrap();
    assert_eq!(stream.cached_info().state.messages, events.len() as u64);
    let last = stream.get_last_raw_message_by_subject("noetl.events.execution.cancelled").await;
    let last: serde_json::Value = serde_json::from_slice(&last.unwrap().payload).unwrap();
    assert_eq!(last["execution_id"], lease.execution);
}
