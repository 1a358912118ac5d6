//! Counts past 2^63, which a few joins of repeated rows can reach.

use noetl_pb::{Aggregate, Join, Node, SortKey, TopN, aggregate::Phase, node::Op};

use super::{call, harness::Harness};

const HALF: i64 = 1 << 62;
const INPUT: &[&str] = &["bigint"; 2];

fn count() -> Aggregate {
    Aggregate { calls: vec![call("count", &[], "bigint")], ..Aggregate::default() }
}

async fn assert_overflows(mut harness: Harness, second: &str) {
    harness.step(&["1", "1"], HALF).await.unwrap();
    let error = harness.step(&["1", second], HALF).await.unwrap_err();
    assert_eq!(error.sqlstate(), Some("22003"), "{error}");
}

#[tokio::test]
async fn a_count_that_overflows_is_an_error() {
    let order = vec![SortKey { column: 1, ..SortKey::default() }];
    let top = TopN { order, limit: Some(1), ..TopN::default() };
    let join = Join {
        left_keys: vec![0],
        right_keys: vec![0],
        nulls_equal: vec![false],
        output: vec![0, 1],
        kind: noetl_pb::join::Kind::Inner.into(),
        ..Join::default()
    };
    let phase = |phase: Phase| {
        let op = Op::Aggregate(Aggregate { phase: phase.into(), ..count() });
        Node { op: Some(op), ..Node::default() }
    };
    for second in ["1", "0"] {
        assert_overflows(Harness::new(Op::Aggregate(count()), &[INPUT]).await, second).await;
        assert_overflows(Harness::new(Op::TopN(top.clone()), &[INPUT]).await, second).await;
        assert_overflows(Harness::new(Op::Join(join.clone()), &[INPUT; 2]).await, second).await;
        let phases =
            vec![(phase(Phase::Partial), &[INPUT][..]), (phase(Phase::Final), &[&["bytea"]])];
        assert_overflows(Harness::chain(phases).await, second).await;
    }
}
