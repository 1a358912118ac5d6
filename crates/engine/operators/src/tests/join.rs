//! Every kind of join, with and without a condition, keys and expiry.

use noetl_pb::{Join, join::Kind, node::Op};

use super::{
    Row, TextRow, apply, column,
    fuzz::{Fuzz, ValueDomain},
    harness::{Harness, bound},
    row, text,
};

const KINDS: [Kind; 7] =
    [Kind::Inner, Kind::Left, Kind::Right, Kind::Full, Kind::Semi, Kind::Anti, Kind::Mark];

/// The join computed from scratch. Both sides have three columns. The condition, if any, is that
/// the left's last column is less than the right's.
fn model(plan: &Join, left: &[Row], right: &[Row]) -> Vec<TextRow> {
    let matches = |l: &Row, r: &Row| {
        let equal = plan.left_keys.iter().zip(&plan.nulls_equal).all(|(key, nulls_equal)| {
            l[*key as usize] == r[*key as usize] && (*nulls_equal || l[*key as usize].is_some())
        });
        equal && (plan.condition.is_none() || (l[2].is_some() && l[2] < r[2]))
    };
    let (kind, nulls, mut rows) = (plan.kind(), vec![None; 3], Vec::<TextRow>::new());
    for l in left {
        let partners: Vec<&Row> = right.iter().filter(|r| matches(l, r)).collect();
        match (kind, partners.is_empty()) {
            (Kind::Mark, none) => rows.push([text(l), text(&[Some(i64::from(!none))])].concat()),
            (Kind::Semi, false) | (Kind::Anti | Kind::Left | Kind::Full, true) => {
                rows.push([text(l), text(&nulls)].concat());
            }
            (Kind::Anti, false) => {}
            _ => rows.extend(partners.into_iter().map(|r| [text(l), text(r)].concat())),
        }
    }
    if matches!(kind, Kind::Right | Kind::Full) {
        let alone = right.iter().filter(|r| !left.iter().any(|l| matches(l, r)));
        rows.extend(alone.map(|r| [text(&nulls), text(r)].concat()));
    }
    rows.iter().map(|row| crate::pick(row, &plan.output)).collect()
}

#[tokio::test]
async fn equals_recomputation() {
    for seed in 0..168 {
        let mut fuzz = Fuzz::new(seed);
        let (kind, expires) = (KINDS[seed as usize % 7], seed % 4 == 1);
        let keys =
            if expires { vec![0, 1] } else { fuzz.one_of(&[vec![0], vec![0], vec![1, 0], vec![]]) };
        let outputs = match kind {
            Kind::Semi | Kind::Anti => [vec![2, 0, 1], vec![0], vec![]],
            Kind::Mark => [vec![0, 1, 2, 3], vec![3, 1], vec![3]],
            _ => [vec![0, 1, 2, 3, 4, 5], vec![5, 0], vec![1]],
        };
        let less = apply("<", vec![column(2, "bigint"), column(5, "bigint")], "boolean");
        let plan = Join {
            kind: kind.into(),
            nulls_equal: keys.iter().map(|_| fuzz.flip()).collect(),
            left_keys: keys.clone(),
            right_keys: keys,
            condition: fuzz.flip().then_some(less),
            output: fuzz.one_of(&outputs),
            left_append_only: fuzz.one_of(&[true, false, false]),
            right_append_only: fuzz.one_of(&[true, false, false]),
            left_expire: bound(1).filter(|_| expires),
            right_expire: bound(1).filter(|_| expires),
        };
        let types = ["text", if expires { "timestamp" } else { "bigint" }, "bigint"];
        let mut harness = Harness::new(Op::Join(plan.clone()), &[&types, &types]).await;
        let second = if expires { ValueDomain::Time } else { ValueDomain::Below(3) };
        let columns =
            &[ValueDomain::Below(if expires { 2 } else { 12 }), second, ValueDomain::Below(6)][..];
        let inputs = [(columns, plan.left_append_only), (columns, plan.right_append_only)];
        fuzz.run(&mut harness, &inputs, 0, |tables| model(&plan, &tables[0], &tables[1])).await;
    }
}

#[tokio::test]
async fn changing_one_row_of_a_huge_key_loads_only_its_partners() {
    let plan = Join {
        kind: Kind::Full.into(),
        left_keys: vec![0],
        right_keys: vec![0],
        output: vec![1, 3],
        ..Join::default()
    };
    let mut harness = Harness::new(Op::Join(plan), &[&["bigint"; 2], &["bigint"; 2]]).await;
    for first in [0, 5000] {
        harness
            .push(0, &(first..first + 5000).map(|id| (row(&[7, id]), 1)).collect::<Vec<_>>())
            .await;
    }
    harness.push(1, &[(row(&[7, 1]), 1)]).await;
    harness.barrier().await;
    let (whole, emitted) = (harness.memory_bytes(), harness.emitted);
    harness.restart();
    harness.step(&["7", "123"], -1).await.unwrap();
    assert_eq!((harness.emitted, harness.result().len()), (emitted + 1, 9999));
    assert!(harness.memory_bytes() < whole / 50);
}

#[tokio::test]
async fn appended_rows_that_nothing_reads_leave_memory() {
    let plan = Join {
        left_keys: vec![0],
        right_keys: vec![0],
        output: vec![1],
        left_append_only: true,
        ..Join::default()
    };
    let mut harness = Harness::new(Op::Join(plan), &[&["bigint"; 2], &["bigint"]]).await;
    harness.push(0, &(0..5000).map(|id| (row(&[id % 10, id]), 1)).collect::<Vec<_>>()).await;
    let before = harness.memory_bytes();
    harness.barrier().await;
    assert!(harness.memory_bytes() < before / 10);
    harness.push(1, &[(row(&[3]), 1)]).await;
    assert_eq!(harness.result().len(), 500);
}
