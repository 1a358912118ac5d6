//! What no whole run can bring about at will: a repeated batch, and a writer that has been replaced.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Array, RecordBatch};
use noetl_connect::{Delivery, EpochRange, Mode, Sink, SinkBatch, SinkSetup};
use noetl_core::{Credential, Result, Secret};
use noetl_pb::Column;
use noetl_testkit::Postgres;

use crate::{names::TableName, sink::TableSink, wire::Target};

fn appender(postgres: &Postgres) -> TableSink {
    let setup = SinkSetup {
        columns: vec![Column::new("id", "integer")],
        key: None,
        mode: Mode::Append,
        delivery: Delivery::ExactlyOnce,
        incarnation: "one".to_owned(),
    };
    let target = Target::parse(&Credential::Text(Secret::new(postgres.url()))).unwrap();
    let pop = Some("INSERT INTO pops VALUES (:id)".to_owned());
    TableSink::new(
        Box::new(move || Ok(target.clone())),
        TableName::parse("log").unwrap(),
        setup,
        pop,
        false,
    )
}

/// Writes and pops one row, whose id is the epoch.
async fn deliver(sink: &mut TableSink, epoch: u64) -> Result<()> {
    let ids: ArrayRef = Arc::new(Int32Array::from(vec![epoch as i32]));
    let rows = RecordBatch::try_from_iter([("id", ids)]).unwrap();
    let (range, batch) =
        (EpochRange::new("one", epoch..=epoch), SinkBatch::new(rows.clone(), vec![1]));
    let written = sink.write(&range, Box::pin(futures::stream::iter([Ok(batch)]))).await?;
    sink.commit(&range, vec![written], Some(&rows)).await
}

#[tokio::test]
async fn rows_and_pop_commit_together_and_once() {
    let postgres = Postgres::start();
    postgres.psql("CREATE TABLE pops (id int CHECK (id < 4))");
    let (mut old, mut new) = (appender(&postgres), appender(&postgres));
    tokio::try_join!(deliver(&mut old, 1), deliver(&mut new, 1)).unwrap();
    deliver(&mut new, 3).await.unwrap();
    deliver(&mut new, 3).await.unwrap();
    deliver(&mut old, 2).await.unwrap();

    let refused = deliver(&mut new, 4).await.unwrap_err();
    assert!(
        !refused.is_transient() && refused.message().starts_with("`pop`: row (4)"),
        "{refused}"
    );
    assert_eq!(postgres.psql("TABLE log"), "1|insert|1\n3|insert|3");
    assert_eq!(postgres.psql("TABLE pops"), "1\n3");

    postgres.stop();
    for _ in 0..2 {
        assert!(deliver(&mut old, 5).await.unwrap_err().is_transient());
    }
}

#[tokio::test]
async fn progress_of_an_unknown_version_is_refused_and_left_alone() {
    let postgres = Postgres::start();
    postgres.psql("CREATE TABLE pops (id int)");
    deliver(&mut appender(&postgres), 1).await.unwrap();
    postgres.psql("UPDATE noetl_sink_progress SET version = 2");

    let refused = deliver(&mut appender(&postgres), 2).await.unwrap_err();
    assert!(refused.message().contains("this version cannot read"), "{refused}");
    assert_eq!(postgres.psql("TABLE noetl_sink_progress"), "one|1|2");
    assert_eq!(postgres.psql("TABLE log"), "1|insert|1");
}

#[test]
fn table_names_are_read_as_sql_reads_them() {
    for (written, sql) in [
        ("Sales.Orders", r#""sales"."orders""#),
        (r#""A.b"."c""d""#, r#""A.b"."c""d""#),
        ("Order Lines", r#""Order Lines""#),
        (r#"x"; DROP TABLE y; --"#, r#""x""; DROP TABLE y; --""#),
    ] {
        assert_eq!(TableName::parse(written).unwrap().to_string(), sql);
    }
    for refused in ["", "a.b.c", &"x".repeat(64)] {
        assert!(TableName::parse(refused).is_err(), "{refused}");
    }
}
