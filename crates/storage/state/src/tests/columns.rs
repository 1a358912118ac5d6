//! Reads by column, among random writes and merges, against a `BTreeMap`.

use std::{collections::BTreeMap, sync::Arc};

use arrow::{
    array::{ArrayRef, AsArray, Int64Array, StringArray},
    datatypes::{DataType, Int64Type},
};
use futures::TryStreamExt;
use noetl_core::ErrorKind;
use object_store::ObjectStoreExt;
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::{TestPipeline, keeping};
use crate::{ColumnRequest, ColumnScan, Entries, Scanned, Snapshot, WriteBatch, run_path};

const TABLE: u64 = 4;
const VNODES: u16 = 5;

/// The key's number, and the value's, if it has one.
type Row = (i64, Option<i64>);
type Model = BTreeMap<Vec<u8>, Row>;

/// Keys of one vnode differ only past what an index keeps of them.
fn key(id: i64) -> Vec<u8> {
    let vnode = (id % i64::from(VNODES)) as u16;
    [&vnode.to_be_bytes()[..], &[7; 70][..usize::from(vnode == 1) * 70], &id.to_be_bytes()].concat()
}

fn rows_of(entries: &Entries) -> Vec<Row> {
    let number = |bytes: &[u8]| bytes.last_chunk().map(|last| i64::from_be_bytes(*last));
    let pairs = entries.keys.iter().zip(entries.values.iter());
    pairs.map(|(key, value)| (number(key).unwrap(), number(value))).collect()
}

fn wanted() -> Vec<(usize, DataType)> {
    vec![(0, DataType::Int64), (1, DataType::Int64), (2, DataType::Utf8)]
}

fn columns_of(rows: &[Row]) -> Vec<ArrayRef> {
    vec![
        Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.0))),
        Arc::new(Int64Array::from_iter(rows.iter().map(|row| row.1))),
        Arc::new(StringArray::from_iter(rows.iter().map(|row| Some(format!("{}", row.1? % 300))))),
    ]
}

fn rows_in(columns: &[ArrayRef]) -> Vec<Row> {
    let [ids, values] = [0, 1].map(|column| columns[column].as_primitive::<Int64Type>());
    let rows: Vec<_> = ids.values().iter().copied().zip(values).collect();
    assert!(columns == columns_of(&rows));
    rows
}

fn pipeline() -> TestPipeline {
    let mut pipeline = TestPipeline::new(None, &[]);
    pipeline.decoders.insert(TABLE, Arc::new(|entries| Ok(columns_of(&rows_of(entries)))));
    pipeline
}

fn write(pipeline: &TestPipeline, model: &mut Model, count: usize, random: &mut StdRng) {
    let (mut batch, shift) = (WriteBatch::default(), [0, 40, 50, 60][random.random_range(0..4)]);
    for _ in 0..count {
        let id = random.random_range(0..30_000);
        if random.random_bool(0.2) {
            batch.delete(&key(id));
            model.remove(&key(id));
            continue;
        }
        let value = random.random_bool(0.9).then(|| random.random::<i64>() >> shift);
        batch.put(&key(id), &value.map_or(vec![], |n| [&[0; 100][..], &n.to_be_bytes()].concat()));
        model.insert(key(id), (id, value));
    }
    pipeline.state.table(TABLE).write(pipeline.epoch, batch);
}

/// The rows in order, and how many came by column.
async fn scan(
    snapshot: &Snapshot,
    request: &ColumnRequest,
) -> noetl_core::Result<(Vec<Row>, usize)> {
    let (mut rows, mut by_column) = (Vec::new(), 0);
    for (part, vnodes) in [0..2, 2..VNODES].into_iter().enumerate() {
        let keys = vnodes.start.to_be_bytes().to_vec()..vnodes.end.to_be_bytes().to_vec();
        let share = ColumnScan::new(snapshot, TABLE).share(request.clone(), (part, 2), keys);
        for scanned in share.try_collect::<Vec<_>>().await? {
            rows.extend(match scanned {
                Scanned::Rows(entries) => rows_of(&entries),
                Scanned::Columns(columns, count) => {
                    by_column += count;
                    rows_in(&columns)
                }
            });
        }
    }
    rows.sort_by_key(|row| key(row.0));
    Ok((rows, by_column))
}

