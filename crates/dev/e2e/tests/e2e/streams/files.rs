//! The files of a glob are shared among the workers, and a poll reads only the new ones.

use std::fs;

use noetl_testkit::{Noetl, wait_until};

use super::{RUN, deploy, rows, until_rows};
use crate::{assert_has, serving::Sql};

const PLAYBOOK: &str = "- {step: s, kind: source, poll: 20ms, tool: {kind: file, path: 'in/*.csv'}, schema: {id: int, v: int}}
- {step: keyed, kind: table, upstream: s, primary_key: id, on_error: continue}
- {step: plain, kind: table, upstream: s, on_error: continue}";
const READ_ROWS: &str = "SELECT rows_out FROM noetl.steps WHERE step = 's'";
const TABLES: &str = "SELECT (SELECT string_agg(id || '=' || v, ' ' ORDER BY id) FROM p.keyed), (SELECT count(*) FROM p.plain)";

#[test]
fn a_poll_reads_only_new_files_until_an_old_one_changes() {
    // For a table that goes by the order of arrival, one actor reads the files in turn.
    let ordered = "\n- {step: first, kind: table, upstream: s, schema: {id: int}, primary_key: id, append_only: true, on_error: continue}";
    for extra in ["", ordered] {
        let mut noetl = Noetl::new();
        noetl.write("p.yaml", format!("{PLAYBOOK}{extra}"));
        noetl.write("in/a.csv", "id,v\n1,1\n2,1\n");
        noetl.write("in/b.csv", "id,v\n2,2\n");
        let (_server, mut sql) = deploy(&mut noetl);
        until_rows(&mut sql, TABLES, "1=1 2=2|3");
        noetl.replace("in/c.csv", "id,v\n1,3\n");
        until_rows(&mut sql, TABLES, "1=3 2=2|4");
        noetl.replace("in/d.csv", "id,v\n4,4\n");
        until_rows(&mut sql, TABLES, "1=3 2=2 4=4|5");
        until_rows(&mut sql, READ_ROWS, "5");

        // Its size and its time of modification stay the same.
        let path = noetl.dir().join("in/b.csv");
        let modified = path.metadata().unwrap().modified().unwrap();
        fs::File::options()
            .write(true)
            .open(noetl.write("next", "id,v\n3,2\n"))
            .unwrap()
            .set_modified(modified)
            .unwrap();
        fs::rename(noetl.dir().join("next"), path).unwrap();
        until_rows(&mut sql, TABLES, "1=3 2=1 3=2 4=4|5");
        fs::remove_file(noetl.dir().join("in/c.csv")).unwrap();
        until_rows(&mut sql, TABLES, "1=1 2=1 3=2 4=4|4");

        // A row that was set aside stays so, although its file is not read again.
        noetl.replace("in/e.csv", "id,v\nx,5\n5,5\n");
        until_rows(&mut sql, TABLES, "1=1 2=1 3=2 4=4 5=5|5");
        noetl.replace("in/f.csv", "id,v\n6,6\n");
        until_rows(&mut sql, "SELECT count(*) FROM p.plain", "6");
        assert_has(&noetl.cli(&["errors", "p.yaml"]), "e.csv: line 2");
    }
}

#[test]
fn files_that_workers_share_count_once_through_a_crash_and_the_last_name_wins() {
    let mut noetl = Noetl::new();
    let view = "\n- {step: v, kind: mv, upstream: s, query: 'SELECT count(*) AS n FROM s'}";
    noetl.write("p.yaml", PLAYBOOK.replace("poll: 20ms, ", "") + view);
    for file in 0..300 {
        let lines: String = (0..1000).map(|id| format!("{id},{file}\n")).collect();
        noetl.write(&format!("in/{file:03}.csv"), format!("id,v\n{lines}"));
    }
    assert_has(&noetl.cli(&["explain", "p.yaml"]), "Fetch the listed files");
    let mut server = noetl.set("NOETL_BARRIER_INTERVAL_MS", 20).cluster(2);
    noetl.set("NOETL_SERVER", &server.address).cli(&[RUN, &["--detach"]].concat());
    let mut sql = Sql::connect(&server.url());
    wait_until("the first rows", || {
        sql.try_run("SELECT count(*) > 0 FROM p.plain").is_ok_and(|own| own == "t")
    });
    server.processes.pop();
    until_rows(&mut sql, "SELECT status FROM noetl.execution", "completed");
    let query =
        "SELECT min(v), count(*), (SELECT count(*) FROM p.plain), (SELECT n FROM p.v) FROM p.keyed";
    assert_eq!(rows(&noetl, query), "299,1000,300000,300000");

    // An edited reader is filled from a copy of the source.
    noetl.write("p.yaml", noetl.read("p.yaml").replace("count(*)", "count(*) + 1"));
    noetl.cli(RUN);
    assert_eq!(rows(&noetl, query), "299,1000,300000,300001");
}
