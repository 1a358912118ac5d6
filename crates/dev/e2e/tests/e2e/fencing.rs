//! Two copies of one catalog on one object store: one is fenced, and the other keeps every row.
//! A damaged or missing catalog is refused.

use std::{collections::BTreeSet, fs, process::Command};

use noetl_testkit::{Gcs, Minio, Noetl, Server, wait_until};

const FENCED: &str = "is in use by another copy of this catalog";
const CREATE: &str = "CREATE TABLE t (id int PRIMARY KEY, v int);
    INSERT INTO t SELECT n, 1 FROM generate_series(1, 100) AS s(n)";
const SUM: &str = "SELECT count(*), sum(v) FROM t";

/// An object folder that is outside the data directory.
fn on_folder() -> Noetl {
    let mut noetl = Noetl::new();
    let folder = noetl.dir().join("objects");
    noetl.set("NOETL_OBJECT_DIR", folder.display());
    noetl
}

/// Copies the catalog, with no cache, so that every row must come from the store.
fn copy_catalog(noetl: &Noetl, to: &str) {
    fs::create_dir(noetl.dir().join(to)).unwrap();
    let mut copy = Command::new("cp");
    assert!(
        copy.args(["-r", ".noetl/meta", to]).current_dir(noetl.dir()).status().unwrap().success()
    );
}

/// Runs SQL with these flags, and returns its last line.
fn sql(noetl: &Noetl, flags: [&str; 2], query: &str) -> String {
    let output = noetl.cli(&["sql", query, "--format", "csv", flags[0], flags[1]]);
    output.lines().last().unwrap_or_default().to_owned()
}

fn assert_fenced(noetl: &Noetl, data_dir: &str) {
    for _ in 0..2 {
        let error = noetl.fails(1, &["sql", "UPDATE t SET v = 0", "--data-dir", data_dir]);
        assert!(error.contains(FENCED), "{error}");
    }
}

fn wait_until_fenced(server: &Server) {
    let stopped = |line: &str| line.starts_with("error:") && line.contains(FENCED);
    wait_until("the server to stop", || server.log().lines().any(stopped));
}

