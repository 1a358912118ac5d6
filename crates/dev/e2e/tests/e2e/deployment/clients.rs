//! gRPC clients that share no code with NoETL.

use std::{fs, process::Command};

use noetl_testkit::{Noetl, in_repository, program};
use serde_json::{Deserializer, Value, json};

use super::output;

const TOKEN: &str = "a-token";

fn with_example() -> Noetl {
    let mut noetl = Noetl::new();
    noetl.set("NOETL_API_TOKEN", TOKEN);
    for name in ["playbook.yaml", "readings.csv"] {
        noetl.write(name, fs::read(in_repository("examples/grpc-client").join(name)).unwrap());
    }
    noetl
}

/// The last message of the answer.
fn grpcurl(address: &str, method: &str, request: Value) -> Value {
    let mut command = Command::new(program("grpcurl"));
    command.env_clear().args(["-plaintext", "-H", &format!("authorization: Bearer {TOKEN}")]);
    command.args(["-d", &request.to_string(), address, &format!("noetl.v1.{method}")]);
    Deserializer::from_str(&output(command)).into_iter().last().unwrap().unwrap()
}

#[test]
fn grpcurl_runs_a_playbook_and_keeps_a_result_by_reflection_alone() {
    noetl_testkit::needs!("grpcurl");
    let noetl = with_example();
    let server = noetl.serve();
    let meta = |method, request| grpcurl(&server.address, method, request);
    let submitted = meta("Executions/Submit", json!({"playbook": noetl.read("playbook.yaml")}));
    let ended = meta("Executions/Watch", json!({"id": submitted["execution"]["id"]}));
    assert_eq!(ended["status"], "EXECUTION_STATUS_COMPLETED", "{ended}");

    let status = meta("Cluster/Status", json!({}));
    let worker = status["workers"][0]["worker"]["address"].as_str().unwrap();
    let put = json!({"options": {"execution": "1", "name": "note"}, "data": "aGVsbG8="});
    let stored = grpcurl(worker, "Results/Put", put);
    assert_eq!(grpcurl(worker, "Results/Get", json!({"ref": stored["ref"]}))["data"], "aGVsbG8=");
}

#[test]
fn the_python_example_does_the_same_with_a_generated_client() {
    let noetl = with_example();
    let server = noetl.cluster(1);
    let python = || {
        let mut command = Command::new(program("gcp-storage-emulator").with_file_name("python3"));
        command
            .env_clear()
            .env("PYTHONPATH", ".")
            .env("NOETL_API_TOKEN", TOKEN)
            .current_dir(noetl.dir());
        command
    };
    let (mut generate, mut client) = (python(), python());
    generate.args(["-m", "grpc_tools.protoc", "--python_out=.", "--grpc_python_out=.", "-I"]);
    let protos =
        fs::read_dir(in_repository("proto/noetl/v1")).unwrap().map(|file| file.unwrap().path());
    generate.arg(in_repository("proto")).args(protos);
    output(generate);
    client
        .arg(in_repository("examples/grpc-client/client.py"))
        .args([&server.address, "playbook.yaml"]);
    let printed = output(client);
    assert!(printed.starts_with("rows: 3 rows\n"), "{printed}");
    assert!(printed.ends_with("5242880 bytes in and out of the disk tier\n"), "{printed}");
}
