//! Window functions, over every kind of frame.

use noetl_pb::{AggregateCall, SortKey, Window, WindowCall, node::Op, window_call::Units};

use super::{
    Row, call, compare, fold,
    fuzz::{Fuzz, ValueDomain},
    grouped,
    harness::Harness,
    sorted, text,
};

/// The result for one row of a sorted partition.
fn model(window: &WindowCall, key: SortKey, rows: &[Row], at: usize) -> Option<String> {
    let call = window.call.as_ref().unwrap();
    let mut groups = vec![0; rows.len()];
    for row in 1..rows.len() {
        groups[row] =
            groups[row - 1] + i64::from(compare(&[key], &rows[row - 1], &rows[row]).is_ne());
    }
    let distance = |row: usize| match (window.units(), rows[at][1], rows[row][1]) {
        (Units::Rows, ..) => row as i64 - at as i64,
        (Units::Groups, ..) => groups[row] - groups[at],
        (Units::Range, Some(own), Some(other)) => {
            if key.descending {
                own - other
            } else {
                other - own
            }
        }
        (Units::Range, ..) => (groups[row] - groups[at]) * 1000,
    };
    let within = window.start.unwrap_or(i64::MIN)..=window.end.unwrap_or(i64::MAX);
    // An offset from NULL leads to the other NULLs.
    let both_null =
        |row: usize| window.units() == Units::Range && rows[at][1].or(rows[row][1]).is_none();
    let frame = (0..rows.len()).filter(|row| both_null(*row) || within.contains(&distance(*row)));
    let frame: Vec<Row> = frame.map(|row| rows[row].clone()).collect();
    let moved = |by: i64| rows.get(at.wrapping_add_signed(by as isize));
    let number = match call.function.as_str() {
        "row_number" => Some(at as i64 + 1),
        "rank" => Some(groups.partition_point(|group| *group < groups[at]) as i64 + 1),
        "dense_rank" => Some(groups[at] + 1),
        "lag" => moved(-window.offset).map_or(rows[at][0], |row| row[2]),
        "lead" => moved(window.offset)?[2],
        "first_value" => frame.first()?[2],
        "last_value" => frame.last()?[2],
        "nth_value" => frame.get(window.offset as usize - 1)?[2],
        _ => return fold(call, &frame),
    };
    number.map(|number| number.to_string())
}

fn random_call(fuzz: &mut Fuzz) -> WindowCall {
    let value = [(2, "bigint")];
    let mut calls = vec![
        call("lag", &[(2, "bigint"), (0, "bigint")], "bigint"),
        call("sum", &value, "numeric"),
        AggregateCall { filter: Some(3), ..call("count", &[], "bigint") },
        AggregateCall { filter: Some(3), ..call("array_agg", &value, "bigint[]") },
    ];
    calls.extend(["row_number", "rank", "dense_rank"].map(|name| call(name, &[], "bigint")));
    let of_value = ["lead", "first_value", "last_value", "nth_value", "min", "max"];
    calls.extend(of_value.map(|name| call(name, &value, "bigint")));
    let starts = [None, None, Some(-3), Some(-1), Some(0), Some(2)];
    let ends = [Some(-2), Some(0), Some(0), Some(0), Some(1), Some(3), None];
    let default_frame = WindowCall {
        call: Some(fuzz.one_of(&calls)),
        offset: fuzz.one_of(&[1, 2, 5]),
        units: Units::Range.into(),
        start: None,
        end: Some(0),
    };
    if fuzz.one_of(&[true, false, false]) {
        return default_frame;
    }
    WindowCall {
        units: fuzz.one_of(&[Units::Rows, Units::Range, Units::Groups]).into(),
        start: fuzz.one_of(&starts),
        end: fuzz.one_of(&ends),
        ..default_frame
    }
}

#[tokio::test]
async fn equals_recomputation() {
    for seed in 0..700 {
        let mut fuzz = Fuzz::new(seed);
        let key = SortKey { column: 1, descending: fuzz.flip(), nulls_first: fuzz.flip() };
        let plan = Window {
            partition: vec![0],
            order: vec![key],
            calls: (0..fuzz.one_of(&[1, 2, 3])).map(|_| random_call(&mut fuzz)).collect(),
        };
        let whole = |tables: &[Vec<Row>]| {
            let mut shown = Vec::new();
            for rows in grouped(&tables[0], &plan.partition).into_values() {
                let rows = sorted(rows, &plan.order);
                for (at, row) in rows.iter().enumerate() {
                    let results = plan.calls.iter().map(|call| model(call, key, &rows, at));
                    shown.push(text(row).into_iter().chain(results).collect());
                }
            }
            shown
        };
        let order_type = fuzz.one_of(&["bigint", "numeric", "float8"]);
        let mut harness =
            Harness::new(Op::Window(plan.clone()), &[&["bigint", order_type, "bigint", "boolean"]])
                .await;
        let columns =
            [fuzz.one_of(&[2, 3, 30]), fuzz.one_of(&[2, 12, 90]), 10, 2].map(ValueDomain::Below);
        fuzz.run(&mut harness, &[(&columns, false)], 0, whole).await;
    }
}
