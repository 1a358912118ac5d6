//! Runs the commands of the README, the tutorial and the guides, as they are written.

use std::{collections::HashMap, fs, process::Command};

use noetl_testkit::{
    Noetl, Postgres, binary, free_port, in_repository, output, program, spawn, wait_until,
};

use super::code_blocks;
use crate::assert_has;

/// A reader's shell, in the test's folder.
fn shell(noetl: &Noetl, script: &str) -> Command {
    let folders = [binary("noetl"), program("dbt")].map(|path| path.with_file_name(""));
    let mut shell = Command::new("/bin/sh");
    shell.args(["-ec", script]).current_dir(noetl.dir()).env_clear();
    shell.env("PATH", format!("{}:/usr/bin:/bin:{}", folders[0].display(), folders[1].display()));
    shell
}

fn script(page: &str) -> String {
    code_blocks(page, "sh").concat()
}

/// A page shows what its commands print in blocks of `text`.
fn assert_prints(page: &str, printed: &str) {
    let shown = code_blocks(page, "text");
    assert!(!shown.is_empty());
    shown.iter().for_each(|block| assert_has(printed, block.trim_end()));
}

fn in_example(name: &str) -> Noetl {
    let noetl = Noetl::new();
    let mut copy = Command::new("cp");
    copy.arg("-r").arg(in_repository("examples").join(name).join(".")).arg(noetl.dir());
    output(copy);
    noetl
}

fn with_postgres(mut shell: Command, postgres: &Postgres) -> Command {
    shell.env("PGPORT", postgres.port().to_string());
    shell.envs([("PGHOST", "127.0.0.1"), ("PGUSER", "postgres")]);
    shell
}

#[test]
fn the_readme_playbook_runs_on_the_starters_data() {
    let noetl = Noetl::new();
    noetl.cli(&["init"]);
    noetl.write("shop.yaml", &code_blocks("README.md", "yaml")[0]);
    noetl.cli(&["run", "shop.yaml"]);
    assert_has(&noetl.read("revenue.csv"), "Chidi,64.00");
}

#[test]
fn the_tutorial() {
    let (page, noetl) = ("docs/tutorial.md", Noetl::new());
    assert_prints(page, &output(shell(&noetl, &script(page))));
    let (server, statements) = (noetl.serve(), code_blocks(page, "sql").concat());
    let printed = noetl.cli(&["sql", &statements, "--format", "csv", "--server", &server.address]);
    assert!(printed.ends_with("region,total\nwest,250.00\n"), "{printed}");
}

#[test]
fn mirror_a_database() {
    let (page, noetl) = ("docs/guides/mirror-a-database.md", in_example("mirror"));
    let postgres = Postgres::start();
    assert_prints(page, &output(with_postgres(shell(&noetl, &script(page)), &postgres)));
    assert_eq!(postgres.psql("SELECT count(*) FROM pg_replication_slots"), "0");
}

#[test]
fn sync_an_api() {
    let (page, noetl) = ("docs/guides/sync-an-api.md", in_example("nightly-sync"));
    let (postgres, port) = (Postgres::start(), free_port().to_string());
    noetl.write("playbook.yaml", noetl.read("playbook.yaml").replace("5556", &port));
    let blocks = code_blocks(page, "sh");
    let mut api = spawn(shell(&noetl, &format!("exec {} --port {port}", blocks[0].trim())));
    wait_until("the API", || std::net::TcpStream::connect(format!("127.0.0.1:{port}")).is_ok());
    let printed = output(with_postgres(shell(&noetl, &blocks[1..].concat()), &postgres));
    api.kill().and_then(|()| api.wait()).unwrap();
    assert_prints(page, &printed);
}

#[test]
fn process_a_stream() {
    let (page, noetl) = ("docs/guides/process-a-stream.md", in_example("alerts"));
    assert_has(&noetl.read("alerts.yaml"), &code_blocks(page, "yaml")[0]);
    let (blocks, address) = (code_blocks(page, "sh"), format!("127.0.0.1:{}", free_port()));
    let mut run = shell(&noetl, &blocks[0].replace("noetl run", "exec noetl run"));
    run.env("NOETL_HTTP_LISTEN", &address);
    let mut run = spawn(run);
    let send = || shell(&noetl, &blocks[1].replace("localhost:8082", &address)).output().unwrap();
    let alerts = || fs::read_to_string(noetl.dir().join("alerts.ndjson")).unwrap_or_default();
    wait_until("the webhook", || send().status.success());
    assert!(send().status.success());
    wait_until("the alert", || alerts().ends_with('\n'));
    run.kill().and_then(|()| run.wait()).unwrap();
    assert_eq!(alerts().lines().count(), 1);
    assert_has(&code_blocks(page, "json")[0], alerts().split(r#","_epoch""#).next().unwrap());
}

#[test]
fn change_a_pipeline() {
    let page = "docs/guides/change-a-pipeline.md";
    assert_prints(page, &output(shell(&Noetl::new(), &script(page))));
}

#[test]
fn use_dbt() {
    let (page, noetl) = ("docs/guides/use-dbt.md", in_example("dbt"));
    let server = noetl.serve();
    let port = server.pg_port.to_string();
    let mut shell = shell(&noetl, &script(page).replace("4566", &port));
    shell.env("PGPORT", port).env("HOME", noetl.dir());
    assert_prints(page, &output(shell));
}

#[test]
fn find_out_why_something_lags() {
    let (page, noetl) = ("docs/guides/find-lag.md", Noetl::new());
    let server = noetl.serve();
    let local = |script: &str| script.replace("127.0.0.1:5690", &server.address);
    let (blocks, closed_port) = (code_blocks(page, "sh"), free_port().to_string());
    output(shell(&noetl, &local(&blocks[0]).replace("9999", &closed_port)));
    let ask = || {
        output(shell(
            &noetl,
            &local(&format!("export NOETL_SERVER=127.0.0.1:5690\n{}", blocks[1..].concat())),
        ))
    };
    wait_until("the sink to fail", || ask().contains("retrying"));
    assert_prints(page, &ask());
}

#[test]
fn deploy() {
    let (page, noetl) = ("docs/guides/deploy.md", Noetl::new());
    let mut ports = HashMap::new();
    let on_free_port = |word: &str| match word.split_once("127.0.0.1:") {
        Some((before, after)) => {
            let (port, space) = after.split_at(4);
            let free = ports.entry(port.to_owned()).or_insert_with(free_port);
            format!("{before}127.0.0.1:{free}{space}")
        }
        None => word.to_owned(),
    };
    let script: String = script(page).split_inclusive([' ', '\n']).map(on_free_port).collect();
    let script = format!("trap 'jobs -p > jobs; kill -9 $(cat jobs)' EXIT\n{script}");
    assert_prints(page, &output(shell(&noetl, &script)));
}

/// `chaos::upgrades` has the replacing of processes.
#[test]
fn upgrade() {
    let noetl = Noetl::new();
    let cluster = noetl.cluster(1);
    let script = script("docs/guides/upgrade.md").replace("127.0.0.1:5690", &cluster.address);
    let printed = output(shell(&noetl, &script));
    assert_has(&printed, "before-upgrade: ");
    assert_has(&printed, env!("CARGO_PKG_VERSION"));
}
