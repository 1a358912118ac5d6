//! GROUP BY, in one phase and in two.

use noetl_pb::{Aggregate, AggregateCall, Node, SortKey, aggregate::Phase, node::Op};

use super::{
    Row, call, fold,
    fuzz::{Fuzz, ValueDomain},
    grouped,
    harness::{Harness, bound},
    row, sorted, text,
};

fn node(plan: Aggregate) -> Node {
    Node { op: Some(Op::Aggregate(plan)), ..Node::default() }
}

#[tokio::test]
async fn equals_recomputation() {
    for seed in 0..64 {
        let mut fuzz = Fuzz::new(seed);
        let (append_only, two_phases, expires) = (fuzz.flip(), fuzz.flip(), seed % 4 == 1);
        let group = if expires { vec![0, 1] } else { fuzz.one_of(&[vec![], vec![0], vec![1, 0]]) };
        let second = if expires { "timestamp" } else { "bigint" };
        let types = ["text", second, "integer", "boolean", "text", "numeric", "double precision"];
        let argument = |column: u32| [(column, types[column as usize])];
        let mut calls = vec![
            call("count", &[], "bigint"),
            call("count", &argument(2), "bigint"),
            call("sum", &argument(2), "bigint"),
            call("sum", &argument(5), "numeric"),
            call("sum", &argument(6), "double precision"),
            call("bool_and", &argument(3), "boolean"),
            call("bool_or", &argument(3), "boolean"),
        ];
        calls.extend(
            ["bit_and", "bit_or", "bit_xor"].map(|name| call(name, &argument(2), "integer")),
        );
        if append_only || !two_phases {
            for column in [2, 4, 6] {
                calls.extend(
                    ["min", "max"]
                        .map(|name| call(name, &argument(column), types[column as usize])),
                );
            }
        }
        if !two_phases {
            let order =
                vec![SortKey { column: 5, descending: fuzz.flip(), nulls_first: fuzz.flip() }];
            calls.push(AggregateCall { order, ..call("array_agg", &argument(2), "integer[]") });
            calls.push(call("string_agg", &[(4, "text"), (4, "text")], "text"));
            calls.push(AggregateCall {
                distinct: true,
                ..call("array_agg", &argument(2), "integer[]")
            });
            calls.extend(
                [1, 2, 3].map(|index| AggregateCall { distinct: true, ..calls[index].clone() }),
            );
        }
        calls.iter_mut().for_each(|call| call.filter = fuzz.one_of(&[None, None, Some(3)]));

        let whole = Aggregate {
            group: group.clone(),
            calls: calls.clone(),
            append_only,
            distribution: (0..group.len().min(1) as u32).collect(),
            expire: bound(1).filter(|_| expires),
            ..Aggregate::default()
        };
        let mut harness = if two_phases {
            let partial = Aggregate { phase: Phase::Partial.into(), ..whole.clone() };
            let keys = (0..group.len() as u32).collect();
            let last = Aggregate { phase: Phase::Final.into(), group: keys, ..whole };
            let between = [crate::pick(&types, &group), vec!["bytea"]].concat();
            Harness::chain(vec![(node(partial), &[&types]), (node(last), &[&between])]).await
        } else {
            Harness::new(Op::Aggregate(whole), &[&types]).await
        };

        let model = |tables: &[Vec<Row>]| {
            let mut groups = grouped(&tables[0], &group);
            if group.is_empty() {
                groups.entry(Vec::new()).or_default();
            }
            let result = |call: &AggregateCall, rows: &[Row]| {
                let values =
                    call.arguments.iter().map(|&column| SortKey { column, ..SortKey::default() });
                fold(
                    call,
                    &sorted(
                        rows.to_vec(),
                        &call.order.iter().copied().chain(values).collect::<Vec<_>>(),
                    ),
                )
            };
            let rows = groups.iter().map(|(key, rows)| {
                text(key).into_iter().chain(calls.iter().map(|call| result(call, rows))).collect()
            });
            rows.collect()
        };
        let mut columns = [4, 4, 20, 2, 10, 5, 30].map(ValueDomain::Below);
        if expires {
            columns[1] = ValueDomain::Time;
        }
        fuzz.run(&mut harness, &[(&columns, append_only)], usize::from(group.is_empty()), model)
            .await;
    }
}

async fn global(functions: &[(&str, &str)], of: &str) -> Harness {
    let calls = functions.iter().map(|(name, result)| call(name, &[(0, of)], result)).collect();
    Harness::new(Op::Aggregate(Aggregate { calls, ..Aggregate::default() }), &[&[of]]).await
}

/// Each step is a value, its weight, and the result after it.
async fn expect(mut harness: Harness, steps: &[(&str, i64, &str)]) {
    for (value, weight, result) in steps {
        harness.step(&[value], *weight).await.unwrap();
        assert_eq!(harness.shown(), *result, "after {weight} of {value}");
        harness.restart();
    }
}

