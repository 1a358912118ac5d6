//! Event-time operators keep only what the watermark has left open, also when they spill.

use noetl_pb::{HoldBack, Session, TemporalJoin, node::Op, temporal_join::AsOf};

use super::{
    harness::{Harness, bound},
    row,
};

const COLUMNS: &[&str] = &["bigint", "timestamp"];

async fn push(harness: &mut Harness, input: usize, times: &[i64]) {
    for time in times {
        harness.push(input, &[(row(&[1, *time]), 1)]).await;
        harness.spill().await;
    }
}

async fn close(harness: &mut Harness, watermark: i64) -> usize {
    harness.barrier().await;
    harness.restart();
    harness.set_watermark(watermark);
    harness.barrier().await;
    harness.stored_entries().await
}

#[tokio::test]
async fn rows_that_are_held_back_come_out_once() {
    let plan = HoldBack { closed: bound(1), distribution: vec![0] };
    let mut harness = Harness::new(Op::HoldBack(plan), &[COLUMNS]).await;
    push(&mut harness, 0, &[3, 5, 5, 10]).await;
    harness.push(0, &[(row(&[1, 3]), -1)]).await;
    assert_eq!((close(&mut harness, 10).await, harness.shown()), (1, "1,5;1,5".into()));
    assert_eq!((close(&mut harness, 12).await, harness.emitted), (0, 2));
}

#[tokio::test]
async fn a_session_is_freed_once_no_row_can_join_it() {
    let plan = Session { partition: vec![0], time_column: 1, gap_micros: 2, expire: bound(1) };
    let mut harness = Harness::new(Op::Session(plan), &[COLUMNS]).await;
    push(&mut harness, 0, &[1, 4]).await;
    close(&mut harness, 6).await;
    push(&mut harness, 0, &[6]).await;
    assert_eq!(close(&mut harness, 10).await, 0);
    assert_eq!(harness.shown(), "1,1,1,3;1,4,4,8;1,6,4,8");
}

#[tokio::test]
async fn an_as_of_join_keeps_only_the_last_closed_right_row() {
    let as_of = AsOf { left_time: 1, comparison: ">=".into(), right_time: 1, expire: bound(1) };
    let plan = TemporalJoin {
        left_keys: vec![0],
        right_keys: vec![0],
        is_outer: false,
        as_of: Some(as_of),
    };
    let mut harness = Harness::new(Op::TemporalJoin(plan), &[COLUMNS, COLUMNS]).await;
    push(&mut harness, 0, &[1, 5]).await;
    push(&mut harness, 1, &[2, 4, 7]).await;
    assert_eq!(close(&mut harness, 10).await, 1);
    push(&mut harness, 0, &[11]).await;
    assert_eq!(harness.shown(), "1,11,1,7;1,5,1,4");
}

#[tokio::test]
async fn a_lookup_join_stores_no_left_row() {
    let plan = TemporalJoin { left_keys: vec![0], right_keys: vec![0], ..TemporalJoin::default() };
    let mut harness = Harness::new(Op::TemporalJoin(plan), &[COLUMNS, COLUMNS]).await;
    push(&mut harness, 0, &[1, 2]).await;
    push(&mut harness, 1, &[9]).await;
    assert_eq!((close(&mut harness, 0).await, harness.shown()), (1, "1,1,1,9;1,2,1,9".into()));
}
