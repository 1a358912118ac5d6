//! A connector that only this test has is validated and run, with no change anywhere else.

mod numbers;

use std::{sync::Arc, time::Duration};

use noetl_connect::Registry;
use noetl_core::{ErrorKind, Settings};
use noetl_meta::{Meta, MetaOptions};
use noetl_meta_client::Client;
use noetl_net::Security;
use noetl_pb::{Execution, ExecutionRequest, ExecutionStatus, SubmitRequest};
use noetl_worker::{Worker, WorkerOptions};
use tempfile::TempDir;

use self::numbers::server;

fn connectors() -> Arc<Registry> {
    let mut registry = Registry::default();
    numbers::register(&mut registry);
    Arc::new(registry)
}

fn playbook(server: &str, source: &str) -> String {
    format!(
        "- {{step: numbers, kind: source, tool: {{kind: numbers, server: {server}, {source}}}}}\n\
         - {{step: rows, kind: table, upstream: numbers, load: upsert}}\n\
         - {{step: out, kind: sink, upstream: rows, tool: {{kind: numbers, server: {server}}}}}"
    )
}

struct Engine {
    client: Client,
    meta: Meta,
    worker: Option<Worker>,
    folder: TempDir,
}

impl Engine {
    async fn start() -> Self {
        Self::without_worker().await.with_worker().await
    }

    async fn without_worker() -> Self {
        let folder = TempDir::new().unwrap();
        let settings = Settings::for_dir(folder.path());
        let security = Security::from_settings(&settings).unwrap();
        let meta = Meta::start(MetaOptions::local(settings, security.clone())).await.unwrap();
        let client = Client::new(&[meta.address().to_string()], security);
        Self { client, meta, worker: None, folder }
    }

    async fn with_worker(self) -> Self {
        let options = WorkerOptions {
            settings: Settings::for_dir(self.folder.path()),
            security: self.client.security().clone(),
            meta: vec![self.meta.address().to_string()],
            name: "test".to_owned(),
            listen: "127.0.0.1:0".to_owned(),
            advertise: None,
            http_listen: None,
            pg_listen: None,
            any_file: false,
            waits_for_store: false,
            connectors: connectors(),
        };
        Self { worker: Some(Worker::start(options).await.unwrap()), ..self }
    }

    async fn submit(&self, playbook: String) -> noetl_core::Result<u64> {
        let request = SubmitRequest { playbook, file_name: "p.yaml".into(), ..Default::default() };
        Ok(self.client.submit(request).await?.execution.unwrap().id)
    }

    async fn run(&self, playbook: String) {
        let execution = self.ended(self.submit(playbook).await.unwrap()).await;
        assert_eq!(execution.status(), ExecutionStatus::Completed, "{execution:?}");
    }

