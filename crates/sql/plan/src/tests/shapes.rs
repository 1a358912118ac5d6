use noetl_pb::node::Op;

use super::{Tables, assert_plan, plan, try_plan, try_plan_with};
use crate::{Builder, Staging, plan_view};

#[test]
fn an_aggregate_combines_rows_before_its_exchange() {
    assert_plan(
        "SELECT shop, sum(units) FROM sales GROUP BY shop",
        &["Aggregate sum by shop", "[by shop] Pre-aggregate sum(units) by shop", "from sales"],
    );
}

#[test]
fn an_aggregate_stays_where_its_input_is_hashed_by_a_group_column() {
    assert_plan(
        "SELECT stars, shop, count(*) FROM notes GROUP BY 1, 2",
        &["Aggregate count(*) by stars, shop", "from notes"],
    );
}

#[test]
fn comma_joins_get_keys_and_filters_reach_their_tables() {
    assert_plan(
        "SELECT n.stars FROM notes n, views v, shops s, sales a
         WHERE v.page = a.id AND a.shop = s.id AND s.id = n.shop AND s.zone = 3",
        &[
            "Inner join on id = page",
            "[by id] Inner join on id = shop",
            "Inner join on shop = id",
            "from notes",
            "Project id",
            "Filter zone = 3",
            "from shops",
            "[by shop] from sales",
            "[by page] from views",
        ],
    );
}

#[test]
fn a_chain_of_lookups_is_joined_from_its_far_end() {
    let last_join =
        |sql| plan(sql).1.lines().find(|line| line.contains("join")).unwrap().to_owned();
    for sql in [
        "SELECT page, name FROM views, sales, shops WHERE page = sales.id AND shop = shops.id",
        "SELECT page, units FROM views, sales WHERE page = id
         AND shop IN (SELECT shop FROM notes GROUP BY shop HAVING min(stars) > 3)",
    ] {
        assert!(last_join(sql).ends_with("Inner join on page = id"), "{}", plan(sql).1);
    }
}

#[test]
fn a_key_that_every_branch_of_an_or_has_is_the_join_key() {
    assert_plan(
        "SELECT units FROM sales a, shops s
         WHERE a.shop = s.id AND zone = 1 AND units > 5 OR a.shop = s.id AND zone = 2",
        &[
            "Inner join on shop = id where (zone = 1 AND units > 5) OR zone = 2",
            "[by shop] from sales",
            "Filter zone = 1 OR zone = 2",
            "from shops",
        ],
    );
}

#[test]
fn a_correlated_aggregate_becomes_one_grouped_join() {
    assert_plan(
        "SELECT id FROM sales a WHERE units > (SELECT avg(units) FROM sales b WHERE b.shop = a.shop)",
        &[
            "Inner join on shop = shop where units::numeric > avg",
            "[by shop] from sales",
            "Aggregate avg by shop",
            "[by shop] Pre-aggregate avg(units) by shop",
            "Project shop, units",
            "from sales",
        ],
    );
}

#[test]
fn a_lookup_by_primary_key_is_a_left_join() {
    assert_plan(
        "SELECT id, (SELECT name FROM shops s WHERE s.id = a.shop) FROM sales a",
        &["Left join on shop = id", "[by shop] from sales", "from shops"],
    );
}

#[test]
fn in_is_a_semi_join_and_not_in_needs_no_keyless_join() {
    assert_plan(
        "SELECT id FROM shops WHERE id IN (SELECT shop FROM notes)",
        &["Semi join on id = shop", "from shops", "from notes"],
    );
    assert_plan(
        "SELECT id FROM shops WHERE id NOT IN (SELECT shop FROM notes)",
        &[
            "Project id",
            "Dynamic filter compared > the second input's value",
            "Project id, CASE WHEN id IS NULL THEN 1 ELSE 2 END AS compared",
            "Anti join on id = shop",
            "from shops",
            "from notes",
            "[broadcast] Project coalesce(max, 0) AS compared",
            "Aggregate max(doubt)",
            "[gather] Project CASE WHEN shop IS NULL THEN 2 ELSE 1 END AS doubt",
            "from notes",
        ],
    );
    assert_plan(
        "SELECT id FROM shops WHERE id NOT IN (SELECT id FROM sales)",
        &["Anti join on id = id", "from shops", "from sales"],
    );
}