#[tokio::test]
async fn special_floats_come_and_go() {
    let harness =
        global(&[("sum", "float8"), ("max", "float8"), ("var_pop", "float8")], "float8").await;
    let steps = [
        ("1.5", 1, "1.5,1.5,0"),
        ("Infinity", 1, "Infinity,Infinity,NaN"),
        ("NaN", 1, "NaN,NaN,NaN"),
        ("NaN", -1, "Infinity,Infinity,NaN"),
        ("-Infinity", 1, "NaN,Infinity,NaN"),
        ("Infinity", -1, "-Infinity,1.5,NaN"),
        ("-Infinity", -1, "1.5,1.5,0"),
        ("1.5", -1, "NULL,NULL,NULL"),
    ];
    expect(harness, &steps).await;
}

#[tokio::test]
async fn float_sums_do_not_drift() {
    let steps = [
        ("5e-324", 1, "5e-324"),
        ("0.1", 1, "0.1"),
        ("1e300", 1, "1e+300"),
        ("-0.30000000000000004", 2, "1e+300"),
        ("1e300", -1, "-0.5000000000000001"),
        ("-0.30000000000000004", -2, "0.1"),
        ("0.1", -1, "5e-324"),
    ];
    expect(global(&[("sum", "float8")], "float8").await, &steps).await;
}

#[tokio::test]
async fn variance_is_exact_far_from_zero() {
    let harness = global(&[("var_samp", "float8"), ("stddev_pop", "float8")], "float8").await;
    let steps = [("1000000000000001", 1, "NULL,0"), ("1000000000000004", 1, "4.5,1.5")];
    expect(harness, &steps).await;
    for of in ["bigint", "numeric(20,2)", "numeric"] {
        let harness = global(&[("var_samp", "numeric"), ("stddev_pop", "numeric")], of).await;
        expect(harness, &steps).await;
    }
}

#[tokio::test]
async fn exact_types_have_postgresql_results() {
    let harness = global(&[("sum", "numeric"), ("avg", "numeric")], "bigint").await;
    let most = "9223372036854775807";
    expect(harness, &[(most, 2, "18446744073709551614,9223372036854775807")]).await;
    let harness = global(&[("sum", "numeric(38,2)"), ("avg", "numeric")], "numeric(6,2)").await;
    expect(harness, &[("0.5", 2, "1.00,0.5"), ("1", 1, "2.00,0.66666666666666666667")]).await;
    let harness =
        global(&[("sum", "interval"), ("avg", "interval"), ("max", "interval")], "interval").await;
    expect(
        harness,
        &[("1 mon", 1, "1 mon,1 mon,1 mon"), ("2 days", 1, "1 mon 2 days,16 days,1 mon")],
    )
    .await;
}

#[tokio::test]
async fn a_failing_result_is_named_or_recorded() {
    let huge = "9".repeat(46);
    let cases = [
        (call("sum", &[(1, "numeric")], "numeric"), 13, "22003"),
        (call("single_value", &[(1, "numeric")], "numeric"), 1, "21000"),
    ];
    for (call, copies, sqlstate) in cases {
        for continue_on_error in [false, true] {
            let plan =
                Aggregate { group: vec![0], calls: vec![call.clone()], ..Aggregate::default() };
            let node = Node { continue_on_error, ..node(plan) };
            let mut harness = Harness::chain(vec![(node, &[&["text", "numeric"]])]).await;
            harness.step(&["eu", &huge], 1).await.unwrap();
            let outcome = harness.step(&["eu", &huge], copies).await;
            if !continue_on_error {
                let error = outcome.unwrap_err();
                assert_eq!(error.sqlstate(), Some(sqlstate));
                assert!(error.to_string().starts_with("row (eu): "), "{error}");
                continue;
            }
            assert_eq!(harness.shown(), "eu,NULL");
            harness.restart();
            harness.step(&["eu", &huge], -copies).await.unwrap();
            assert_eq!(harness.shown(), format!("eu,{huge}"));
            assert_eq!(harness.signals.take_report().errors.len(), 1);
        }
    }
}

#[tokio::test]
async fn deleting_the_least_value_loads_little_of_the_group() {
    let mut harness = global(&[("min", "bigint")], "bigint").await;
    harness.push(0, &(0..5000).map(|value| (row(&[value]), 1)).collect::<Vec<_>>()).await;
    harness.barrier().await;
    let whole = harness.memory_bytes();
    harness.evict();
    harness.step(&["0"], -1).await.unwrap();
    assert_eq!(harness.shown(), "1");
    assert!(harness.memory_bytes() < whole / 50);
}

#[tokio::test]
async fn a_result_that_ends_the_epoch_unchanged_is_not_emitted() {
    let mut harness = global(&[("max", "bigint")], "bigint").await;
    harness.step(&["5"], 1).await.unwrap();
    let before = harness.emitted;
    harness.push(0, &[(row(&[9]), 1)]).await;
    harness.push(0, &[(row(&[9]), -1), (row(&[1]), 1)]).await;
    harness.barrier().await;
    assert_eq!(harness.emitted, before);
}
