//! Writes that are uploaded before their barrier.

use futures::FutureExt;
use noetl_core::{Epoch, MemoryLimit};

use super::{TestPipeline, keeping, read_all};
use crate::WriteBatch;

const TABLE: u64 = 4;

fn batch(key: u8, value: Option<u8>) -> WriteBatch {
    let mut batch = WriteBatch::default();
    match value {
        Some(value) => batch.put(&[0, 0, key], &[value]),
        None => batch.delete(&[0, 0, key]),
    }
    batch
}

/// Under this limit, every write is too much to buffer.
fn pipeline() -> TestPipeline {
    TestPipeline::within(None, &[], MemoryLimit::new(20))
}

async fn shown(table: crate::StateTable) -> Vec<(u8, u8)> {
    let pairs = read_all(table.scan(&[], None), 10).await.unwrap();
    pairs.into_iter().map(|(key, value)| (key[2], value[0])).collect()
}

#[tokio::test]
async fn spilled_writes_are_read_in_order_and_count_only_once_committed() {
    let mut pipeline = pipeline();
    let table = pipeline.state.table(TABLE);
    for (key, value) in [(1, Some(1)), (2, Some(1)), (1, Some(2)), (2, None), (3, Some(1))] {
        table.write_and_spill(pipeline.state.open_epoch(), batch(key, value)).await.unwrap();
        assert_eq!(pipeline.state.buffered_bytes(), 0);
    }
    pipeline.epoch = 7;
    table.write(7, batch(3, Some(3)));
    assert_eq!(shown(table.clone()).await, [(1, 2), (3, 3)]);
    assert_eq!(shown(pipeline.cold(None).table(TABLE)).await, []);

    pipeline.commit().await;
    assert!(pipeline.runs.len() == 6 && pipeline.runs.iter().all(|run| run.max_epoch == 7));
    assert_eq!(shown(pipeline.cold(None).table(TABLE)).await, [(1, 2), (3, 3)]);
    pipeline.merge(0..6, keeping(&[1])).await;
    assert_eq!(shown(table).await, [(1, 2), (3, 3)]);
}

#[tokio::test]
async fn an_actor_that_is_past_a_barrier_spills_only_after_its_commit() {
    let mut pipeline = pipeline();
    let (table, barrier): (_, Epoch) = (pipeline.state.table(TABLE), 5);
    pipeline.state.close(barrier);
    table.write(barrier, batch(1, Some(1)));
    let mut ahead = Box::pin(table.write_and_spill(barrier + 1, batch(1, Some(2))));
    assert!((&mut ahead).now_or_never().is_none());
    // Another actor has yet to reach the barrier.
    table.write_and_spill(1, batch(2, Some(1))).await.unwrap();
    assert!((&mut ahead).now_or_never().is_none());

    pipeline.epoch = barrier;
    pipeline.commit().await;
    ahead.await.unwrap();
    assert_eq!(pipeline.state.buffered_bytes(), 0);
    assert_eq!(shown(pipeline.cold(None).table(TABLE)).await, [(1, 1), (2, 1)]);
    pipeline.commit().await;
    assert_eq!(shown(pipeline.cold(None).table(TABLE)).await, [(1, 2), (2, 1)]);
}
