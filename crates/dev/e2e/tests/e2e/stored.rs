//! What an earlier version stored must open whole, and carry on.
//!
//! Each archive in `tests/data/stored` is a working folder that `write.sh` left.

use std::{fs, process::Command};

use noetl_testkit::{Noetl, in_repository};

#[test]
fn stored_data_directories_open_and_carry_on() {
    let folder = fs::read_dir(in_repository("crates/dev/e2e/tests/data/stored")).unwrap();
    let paths = folder.map(|entry| entry.unwrap().path());
    let archives: Vec<_> =
        paths.filter(|path| path.extension().is_some_and(|e| e == "gz")).collect();
    assert!(!archives.is_empty());
    for archive in archives {
        let noetl = Noetl::new();
        assert!(
            Command::new("tar")
                .arg("-xf")
                .arg(&archive)
                .current_dir(noetl.dir())
                .status()
                .unwrap()
                .success()
        );
        assert_eq!(noetl.sql("SELECT * FROM shop.totals ORDER BY 1"), ["1,12.50,2", "2,4.00,1"]);
        assert_eq!(noetl.sql("SELECT * FROM best"), ["Ada,12.50"]);
        assert_eq!(noetl.cli(&["store", "get", "envelope.json"]), "kept for ever\n");

        // Operator state, the table's keys and the sink's place all have to be understood for this.
        noetl.write("orders.csv", "id,customer,amount\n1,1,10.00\n3,2,4.00\n4,2,9.00\n");
        noetl.cli(&["run", "shop.yaml", "--summary", "s.json"]);
        let summary: serde_json::Value = serde_json::from_str(&noetl.read("s.json")).unwrap();
        assert_eq!(summary["steps"][1]["rows_out"], 2, "nothing was rebuilt");
        assert_eq!(summary["steps"][3]["rows_out"], 4);
        noetl.cli(&["sql", "UPDATE customers SET name = 'Grace H' WHERE id = 2; FLUSH"]);
        assert_eq!(noetl.sql("SELECT * FROM best"), ["Grace H,13.00"]);
        assert_views_carry_on(&noetl);
    }
}

/// Each change meets stored state of every layout, and the last row makes some of it expire.
fn assert_views_carry_on(noetl: &Noetl) {
    noetl.sql(
        "DELETE FROM layouts.items WHERE id IN (1, 2); INSERT INTO layouts.items VALUES (5, 2, 1, 1);
         INSERT INTO layouts.log VALUES (1, 5, '2026-01-01 00:00:05'), (2, 9, '2026-01-01 00:00:06'); FLUSH;
         INSERT INTO layouts.log VALUES (1, 3, '2026-01-01 00:05:00'); FLUSH",
    );
    for (query, number) in noetl.read("views.txt").lines().zip(1..) {
        let [mut stored, mut computed] =
            [&format!("SELECT * FROM layout{number}"), query].map(|query| noetl.sql(query));
        stored.sort();
        computed.sort();
        assert!(!stored.is_empty(), "{query}");
        assert_eq!(stored, computed, "{query}");
    }
}