#[test]
fn comparisons_with_the_clock_are_dynamic_filters() {
    for test in ["sold > now() - INTERVAL '1 hour'", "now() - sold < INTERVAL '1 hour'"] {
        assert_plan(
            &format!("SELECT id FROM sales WHERE {test}"),
            &[
                "Project id",
                "Dynamic filter sold > the second input's value",
                "from sales",
                "[broadcast] Project now - '01:00:00' AS compared",
                "Now",
            ],
        );
    }
}

#[test]
fn a_bounded_rank_is_a_top_n() {
    assert_plan(
        "SELECT id FROM (SELECT id, row_number() OVER (PARTITION BY shop ORDER BY units DESC) AS r
                         FROM sales) t WHERE r <= 3",
        &["Project id", "Top 3 per shop ordered by units DESC", "[by shop] from sales"],
    );
}

#[test]
fn hopping_windows_share_panes_and_free_closed_ones() {
    assert_plan(
        "SELECT page, window_start, window_end, count(*)
         FROM HOP(views, at, INTERVAL '2 seconds', INTERVAL '10 seconds') GROUP BY 1, 2, 3",
        &[
            "Project page, window_start, window_start + '00:00:10' AS window_end, count",
            "Aggregate count by page, window_start; append-only; \
             frees window_start 11.999s behind the watermark",
            "[by page, window_start] Project page, window_start#2 AS window_start, partial",
            "Hop window_start into windows of 10s, every 2s",
            "Pre-aggregate count(*) by page, window_start",
            "Project page, tumble(at, '00:00:02') AS window_start",
            "from views",
        ],
    );
}

#[test]
fn an_interval_join_frees_both_sides() {
    assert_plan(
        "SELECT v.page FROM views v JOIN clicks c
         ON c.page = v.page AND c.at BETWEEN v.at AND v.at + INTERVAL '1 minute'",
        &[
            "Inner join on page = page where right.at >= left.at \
             AND right.at <= (left.at + '00:01:00'); append-only; \
             frees left at 60s behind the watermark; frees right at 0s behind the watermark",
            "[by page] from views",
            "[by page] from clicks",
        ],
    );
}

#[test]
fn a_repeated_subquery_is_computed_once() {
    let (_, nodes) = try_plan(
        "WITH totals AS (SELECT shop, sum(units) AS n FROM sales GROUP BY shop)
         SELECT a.shop, b.shop AS other FROM totals a JOIN totals b ON a.n = b.n",
    )
    .unwrap();
    let phases = nodes.iter().filter(|node| matches!(node.op, Some(Op::Aggregate(_))));
    assert_eq!(phases.count(), 2);
}

#[test]
fn a_repeated_expression_is_computed_once_unless_it_is_guarded() {
    let uses = |sql| plan(sql).1.matches("zone").count();
    assert_eq!(uses("SELECT 9 / zone + 1 AS n FROM shops WHERE 9 / zone > 1 AND 9 / zone < 5"), 1);
    assert_eq!(uses("SELECT 9 / zone + 1 AS n FROM shops WHERE zone <> 0 AND 9 / zone < 5"), 3);
}

#[test]
fn both_uses_of_a_cte_choose_the_same_of_its_tied_rows() {
    let sql = "WITH top AS (SELECT * FROM notes ORDER BY stars LIMIT 1)
               SELECT a.shop, b.words FROM top a, top b";
    assert_eq!(plan(sql).1.matches("Top 1 ordered by stars, shop, words").count(), 1);
}