/// Goes through the live table as a backfill does. Gives the same as [`scan`].
async fn walk(pipeline: &TestPipeline, step: usize) -> (Vec<Row>, usize) {
    let (table, mut rows, mut by_column) = (pipeline.state.table(TABLE), Vec::new(), 0);
    for vnode in 0..VNODES {
        let (mut from, below) = (vnode.to_be_bytes().to_vec(), (vnode + 1).to_be_bytes());
        loop {
            let last =
                match table.first_columns(&from[..]..&below[..], &wanted(), step).await.unwrap() {
                    Some(slice) => {
                        assert!((1..=step).contains(&slice.rows));
                        by_column += slice.rows;
                        rows.extend(rows_in(&slice.columns));
                        slice.last_key
                    }
                    None => match table.scan(&from, Some(&below)).next(step).await.unwrap() {
                        Some(entries) => {
                            rows.extend(rows_of(&entries));
                            entries.keys.iter().last().unwrap().to_vec()
                        }
                        None => break,
                    },
                };
            from = [last, vec![0]].concat();
        }
    }
    (rows, by_column)
}

#[tokio::test]
async fn reads_by_column_give_the_current_rows() {
    let (mut scanned_by_column, mut walked_by_column) = (0, 0);
    for seed in 0..3 {
        let (mut pipeline, mut model) = (pipeline(), Model::new());
        let random = &mut StdRng::seed_from_u64(seed);
        for round in 0..6 {
            let count = if round == 0 { 40_000 } else { [1, 10, 3000][random.random_range(0..3)] };
            write(&pipeline, &mut model, count, random);
            let expected: Vec<_> = model.values().copied().collect();
            let (rows, by_column) = walk(&pipeline, random.random_range(200..3000)).await;
            assert!(rows == expected, "seed {seed}, round {round}");
            walked_by_column += by_column;

            pipeline.commit().await;
            if round == 0 || random.random_bool(0.3) {
                pipeline.merge(0..pipeline.runs.len(), keeping(&[1])).await;
            }
            let least = random.random_range(0..30_000);
            let ids = if random.random() { 0..=i64::MAX } else { least..=least + 500 };
            let request = ColumnRequest { columns: wanted(), ranges: vec![(0, ids.clone())] };
            let (rows, by_column) = scan(&pipeline.cold(None), &request).await.unwrap();
            let within = |rows: Vec<Row>| {
                Vec::from_iter(rows.into_iter().filter(|row| ids.contains(&row.0)))
            };
            assert!(within(rows) == within(expected), "seed {seed}, round {round}");
            scanned_by_column += by_column;
        }
        let distinct =
            ColumnScan::new(&pipeline.cold(None), TABLE).distinct_counts().await.unwrap();
        assert!((0.7..1.3).contains(&(distinct[0] as f64 / model.len() as f64)), "{distinct:?}");
    }
    assert!(
        scanned_by_column.min(walked_by_column) > 10_000,
        "{scanned_by_column} {walked_by_column}"
    );
}

#[tokio::test]
async fn a_damaged_chunk_is_reported_with_the_object() {
    let mut pipeline = pipeline();
    write(&pipeline, &mut Model::new(), 1000, &mut StdRng::seed_from_u64(1));
    pipeline.commit().await;
    pipeline.merge(0..pipeline.runs.len(), keeping(&[1])).await;
    let (run, request) = (&pipeline.runs[0], ColumnRequest { columns: wanted(), ranges: vec![] });
    let snapshot = pipeline.cold(None);
    let index = snapshot.reader(0).index().await.unwrap();
    let directory = snapshot.reader(0).directory(&index.sections[0]).await.unwrap();

    let path = run_path(run.lease, run.sequence);
    let mut bytes = pipeline.objects.get(&path).await.unwrap().bytes().await.unwrap().to_vec();
    assert!(bytes.ends_with(b"\x02\0\0\0NRUN"));
    bytes[directory.chunks[1].offset as usize + 20] ^= 1;
    pipeline.objects.put(&path, bytes.into()).await.unwrap();
    let error = scan(&pipeline.cold(None), &request).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Corrupt);
    assert!(error.message().contains(path.as_ref()), "{error}");
}
