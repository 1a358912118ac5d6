//! A Rust program as it was written against release 0.1.0. That it compiles is half of the test.

use futures::{StreamExt, TryStreamExt};
use noetl_client::Client;
use noetl_core::Settings;
use noetl_net::Security;
use noetl_proto::{execute_response::Part, sql_client::SqlClient, *};
use noetl_testkit::Noetl;

use crate::assert_has;

const PLAYBOOK: &str = "
- {step: file, kind: source, tool: {kind: file, path: rows.csv}}
- {step: total, kind: mv, upstream: file, query: SELECT sum(n) AS n FROM file}";

async fn first_value(client: &Client, sql: &str) -> Literal {
    let workers = client.status(StatusRequest {}).await.unwrap().workers;
    let channel = client.security().channel(&workers[0].worker.as_ref().unwrap().address).unwrap();
    let request = ExecuteRequest {
        sql: sql.into(),
        parameters: vec![],
        arrow: false,
        forwarded: false,
        copy_data: Default::default(),
    };
    let mut answer = SqlClient::new(channel).execute(request).await.unwrap().into_inner();
    loop {
        if let Some(Part::Rows(rows)) = answer.message().await.unwrap().unwrap().part {
            return rows.rows[0].values[0].clone();
        }
    }
}

#[tokio::test]
async fn it_runs_a_playbook_and_cannot_store_a_plan_that_it_has_read_in_part() {
    let noetl = Noetl::new();
    noetl.write("rows.csv", "n\n1\n2\n");
    let server = noetl.serve();
    let security = Security::from_settings(&Settings::for_dir(noetl.dir())).unwrap();
    let client = Client::new(std::slice::from_ref(&server.address), security);

    let request = SubmitRequest {
        playbook: PLAYBOOK.into(),
        file_name: "p.yaml".into(),
        base_dir: String::new(),
        set: Default::default(),
        fresh: false,
        replay: false,
        follow: false,
    };
    let id = client.submit(request).await.unwrap().execution.unwrap().id;
    let states = client.watch(ExecutionRequest { id }).await.unwrap();
    let ended = states.try_collect::<Vec<_>>().await.unwrap().pop().unwrap();
    assert_eq!(ended.status(), ExecutionStatus::Completed, "{:?}", ended.failure);
    assert_eq!(first_value(&client, "TABLE p.total").await.text.as_deref(), Some("3"));

    let view = client.watch_view(WatchViewRequest {}).await.unwrap().next().await.unwrap().unwrap();
    assert!(view.progress[&ended.pipeline].epoch > 0);

    let mut put = client.list_pipelines(ListPipelinesRequest {}).await.unwrap().pipelines;
    put.retain(|pipeline| pipeline.id == ended.pipeline);
    let Pipeline { id: _, name, revision: _, steps, format_version, is_playbook } = &put[0];
    assert_eq!((name.as_str(), steps.len(), *is_playbook), ("p", 2, true));
    assert!(*format_version > PLAN_FORMAT_VERSION);
    let refusal = client.apply(ApplyRequest { put, drop: vec![], driver: None }).await.unwrap_err();
    assert_has(refusal.message(), "too old to change `p`");
}

#[tokio::test]
async fn it_builds_and_copies_a_message_that_has_gained_fields() {
    let noetl = Noetl::new();
    let server = noetl.serve();
    let mut raft = raft_client::RaftClient::connect(format!("http://{}", server.address)).await;
    let greeting = raft.as_mut().unwrap().greet(GreetRequest {}).await.unwrap();
    let copy = *greeting.get_ref();
    assert_eq!(copy, GreetResponse { node: copy.node, formed: true });
}
