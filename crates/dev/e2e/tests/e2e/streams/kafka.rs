//! Kafka, on librdkafka's mock cluster.

use std::time::Duration;

use noetl_testkit::{Noetl, wait_until};
use rdkafka::{
    ClientConfig, Message, Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
    mocking::MockCluster,
    producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer},
};

use super::{DEPLOY, RUN, into_table, numbered, rows, run_and_read, until_rows};
use crate::{assert_has, serving::Sql};

pub(super) const TOOL: &str = "{kind: kafka, auth: k, topic: in}";
const PATIENCE: Duration = Duration::from_secs(60);

type KeyAndPayload<'a> = (Option<&'a [u8]>, Option<&'a [u8]>);

/// One broker, with the topics `in` and `out`.
pub(super) struct Kafka {
    pub cluster: MockCluster<'static, DefaultProducerContext>,
    partitions: i32,
}

impl Kafka {
    pub(super) fn start(partitions: i32) -> Self {
        let cluster = MockCluster::new(1).unwrap();
        ["in", "out"].iter().for_each(|topic| cluster.create_topic(topic, partitions, 1).unwrap());
        Self { cluster, partitions }
    }

    pub(super) fn noetl(&self, playbook: &str) -> Noetl {
        let mut noetl = Noetl::new();
        noetl.set("NOETL_CREDENTIAL_K", self.cluster.bootstrap_servers()).write("p.yaml", playbook);
        noetl
    }

    fn config(&self) -> ClientConfig {
        ClientConfig::new().set("bootstrap.servers", self.cluster.bootstrap_servers()).clone()
    }

    fn consumer(&self) -> BaseConsumer {
        self.config().set("group.id", "lag").set("enable.auto.commit", "false").create().unwrap()
    }

    pub(super) fn send(&self, partition: i32, messages: &[KeyAndPayload]) {
        let producer: BaseProducer = self.config().create().unwrap();
        for (key, payload) in messages.iter().copied() {
            producer
                .send(BaseRecord { key, payload, ..BaseRecord::to("in").partition(partition) })
                .unwrap();
        }
        producer.flush(PATIENCE).unwrap();
    }

    pub(super) fn publish(&self, partition: i32, values: impl IntoIterator<Item = String>) {
        let values: Vec<_> = values.into_iter().collect();
        self.send(
            partition,
            &values.iter().map(|own| (None, Some(own.as_bytes()))).collect::<Vec<_>>(),
        );
    }

    /// Those of `out`, as `key=value`. Each partition's are in order.
    pub(super) fn messages(&self) -> Vec<String> {
        let (consumer, mut all, mut count) = (self.consumer(), TopicPartitionList::new(), 0);
        for partition in 0..self.partitions {
            all.add_partition_offset("out", partition, Offset::Beginning).unwrap();
            let (first, end) = consumer.fetch_watermarks("out", partition, PATIENCE).unwrap();
            count += end - first;
        }
        consumer.assign(&all).unwrap();
        let text = |bytes: Option<&[u8]>| {
            bytes.map_or("null".into(), |own| String::from_utf8_lossy(own).into_owned())
        };
        let next = |_| {
            consumer
                .poll(PATIENCE)
                .unwrap()
                .map(|own| format!("{}={}", text(own.key()), text(own.payload())))
                .unwrap()
        };
        (0..count).map(next).collect()
    }
}

#[test]
fn every_partition_goes_on_from_its_own_offset_and_reports_it_to_the_group() {
    let kafka = Kafka::start(3);
    let tool = TOOL.replace("topic", "group: lag, topic");
    let noetl =
        kafka.noetl(&into_table(&tool, "schema: {id: int, _partition: int, _offset: bigint}"));
    kafka.publish(0, numbered([1, 2]));
    kafka.publish(2, numbered([3]));
    assert_eq!(run_and_read(&noetl), "1,0,0; 2,0,1; 3,2,0");
    kafka.publish(1, numbered([4]));
    kafka.publish(2, numbered([5]));
    assert_eq!(run_and_read(&noetl), "1,0,0; 2,0,1; 3,2,0; 4,1,0; 5,2,1");
    let mut asked = TopicPartitionList::new();
    asked.add_partition("in", 2);
    let committed = kafka.consumer().committed_offsets(asked, PATIENCE).unwrap();
    assert_eq!(committed.elements()[0].offset(), Offset::Offset(2));
}