    async fn ended(&self, id: u64) -> Execution {
        loop {
            let execution = self.client.get(ExecutionRequest { id }).await.unwrap();
            if execution.status().is_final() {
                return execution;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    async fn stop(self) {
        self.worker.unwrap().shutdown(false).await.unwrap();
        self.meta.shutdown().await;
    }
}

/// What the sink has committed since the last call, sorted.
fn take_committed(name: &str) -> String {
    let mut lines = server(name, |server| std::mem::take(&mut server.committed));
    lines.sort();
    lines.join(" ")
}

#[tokio::test(flavor = "multi_thread")]
async fn its_options_are_validated_and_described() {
    let text = "\
- {step: a, kind: source, tool: {kind: numbers, server: s, splits: 10}}
- {step: b, kind: source, poll: 1s, tool: {kind: numbers, server: s, splits: 1, endless: true}}
- {step: c, kind: source, tool: {kind: numbers, sever: s, splits: 1}}
- {step: t, kind: table, schema: {n: int}}
- {step: d, kind: sink, upstream: t, delivery: exactly_once, tool: {kind: numbers, server: s}}
";
    let expected = "\
p.yaml has 5 errors
p.yaml:1: `splits` must be a whole number from 1 to 9, but is `10`
p.yaml:2: an endless source needs two splits
  hint: add one
p.yaml:2: `poll` does not apply to an endless source
  hint: remove it: the source follows new rows by itself
p.yaml:3: unknown key `sever` in `tool`
  hint: did you mean `server`?
p.yaml:5: a sink of kind `numbers` cannot be `exactly_once`
  hint: use `delivery: at_least_once`";
    let (settings, set) = (Settings::for_dir("unused"), Default::default());
    let validated =
        noetl_worker::check(&settings, connectors(), text, "p.yaml", ".".as_ref(), &set);
    assert_eq!(validated.await.unwrap_err().message(), expected);

    let engine = Engine::start().await;
    let refusal = engine.submit(text.to_owned()).await.unwrap_err();
    assert_eq!((refusal.kind(), refusal.message()), (ErrorKind::Invalid, expected));
    engine.stop().await;

    let schema = noetl_playbook::json_schema(&connectors());
    let source = &schema["definitions"]["step"]["anyOf"][0]["oneOf"][0]["allOf"][0];
    let tool = &source["properties"]["tool"]["oneOf"][0]["allOf"][0];
    assert_eq!(tool["required"], serde_json::json!(["server", "splits"]));
    assert_eq!(tool["properties"]["splits"]["description"], "How many splits there are");
}

#[tokio::test(flavor = "multi_thread")]
async fn each_split_of_a_bounded_source_resumes_at_its_own_offset() {
    server("bounded", |server| (server.length, server.flaky_split) = (3, Some("2".into())));
    let engine = Engine::start().await;
    // Under --follow it goes on from the pieces that it has taken, with no need of a checkpoint.
    let playbook = playbook("bounded", "splits: 3");
    let request =
        SubmitRequest { playbook, file_name: "p.yaml".into(), follow: true, ..Default::default() };
    let ended =
        engine.ended(engine.client.submit(request).await.unwrap().execution.unwrap().id).await;
    assert_eq!(ended.status(), ExecutionStatus::Completed, "{ended:?}");
    engine.stop().await;
    assert_eq!(
        take_committed("bounded"),
        "+1(100) +1(101) +1(102) +1(200) +1(201) +1(202) +1(300) +1(301) +1(302)"
    );
    let opened = [("1", 0), ("2", 0), ("1", 3), ("2", 2), ("3", 0)].map(|(id, at)| (id.into(), at));
    assert_eq!(server("bounded", |server| server.opened.clone()), opened);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_endless_source_goes_on_from_the_last_execution() {
    let (engine, text) = (Engine::start().await, playbook("endless", "splits: 2, endless: true"));
    server("endless", |server| (server.length, server.flaky_split) = (3, Some("1".into())));
    engine.run(text.clone()).await;
    assert_eq!(take_committed("endless"), "+1(100) +1(101) +1(102) +1(200) +1(201) +1(202)");

    server("endless", |server| server.length = 4);
    engine.run(text).await;
    engine.stop().await;
    assert_eq!(take_committed("endless"), "+1(103) +1(203)");
    let acknowledged = server("endless", |server| server.acknowledged.clone());
    assert_eq!(acknowledged, [("1".into(), 4), ("2".into(), 4)].into());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_playbook_stored_while_no_worker_could_check_it_fails_when_one_comes() {
    let chain = format!("{{% if false %}}{}{{% endif %}}", "{% elif false %}".repeat(2000));
    let text = format!(
        "- {{step: t, kind: table, schema: {{n: int}}}}\n\
         - {{step: v, kind: mv, upstream: t, query: 'SELECT n {chain} FROM t'}}"
    );
    let engine = Engine::without_worker().await;
    assert_eq!(engine.submit("- [".to_owned()).await.unwrap_err().kind(), ErrorKind::Invalid);
    let id = engine.submit(text.clone()).await.unwrap();

    let engine = engine.with_worker().await;
    let ended = engine.ended(id).await;
    assert_eq!(ended.status(), ExecutionStatus::Failed);
    for report in [format!("{ended:?}"), engine.submit(text).await.unwrap_err().to_string()] {
        assert!(report.contains("p.yaml:2: the template is not valid"), "{report:.500}");
    }
    engine.stop().await;
}