fn names(noetl: &Noetl, folder: &str) -> BTreeSet<String> {
    let entries = fs::read_dir(noetl.dir().join(folder)).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

fn check_copies_that_run_in_turn(noetl: &Noetl) {
    noetl.sql(CREATE);
    copy_catalog(noetl, "stale");
    noetl.sql("UPDATE t SET v = 2");
    assert_fenced(noetl, "stale");

    copy_catalog(noetl, "newer");
    sql(noetl, ["--data-dir", "newer"], "UPDATE t SET v = v + 1");
    assert_fenced(noetl, ".noetl");

    fs::remove_dir_all(noetl.dir().join("newer/disk_cache")).unwrap();
    fs::rename(noetl.dir().join("newer"), noetl.dir().join("moved")).unwrap();
    assert_eq!(sql(noetl, ["--data-dir", "moved"], SUM), "100,300");
}

#[test]
fn of_copies_that_run_in_turn_on_a_folder_the_stale_one_is_fenced() {
    let noetl = on_folder();
    check_copies_that_run_in_turn(&noetl);

    // The documented way to choose another copy.
    copy_catalog(&noetl, "unused");
    fs::remove_dir_all(noetl.dir().join("objects/claims")).unwrap();
    assert_eq!(sql(&noetl, ["--data-dir", "unused"], "SELECT 1"), "1");
}

#[test]
fn of_copies_that_run_in_turn_on_s3_the_stale_one_is_fenced() {
    noetl_testkit::needs!("minio");
    let minio = Minio::start();
    check_copies_that_run_in_turn(&Noetl::new().with(minio.env()));
}

#[test]
fn of_copies_that_run_in_turn_on_gcs_the_stale_one_is_fenced() {
    let gcs = Gcs::start();
    check_copies_that_run_in_turn(&Noetl::new().with(gcs.env()));
}

#[test]
fn a_store_that_takes_no_claim_can_be_read_and_an_unknown_claim_is_refused() {
    let noetl = on_folder();
    noetl.sql(CREATE);
    let claims = noetl.dir().join("objects/claims");
    fs::remove_dir_all(&claims).unwrap();
    fs::write(&claims, "a file, in which nothing can be created").unwrap();
    assert_eq!(noetl.sql(SUM), ["100,100"]);
    fs::remove_file(&claims).unwrap();
    assert_eq!(noetl.sql(SUM), ["100,100"]);

    let newest = format!("objects/claims/{}", names(&noetl, "objects/claims").last().unwrap());
    noetl.write(&newest, "noetl-claim v2");
    assert!(noetl.fails(1, &["sql", SUM]).contains("unknown format"));
    assert_eq!(noetl.read(&newest), "noetl-claim v2");
}

/// Copies the catalog of a running server, as a volume snapshot would.
fn snapshot_catalog(noetl: &Noetl, server: &mut Server, to: &str) {
    server.processes[0].signal(libc::SIGSTOP);
    let stat = format!("/proc/{}/stat", server.processes[0].id());
    wait_until("the server to freeze", || fs::read_to_string(&stat).unwrap().contains(") T "));
    copy_catalog(noetl, to);
    server.processes[0].signal(libc::SIGCONT);
}

#[test]
fn a_copy_of_a_running_server_is_fenced_once_the_server_has_written() {
    let noetl = on_folder();
    let mut server = noetl.serve();
    let address = server.address.clone();
    sql(&noetl, ["--server", &address], CREATE);
    snapshot_catalog(&noetl, &mut server, "stale");
    // The copy may hold the claim that comes next, but not the one after that.
    for _ in 0..2 {
        let claims = names(&noetl, "objects/claims");
        sql(&noetl, ["--server", &address], "UPDATE t SET v = v + 1");
        wait_until("a renewal", || names(&noetl, "objects/claims").last() > claims.last());
    }
    assert_fenced(&noetl, "stale");
    assert_eq!(sql(&noetl, ["--server", &address], SUM), "100,300");
}

#[test]
fn a_running_server_stops_when_a_copy_takes_over() {
    let noetl = on_folder();
    noetl.sql("CREATE TABLE t (id int PRIMARY KEY, v int)");
    let mut server = noetl.serve();
    snapshot_catalog(&noetl, &mut server, "copy");
    sql(&noetl, ["--data-dir", "copy"], "INSERT INTO t VALUES (1, 1)");

    let write = noetl.try_cli(&["sql", "INSERT INTO t VALUES (2, 2)", "--server", &server.address]);
    assert_ne!(write.code, 0, "a fenced server acknowledged a write");
    wait_until_fenced(&server);
    fs::remove_dir_all(noetl.dir().join("copy/disk_cache")).unwrap();
    assert_eq!(sql(&noetl, ["--data-dir", "copy"], SUM), "1,1");
}

#[test]
fn a_restore_fences_the_cluster_that_is_still_running() {
    let noetl = on_folder();
    let server = noetl.cluster(2);
    let meta = |arguments: &[&str]| {
        let output = noetl.command("noetl-meta", arguments).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    sql(&noetl, ["--server", &server.address], CREATE);
    meta(&["backup", "--server", &server.address]);
    sql(&noetl, ["--server", &server.address], "UPDATE t SET v = 2");
    meta(&["restore", "--data-dir", "restored"]);
    wait_until_fenced(&server);
    assert_eq!(sql(&noetl, ["--data-dir", "restored"], SUM), "100,100");

    meta(&["restore", "--data-dir", "again"]);
    assert_fenced(&noetl, "restored");
    assert_eq!(sql(&noetl, ["--data-dir", "again"], SUM), "100,100");
}

#[test]
fn after_kill_9_a_damaged_log_or_a_missing_catalog_is_refused() {
    let noetl = Noetl::new();
    let server = noetl.serve();
    sql(&noetl, ["--server", &server.address], CREATE);
    drop(server);
    let name = names(&noetl, ".noetl/meta/raft").into_iter().rfind(|name| name.ends_with(".log"));
    let log = format!(".noetl/meta/raft/{}", name.unwrap());
    let whole = fs::read(noetl.dir().join(&log)).unwrap();
    let mut damaged = whole.clone();
    damaged[whole.len() / 2] ^= 1;
    noetl.write(&log, damaged);
    let assert_refused = |cause: &str| {
        for _ in 0..2 {
            let error = noetl.fails(1, &["sql", SUM]);
            assert!(error.contains(cause) && error.contains("noetl-meta restore"), "{error}");
        }
    };
    assert_refused(&log);
    noetl.write(&log, whole);

    let (meta, aside) = (noetl.dir().join(".noetl/meta"), noetl.dir().join("aside"));
    fs::rename(&meta, &aside).unwrap();
    assert_refused("meta is missing or empty");
    assert!(!meta.exists());
    fs::rename(aside, meta).unwrap();
    assert_eq!(noetl.sql(SUM), ["100,100"]);
}

#[test]
fn an_empty_store_is_refused_once_tables_are_stored_in_another() {
    let noetl = on_folder();
    noetl.sql("CREATE TABLE t AS SELECT n AS id, 1 AS v FROM generate_series(1, 50000) AS s(n)");
    // A backup that is given that store must not make it pass for the cluster's.
    let server = noetl.serve();
    let mut backup = noetl.command("noetl-meta", &["backup", "--server", &server.address]);
    backup.env("NOETL_OBJECT_DIR", "mistyped");
    let backup = noetl_testkit::try_output(backup).unwrap_err();
    crate::assert_has(&backup, "is not where this cluster's tables are kept");
    drop(server);
    let error = noetl.fails(1, &["sql", "INSERT INTO t VALUES (0, 1)", "--object-dir", "mistyped"]);
    crate::assert_has(&error, "is not where this cluster's tables are kept");
    assert_eq!(noetl.sql(SUM), ["50000,50000"]);
}
