//! The operators with little or no state.

use noetl_pb::{
    DynamicFilter, Expr, Filter, Hop, Literal, Node, Now, Project, Repeat, Unnest, Values,
    expr::Kind, node::Op,
};
use rand::Rng;

use super::{Row, apply, column, fuzz::Fuzz, harness::Harness, row, text};

fn quotient() -> Expr {
    apply("/", vec![column(0, "bigint"), column(1, "bigint")], "bigint")
}

#[tokio::test]
async fn a_failing_expression_names_its_row() {
    let mut harness =
        Harness::new(Op::Project(Project { exprs: vec![quotient()] }), &[&["bigint"; 2]]).await;
    let error = harness.step(&["7", "0"], 1).await.unwrap_err();
    assert_eq!(error.to_string(), "step `view`: row (7, 0): division by zero");
}

#[tokio::test]
async fn a_failing_expression_can_be_null_and_recorded_once() {
    let positive = apply(">", vec![quotient(), column(1, "bigint")], "boolean");
    let project = (Op::Project(Project { exprs: vec![quotient()] }), "4;NULL");
    for (op, result) in [project, (Op::Filter(Filter { predicate: Some(positive) }), "8,2")] {
        let node = Node { op: Some(op), continue_on_error: true, ..Node::default() };
        let mut harness = Harness::chain(vec![(node, &[&["bigint"; 2]])]).await;
        harness.push(0, &[(row(&[7, 0]), 2), (row(&[8, 2]), 1), (row(&[7, 0]), -1)]).await;
        let mut shown: Vec<_> = harness.shown().split(';').map(str::to_owned).collect();
        shown.sort();
        assert_eq!(shown.join(";"), result);
        let errors = harness.signals.take_report().errors;
        assert_eq!(errors.iter().map(|error| &error.row[..]).collect::<Vec<_>>(), ["(7, 0)"]);
    }
}

#[tokio::test]
async fn values_are_emitted_once() {
    let literal = |text: &str| Expr {
        r#type: "text".into(),
        kind: Some(Kind::Literal(Literal { text: Some(text.into()) })),
    };
    let rows = ["a", "b"].map(|text| Project { exprs: vec![literal(text)] }).to_vec();
    let mut harness = Harness::new(Op::Values(Values { rows }), &[]).await;
    harness.barrier().await;
    harness.restart();
    harness.barrier().await;
    assert_eq!(harness.shown(), "a;b");
}

#[tokio::test]
async fn a_filter_on_the_clock_writes_only_when_a_row_crosses_it() {
    let plan = DynamicFilter {
        column: 0,
        comparison: ">".into(),
        distribution: vec![0],
        follows_clock: true,
    };
    let mut harness = Harness::new(Op::DynamicFilter(plan), &[&["bigint"], &["bigint"]]).await;
    harness.push(0, &[(row(&[10]), 1), (row(&[20]), 1)]).await;
    // Each time comes after a restart, and so with no retraction. The clock also goes back.
    let steps = [
        (5, "10;20", true),
        (7, "10;20", false),
        (12, "20", true),
        (19, "20", false),
        (3, "10;20", true),
    ];
    for (time, shown, writes) in steps {
        harness.push(1, &[(row(&[time]), 1)]).await;
        harness.barrier().await;
        assert_eq!((&harness.shown()[..], harness.commit().await), (shown, writes), "at {time}");
        harness.restart();
    }
}

#[tokio::test]
async fn now_is_one_row_and_stores_nothing() {
    let mut harness = Harness::new(Op::Now(Now {}), &[]).await;
    for time in [5, 9, 2] {
        harness.barrier.time_micros = time;
        harness.barrier().await;
        assert_eq!((harness.shown(), harness.commit().await), (time.to_string(), false));
    }
}

