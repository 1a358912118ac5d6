//! `noetl store`, embedded and on a cluster, through crashes, outages and a full disk.

use std::{fs, path::PathBuf, process::Command, thread};

use noetl_testkit::{Minio, Nats, Noetl, Process, binary, free_port, http_status, wait_until};
use serde_json::Value;

const MB: usize = 1 << 20;

fn text(seed: usize, bytes: usize) -> String {
    format!("{seed:>7}\n").repeat(bytes / 8)
}

/// The ref, if the put was acknowledged, or else the error.
fn try_put(noetl: &Noetl, seed: usize, flags: &[&str]) -> Result<String, String> {
    let file = format!("payload-{seed}");
    noetl.write(&file, text(seed, MB));
    let finished = noetl.try_cli(&[&["store", "put", &file], flags].concat());
    let envelope: Value = serde_json::from_str(&finished.stdout).map_err(|_| finished.stderr)?;
    Ok(envelope["ref"].as_str().unwrap().to_owned())
}

fn assert_holds(noetl: &Noetl, uri: &str, seed: usize, flags: &[&str]) {
    assert!(noetl.cli(&[&["store", "get", uri], flags].concat()) == text(seed, MB), "{uri}");
}

fn wait_for_uploads(noetl: &Noetl, flags: &[&str]) {
    wait_until("the spill to empty", || {
        let stats = noetl.cli(&[&["store", "stats"], flags].concat());
        serde_json::from_str::<Value>(&stats).unwrap()["cache"]["data"]["spill_backlog_bytes"] == 0
    });
}

