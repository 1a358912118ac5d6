//! A cluster that was restored from a backup can do all that it could before.

use std::fs;

use super::{SHOP, shop};

#[test]
fn a_restored_cluster_runs_edits_and_makes_views_however_often_it_is_restored() {
    let noetl = shop(3);
    noetl.cli(&["run", "shop.yaml"]);
    let meta = |arguments: &[&str]| {
        let output = noetl.command("noetl-meta", arguments).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    for round in 1..=2 {
        let (server, name) = (noetl.serve(), format!("round{round}"));
        meta(&["backup", "--server", &server.address, "--name", &name]);
        drop(server);
        fs::remove_dir_all(noetl.dir().join(".noetl/meta")).unwrap();
        meta(&["restore", "--name", &name]);

        noetl.cli(&["run", "shop.yaml"]);
        noetl.write("shop.yaml", SHOP.replace("sum(n)", &format!("sum(n) + {round}")));
        noetl.cli(&["run", "shop.yaml"]);
        noetl.sql(&format!(
            "CREATE TABLE t{round} (id int PRIMARY KEY); INSERT INTO t{round} VALUES (1), (2);
             CREATE MATERIALIZED VIEW v{round} AS SELECT count(*) FROM shop.orders JOIN t{round} USING (id)"
        ));
        let found = noetl.sql(&format!("SELECT * FROM shop.total, v1, v{round} AS latest"));
        assert_eq!(found, [format!("{},2,2", 3 + round)]);
    }
    noetl.sql("DROP MATERIALIZED VIEW v1, v2");
    noetl.cli(&["run", "shop.yaml", "--fresh"]);
    assert_eq!(noetl.sql("SELECT * FROM shop.total"), ["5"]);
}