#[test]
fn a_topic_that_was_made_again_or_has_dropped_messages_stops_the_source() {
    let first = Kafka::start(1);
    let mut noetl = first.noetl(&into_table(TOOL, "schema: {id: int}"));
    first.publish(0, numbered(1..=2));
    noetl.cli(RUN);
    for length in [1, 5] {
        let other = Kafka::start(1);
        other.publish(0, numbered(11..11 + length));
        noetl.set("NOETL_CREDENTIAL_K", other.cluster.bootstrap_servers());
        assert_has(&noetl.fails(1, RUN), "it has been made again");
    }
    // The mock keeps 5 MB of a partition.
    first.publish(0, (0..12).map(|_| format!(r#"{{"id": 0{}}}"#, " ".repeat(600_000))));
    noetl.set("NOETL_CREDENTIAL_K", first.cluster.bootstrap_servers());
    assert_has(&noetl.fails(1, RUN), "partition 0 has dropped offsets 2 to");
    assert_eq!(rows(&noetl, "SELECT * FROM p.t ORDER BY 1"), "1; 2");
}

#[test]
fn the_sink_writes_keys_and_tombstones_that_the_source_reads_back() {
    let kafka = Kafka::start(2);
    let sink = "- {step: out, kind: sink, upstream: t, tool: {kind: kafka, auth: k, topic: out}}";
    let playbook = into_table("{kind: file, path: t.csv}", "primary_key: id") + sink;
    let noetl = kafka.noetl(&playbook.replace("t, tool", "t, delivery: exactly_once, tool"));
    assert_has(&noetl.fails(2, RUN), "does not use Kafka's transactions");
    noetl.write("t.csv", "id,v\n1,a\n2,b\n");
    noetl.write("p.yaml", playbook.replace("topic: out", "topic: out, key: [v]"));
    assert_has(&noetl.try_cli(RUN).stderr, "`key` is not the key of the rows");
    noetl.write("p.yaml", playbook);
    noetl.cli(RUN);
    noetl.write("t.csv", "id,v\n2,c\n");
    noetl.cli(RUN);
    let mut messages = kafka.messages();
    messages.sort_by_key(|message| message.as_bytes()[0]);
    assert_eq!(
        messages,
        [r#"1={"id":1,"v":"a"}"#, "1=null", r#"2={"id":2,"v":"b"}"#, r#"2={"id":2,"v":"c"}"#]
    );

    let reader = kafka.noetl(&into_table(
        "{kind: kafka, auth: k, topic: out, envelope: upsert}",
        "primary_key: id",
    ));
    assert_eq!(run_and_read(&reader), "2,c");
}

#[test]
fn a_credential_is_honoured_or_refused_and_shows_no_secret() {
    let kafka = Kafka::start(1);
    let mut noetl = kafka.noetl(&into_table(TOOL, "schema: {id: int}"));
    let brokers = kafka.cluster.bootstrap_servers();
    for (fields, cause) in [
        (r#""ssl": true"#, "unknown field, `ssl`"),
        (
            r#""username": "u", "password": "hunter2", "mechanism": "GSSAPI""#,
            "`mechanism` must be one of",
        ),
        (r#""tls": false, "ca_file": "ca.pem""#, "`tls` is false"),
        (r#""ca_file": "missing.pem""#, "ssl.ca.location"),
        (r#""hosts": ["broker.test"]"#, "does not list `127.0.0.1`"),
        (r#""username": "u", "password": "hunter2", "tls": false"#, "SASL"),
    ] {
        noetl.set("NOETL_CREDENTIAL_K", format!(r#"{{"brokers": ["{brokers}"], {fields}}}"#));
        let error = noetl.try_cli(RUN).stderr;
        assert_has(&error, cause);
        assert!(!error.contains("hunter2"));
    }
}

#[test]
fn the_watermark_waits_for_the_slowest_partition_on_any_worker_until_it_is_idle() {
    let kafka = Kafka::start(4);
    let playbook = |idle: &str| {
        format!(
            "- {{step: s, kind: source, tool: {TOOL}, schema: {{at: timestamp}}, watermark: {{column: at, idle: {idle}}}}}
- step: v
  kind: mv
  upstream: s
  emit: final
  query: SELECT window_start, count(*) AS n FROM TUMBLE(s, at, INTERVAL '10s') GROUP BY 1"
        )
    };
    let mut noetl = kafka.noetl(&playbook("1h"));
    noetl.set("NOETL_BARRIER_INTERVAL_MS", 50);
    let server = noetl.cluster(2);
    noetl.set("NOETL_SERVER", &server.address);
    let publish = |partition, seconds: &[u32]| {
        kafka.publish(
            partition,
            seconds.iter().map(|own| format!(r#"{{"at": "2026-01-01 00:00:{own:02}"}}"#)),
        );
    };
    let mut sql = Sql::connect(&server.url());
    let closed = "SELECT extract(second FROM window_start)::int, n FROM p.v ORDER BY 1";
    (0..3).for_each(|partition| publish(partition, &[1, 45]));
    publish(3, &[2, 10]);
    noetl.cli(RUN);
    assert_eq!(sql.run(closed), "0|4");
    publish(3, &[15, 25]);
    noetl.cli(DEPLOY);
    until_rows(&mut sql, closed, "0|4; 10|2");

    noetl.write("p.yaml", playbook("200ms"));
    noetl.cli(&[DEPLOY, &["--fresh"]].concat());
    until_rows(&mut sql, closed, "0|4; 10|2; 20|1");
    wait_until("every position", || {
        sql.run("SELECT position FROM noetl.sources") == "0:2 1:2 2:2 3:4"
    });
}
