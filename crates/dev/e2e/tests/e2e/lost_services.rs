//! NATS and PostgreSQL lose what NoETL made in them, while it runs.

use async_nats::jetstream;
use noetl_testkit::{Nats, Noetl, Postgres, wait_until};

const STREAMS: [&str; 2] = ["KV_noetl_result_store", "NOETL_EVENTS"];
const PLAYBOOK: &str = "- {step: file, kind: source, tool: {kind: file, path: rows.csv}}
- {step: rows, kind: table, upstream: file}";

/// Stores a result in the tier and reads it back, and runs a playbook, which makes history.
fn use_services(noetl: &Noetl, tier: &str) -> String {
    noetl.write("rows.csv", "id\n1\n");
    noetl.write("p.yaml", PLAYBOOK);
    noetl.cli(&["run", "p.yaml"]);
    let envelope = noetl.cli(&["store", "put", "rows.csv", "--tier", tier]);
    let envelope: serde_json::Value = serde_json::from_str(&envelope).unwrap();
    assert_eq!(envelope["store"], tier);
    let reference = envelope["ref"].as_str().unwrap();
    assert_eq!(noetl.cli(&["store", "get", reference]), "id\n1\n");
    reference.to_owned()
}

#[test]
fn nats_streams_are_created_again_and_follow_the_settings() {
    let nats = Nats::start();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let context =
        runtime.block_on(async { jetstream::new(async_nats::connect(nats.url()).await.unwrap()) });
    let wait_for_streams = |max_bytes: i64| {
        for name in STREAMS {
            wait_until(name, || {
                runtime.block_on(context.get_stream(name)).is_ok_and(|stream| {
                    let info = stream.cached_info();
                    info.state.messages > 0 && info.config.max_bytes == max_bytes
                })
            });
        }
    };
    let mut noetl = Noetl::new().with(nats.env());
    let mut server = noetl.serve();
    noetl.set("NOETL_SERVER", &server.address);
    use_services(&noetl, "kv");
    wait_for_streams(-1);

    noetl.set("NOETL_NATS_MAX_BYTES", 5_000_000).set("NOETL_NATS_REPLICAS", 1);
    noetl.restart(&mut server);
    let lost = use_services(&noetl, "kv");
    wait_for_streams(5_000_000);

    for name in STREAMS {
        runtime.block_on(context.delete_stream(name)).unwrap();
    }
    use_services(&noetl, "kv");
    wait_for_streams(5_000_000);
    noetl.fails(1, &["store", "get", &lost]);
    noetl.cli(&["store", "rm", &lost]);

    noetl.set("NOETL_NATS_REPLICAS", 3);
    runtime.block_on(context.delete_stream(STREAMS[0])).unwrap();
    noetl.restart(&mut server);
    let error = noetl.fails(1, &["store", "put", "rows.csv", "--tier", "kv"]);
    assert!(error.contains("replicas"), "one server cannot hold three: {error}");
}

#[test]
fn postgres_tables_are_created_again() {
    let postgres = Postgres::start();
    let mut noetl = Noetl::new();
    noetl.set("NOETL_POSTGRES_URL", postgres.url());
    let server = noetl.serve();
    noetl.set("NOETL_SERVER", &server.address);
    for execution in 1..=2 {
        use_services(&noetl, "db");
        let ended = format!(
            "SELECT count(*) FROM noetl.execution WHERE execution_id = {execution} AND ended_at IS NOT NULL"
        );
        wait_until("the history", || postgres.try_psql(&ended).is_ok_and(|count| count == "1"));
        wait_until("the drop", || postgres.try_psql("DROP SCHEMA noetl CASCADE").is_ok());
    }
}