#[test]
fn is_distinct_from_binds_tighter_than_and() {
    let sql = "SELECT id FROM shops WHERE zone IS DISTINCT FROM 1 AND id > 2";
    assert_plan(sql, &["Project id", "Filter zone IS DISTINCT FROM 1 AND id > 2", "from shops"]);
}

#[test]
fn each_table_is_opened_once_for_just_the_columns_used() {
    let mut tables = Tables::default();
    let sql = "SELECT a.id FROM sales a, big_sales b, shops WHERE a.id = b.id";
    plan_view(sql, &mut tables, &mut Builder::new(1)).unwrap();
    assert_eq!(tables.opened, [("sales".to_owned(), vec![0, 2]), ("shops".to_owned(), vec![])]);
}

#[test]
fn keys_are_followed_through_the_plan() {
    for (sql, key) in [
        ("SELECT name, id FROM shops", Some(vec![1])),
        ("SELECT name FROM shops", None),
        ("SELECT count(*) FROM shops", Some(vec![])),
        ("SELECT count(*), zone FROM shops GROUP BY zone", Some(vec![1])),
        ("SELECT name, a.id FROM sales a JOIN shops s ON s.id = a.shop", Some(vec![1])),
        ("SELECT s.id FROM sales a JOIN shops s ON s.id = a.shop", None),
        ("SELECT s.id FROM sales a JOIN shops s ON s.id = a.id", Some(vec![0])),
        ("SELECT s.id FROM sales a LEFT JOIN shops s ON s.id = a.id", None),
        ("SELECT s.id, a.id AS b FROM sales a FULL JOIN shops s ON s.id = a.shop", None),
        ("SELECT DISTINCT ON (shop) stars, shop FROM notes", Some(vec![1])),
        ("SELECT id FROM shops UNION ALL SELECT id FROM sales", None),
    ] {
        assert_eq!(plan(sql).0.key.map(|key| key.columns), key, "{sql}");
    }
}

#[test]
fn columns_are_named_as_in_postgres() {
    let sql = "SELECT id::text, upper(name), 1 + 1, CASE WHEN true THEN 1 END, '1'::int,
                      (SELECT max(stars) FROM notes), zone AS \"Zone\" FROM shops";
    let names: Vec<_> = plan(sql).0.columns.into_iter().map(|column| column.name).collect();
    assert_eq!(names, ["id", "upper", "?column?", "case", "int4", "max", "Zone"]);
}

#[test]
fn a_rebuilt_view_keeps_its_stored_rows_only_under_the_same_layout() {
    let mut builder = Builder::new(1);
    let mut store = |sql, reuse| {
        let stream = plan_view(sql, &mut Tables::default(), &mut builder).unwrap();
        builder.materialize(&stream, Some(Staging { reuse })).1
    };
    let first = store("SELECT id, zone FROM shops", None);
    let filtered = store("SELECT id, zone FROM shops WHERE zone > 1", Some(first.clone()));
    let widened = store("SELECT id, zone, name FROM shops", Some(first.clone()));
    assert_eq!(filtered.node, first.node);
    assert_ne!(widened.node, first.node);
}

#[test]
fn a_null_offset_reads_neither_the_value_nor_the_default() {
    for offset in ["NULL", "nullif(1, 1)"] {
        let text = plan(&format!("SELECT lag(zone, {offset}, 7) OVER (ORDER BY id) FROM shops")).1;
        assert!(text.contains("NULL") && !text.contains("zone") && !text.contains('7'), "{text}");
    }
}

#[test]
fn a_shifted_time_is_no_key_where_an_overflow_becomes_null() {
    let sql = "SELECT sold + INTERVAL '1 day' AS due, count(*) FROM sales GROUP BY sold";
    assert!(plan(sql).0.key.is_some());
    assert!(try_plan_with(sql, true).unwrap().0.key.is_none());
}