#[test]
fn a_command_uploads_before_it_exits() {
    let noetl = Noetl::new();
    noetl.write("small.json", r#"{"n": 1}"#);
    let envelope = noetl.cli(&["store", "put", "small.json", "--execution", "7", "--ttl", "1h"]);
    let fields: Value = serde_json::from_str(&envelope).unwrap();
    assert_eq!([&fields["store"], &fields["scope"]], ["kv", "execution"]);
    assert_eq!(fields["preview"]["n"], 1);
    let large = try_put(&noetl, 1, &[]).unwrap();
    fs::remove_dir_all(noetl.dir().join(".noetl/disk_cache")).unwrap();

    noetl.write("envelope.json", envelope.replace(r#""kv""#, r#""Object""#));
    let read = noetl.try_cli(&["store", "get", "envelope.json"]);
    assert_eq!(read.stdout, r#"{"n": 1}"#);
    let warning = format!(
        "[storage] DEPRECATED: store='object' is removed; rewriting to 'disk'.\nRef: {}",
        fields["ref"].as_str().unwrap()
    );
    assert_eq!(read.stderr.matches(&warning).count(), 1, "{}", read.stderr);
    assert_holds(&noetl, &large, 1, &[]);

    assert_eq!(noetl.cli(&["store", "ls"]).lines().count(), 2);
    noetl.cli(&["store", "rm", &large]);
    assert!(noetl.fails(1, &["store", "get", &large]).contains("no such result"));
    assert!(noetl.fails(1, &["store", "get", "nats_object://b/k"]).contains("noetl store migrate"));
    noetl.fails(2, &["store", "put", "small.json", "--tier", "kv", "--scope", "forever"]);
    noetl.fails(1, &["store", "put", ".noetl"]);
    assert_eq!(noetl.cli(&["store", "ls"]).lines().count(), 1);
}

#[test]
fn no_acknowledged_put_is_lost_to_kill_9_or_an_outage() {
    noetl_testkit::needs!("minio");
    let minio = Minio::start();
    let mut noetl = Noetl::new().with(minio.env());
    noetl.set("NOETL_STORAGE_LOCAL_CACHE_RECOVER_MODE", "None");
    let mut server = noetl.serve();
    let address = server.address.clone();
    let remote = ["--server", &address];

    minio.stop();
    let mut stored: Vec<_> =
        (0..6).map(|seed| (try_put(&noetl, seed, &remote).unwrap(), seed)).collect();
    assert_holds(&noetl, &stored[0].0, 0, &remote);
    server.processes.clear();
    minio.restart();
    // Killed as it starts on its backlog, and again with more puts under way.
    noetl.restart(&mut server);
    noetl.restart(&mut server);
    thread::scope(|scope| {
        let noetl = &noetl;
        let put = |seed| scope.spawn(move || Some((try_put(noetl, seed, &remote).ok()?, seed)));
        let puts: Vec<_> = (6..12).map(put).collect();
        wait_until("a put to end", || puts.iter().any(|put| put.is_finished()));
        noetl.restart(&mut server);
        stored.extend(puts.into_iter().filter_map(|put| put.join().unwrap()));
    });
    assert!(stored.len() > 6);
    wait_for_uploads(&noetl, &remote);

    server.processes.clear();
    fs::remove_dir_all(noetl.dir().join(".noetl/disk_cache")).unwrap();
    noetl.restart(&mut server);
    stored.iter().for_each(|(uri, seed)| assert_holds(&noetl, uri, *seed, &remote));
}

/// `noetl serve`, with its cache on a file system of 6 MB that only that process can see.
fn serve_on_a_small_disk(noetl: &Noetl, address: &str) -> Process {
    let (http_port, disk) = (free_port(), noetl.dir().join("small"));
    fs::create_dir(&disk).unwrap();
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c"]);
    command.args([r#"mount -t tmpfs -o size=6m tmpfs small && exec "$@""#, "sh"]);
    command.arg(binary("noetl")).args(["serve", "--cache-dir", "small", "--listen", address]);
    for (flag, port) in [("--http-listen", http_port), ("--pg-listen", free_port())] {
        command.args([flag, &format!("127.0.0.1:{port}")]);
    }
    command.current_dir(noetl.dir()).env_clear().env("PATH", "/usr/bin:/bin");
    let mut process = Process::start(command, &noetl.dir().join("small.log"));
    process.wait_until("NoETL on a small disk", || http_status(http_port, "/readyz") == Some(200));
    process
}

/// With a file where their folder should be, no upload can succeed.
fn block_uploads(noetl: &Noetl) -> PathBuf {
    noetl.write(".noetl/objects/blobs", "")
}

#[test]
fn a_full_disk_refuses_puts_loses_none_and_recovers() {
    noetl_testkit::needs!("user namespaces");
    let (noetl, address) = (Noetl::new(), format!("127.0.0.1:{}", free_port()));
    let (obstacle, remote) = (block_uploads(&noetl), ["--server", &address]);
    let process = serve_on_a_small_disk(&noetl, &address);
    let mut stored: Vec<_> = (0..7).map(|seed| try_put(&noetl, seed, &remote)).collect();
    assert!(stored[..5].iter().all(Result::is_ok), "{stored:?}");
    assert!(stored[6].as_ref().is_err_and(|error| error.contains("No space left")), "{stored:?}");

    fs::remove_file(obstacle).unwrap();
    // The cache may think that it has 2 GB, but it gives way to writes on a disk that is full.
    for seed in 7..20 {
        wait_for_uploads(&noetl, &remote);
        stored.push(Ok(try_put(&noetl, seed, &remote).unwrap()));
    }
    wait_for_uploads(&noetl, &remote);
    drop(process);
    let server = noetl.serve();
    for (seed, uri) in
        stored.iter().enumerate().filter_map(|(seed, uri)| Some((seed, uri.as_ref().ok()?)))
    {
        assert_holds(&noetl, uri, seed, &["--server", &server.address]);
    }
}

#[test]
fn every_worker_resolves_a_result_before_it_is_uploaded() {
    let noetl = Noetl::new();
    block_uploads(&noetl);
    let server = noetl.cluster(1);
    let uri = try_put(&noetl, 1, &["--server", &server.address]).unwrap();

    let ports = [free_port(), free_port(), free_port()];
    let [http, grpc, pg] = ports.map(|port| format!("127.0.0.1:{port}"));
    let flags =
        ["--meta", &server.address, "--http-listen", &http, "--listen", &grpc, "--pg-listen", &pg];
    let mut other = noetl.start("noetl-worker", &flags);
    other.wait_until("a second worker", || http_status(ports[0], "/readyz") == Some(200));
    assert_eq!(http_status(ports[0], &format!("/api/result/resolve?ref={uri}")), Some(200));
}

#[test]
fn migrate_rewrites_files_only_when_it_is_not_a_dry_run() {
    let nats = Nats::start();
    let noetl = Noetl::new().with(nats.env());
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let jetstream = async_nats::jetstream::new(async_nats::connect(nats.url()).await.unwrap());
        let config = async_nats::jetstream::object_store::Config {
            bucket: "old".into(),
            ..Default::default()
        };
        let bucket = jetstream.create_object_store(config).await.unwrap();
        bucket.put("a/report", &mut text(1, MB).as_bytes()).await.unwrap();
    });
    let before = "# kept\r\nuri: nats_object://old/a/report\r\nlost: 'nats-obj://old/none'\r\n";
    noetl.write("refs.yaml", before);
    noetl.fails(1, &["store", "migrate", "--dry-run", "refs.yaml"]);
    assert_eq!((&*noetl.read("refs.yaml"), &*noetl.cli(&["store", "ls"])), (before, ""));

    assert!(noetl.fails(1, &["store", "migrate", "refs.yaml"]).contains("nats-obj://old/none"));
    let after = noetl.read("refs.yaml");
    let uri = after.split_whitespace().nth(3).unwrap();
    assert_eq!(after, before.replace("nats_object://old/a/report", uri));
    assert_holds(&noetl, uri, 1, &[]);
}
