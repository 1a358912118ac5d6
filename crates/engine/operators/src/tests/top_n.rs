//! Top-N, with offsets, ties and ranks.

use noetl_pb::{SortKey, TopN, node::Op};

use super::{
    Row, compare,
    fuzz::{Fuzz, ValueDomain},
    grouped,
    harness::{Harness, bound},
    row, sorted, text,
};

#[tokio::test]
async fn equals_recomputation() {
    for seed in 0..180 {
        let mut fuzz = Fuzz::new(seed);
        let expires = seed % 6 == 1;
        let plan = TopN {
            partition: if expires {
                vec![0, 1]
            } else {
                fuzz.one_of(&[vec![], vec![0], vec![0, 1]])
            },
            order: vec![SortKey { column: 2, descending: fuzz.flip(), nulls_first: fuzz.flip() }],
            offset: fuzz.one_of(&[0, 0, 1, 14]),
            limit: fuzz.one_of(&[Some(1), Some(1), Some(3), Some(20), Some(0), None]),
            with_ties: fuzz.one_of(&[true, false, false]),
            emit_rank: fuzz.flip(),
            append_only: fuzz.flip(),
            expire: bound(1).filter(|_| expires),
        };
        let model = |tables: &[Vec<Row>]| {
            let mut shown = Vec::new();
            for rows in grouped(&tables[0], &plan.partition).into_values() {
                let rows = sorted(rows, &plan.order);
                for (place, row) in rows.iter().enumerate() {
                    let ahead =
                        rows.partition_point(|other| compare(&plan.order, other, row).is_lt());
                    let rank = if plan.with_ties { ahead } else { place } as u64 + 1;
                    if rank > plan.offset
                        && plan.limit.is_none_or(|limit| rank <= plan.offset + limit)
                    {
                        let rank = plan.emit_rank.then(|| Some(rank.to_string()));
                        shown.push(text(row).into_iter().chain(rank).collect());
                    }
                }
            }
            shown
        };
        let types = ["bigint", if expires { "timestamp" } else { "bigint" }, "bigint"];
        let mut harness = Harness::new(Op::TopN(plan.clone()), &[&types]).await;
        let second = if expires { ValueDomain::Time } else { ValueDomain::Below(8) };
        let columns = [ValueDomain::Below(3), second, ValueDomain::Below(fuzz.one_of(&[3, 40]))];
        fuzz.run(&mut harness, &[(&columns, plan.append_only)], 0, model).await;
    }
}

#[tokio::test]
async fn deleting_a_top_row_loads_little_of_the_partition() {
    let plan = TopN { order: vec![SortKey::default()], limit: Some(3), ..TopN::default() };
    let mut harness = Harness::new(Op::TopN(plan), &[&["bigint"]]).await;
    harness.push(0, &(0..5000).map(|value| (row(&[value]), 1)).collect::<Vec<_>>()).await;
    harness.barrier().await;
    let whole = harness.memory_bytes();
    harness.evict();
    harness.step(&["1"], -1).await.unwrap();
    assert_eq!((harness.shown(), harness.emitted), ("0;2;3".into(), 5));
    assert!(harness.memory_bytes() < whole / 50);
}