#[tokio::test]
async fn hop_gives_each_window_that_holds_a_row() {
    let plan = Hop { time_column: 0, slide_micros: 4, size_micros: 10 };
    let mut harness = Harness::new(Op::Hop(plan), &[&["timestamp"]]).await;
    harness.push(0, &[(row(&[-1]), 1), (row(&[8]), 1), (vec![None], 1)]).await;
    assert_eq!(harness.shown(), "-1,-4,6;-1,-8,2;8,0,10;8,4,14;8,8,18");

    let plan = Hop { time_column: 0, slide_micros: 1, size_micros: 20_000 };
    let mut harness = Harness::new(Op::Hop(plan), &[&["timestamp"]]).await;
    harness.push(0, &[(row(&[0]), 1)]).await;
    assert_eq!(harness.emitted, 20_000);
}

#[tokio::test]
async fn unnest_pads_the_shorter_array() {
    let plan = Unnest { columns: vec![0, 2] };
    let mut harness = Harness::new(Op::Unnest(plan), &[&["integer[]", "text", "text[]"]]).await;
    harness.step(&["{1,2}", "x", "{a}"], 2).await.unwrap();
    harness.step(&["NULL", "y", "{}"], 1).await.unwrap();
    harness.step(&["{1,2}", "x", "{a}"], -1).await.unwrap();
    assert_eq!(harness.shown(), "1,x,a;2,x,NULL");
}

#[tokio::test]
async fn repeat_multiplies_weights() {
    let mut harness = Harness::new(Op::Repeat(Repeat {}), &[&["bigint"; 2]]).await;
    harness
        .push(
            0,
            &[(row(&[1, 2]), 2), (row(&[2, 0]), 1), (vec![Some(3), None], 1), (row(&[1, 1]), -1)],
        )
        .await;
    assert_eq!(harness.shown(), "1;1;1");
}

#[tokio::test]
async fn a_dynamic_filter_equals_recomputation() {
    for seed in 0..40 {
        let mut fuzz = Fuzz::new(seed);
        let comparison = ["<", "<=", ">", ">="][seed as usize % 4];
        let plan = DynamicFilter {
            column: 1,
            comparison: comparison.into(),
            distribution: vec![0],
            follows_clock: false,
        };
        let mut harness =
            Harness::new(Op::DynamicFilter(plan), &[&["bigint"; 2], &["bigint"]]).await;
        let (mut rows, mut limit) = (Vec::<Row>::new(), None::<Row>);
        for _ in 0..30 {
            let mut value =
                || fuzz.random.random_bool(0.9).then(|| fuzz.random.random_range(-5..5));
            let (new_row, new_limit) = (vec![value(), value()], value().map(|_| vec![value()]));
            harness.push(0, &[(new_row.clone(), 2)]).await;
            rows.extend([new_row.clone(), new_row]);
            if fuzz.flip() {
                let old = std::mem::replace(&mut limit, new_limit.clone());
                for change in
                    new_limit.map(|row| (row, 1)).into_iter().chain(old.map(|row| (row, -1)))
                {
                    harness.push(1, &[change]).await;
                }
            }
            if fuzz.random.random_bool(0.1) {
                harness.spill().await;
            }
            let gone = rows.swap_remove(fuzz.random.random_range(0..rows.len()));
            harness.push(0, &[(gone, -1)]).await;
            harness.barrier().await;

            let passes = |row: &&Row| match (row[1], limit.as_ref().and_then(|limit| limit[0])) {
                (Some(value), Some(limit)) if value == limit => comparison.ends_with('='),
                (Some(value), Some(limit)) => (value < limit) == comparison.starts_with('<'),
                _ => false,
            };
            let mut expected: Vec<_> = rows.iter().filter(passes).map(|row| text(row)).collect();
            expected.sort();
            assert_eq!(harness.result(), expected, "seed {seed}");
            match fuzz.random.random_range(0..20) {
                0 => harness.evict(),
                1 => harness.restart(),
                _ => {}
            }
        }
    }
}
