mod buckets;
mod files;
mod http;

use std::{fs, sync::Arc};

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryStreamExt, future, stream};
use noetl_core::{ErrorKind, Result, Settings};
use noetl_playbook::{SourceTool, StepKind};
use noetl_proto::Column;
use serde_json::json;
use tempfile::TempDir;

use crate::*;

/// A folder that holds a test's files and credentials.
struct Site {
    dir: TempDir,
    environment: Environment,
}

impl Site {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        let credentials_dir = Some(dir.path().to_owned());
        let environment = Environment {
            settings: Arc::new(Settings { credentials_dir, ..Settings::for_dir(dir.path()) }),
            base_dir: dir.path().to_owned(),
            any_file: true,
            workload: json!({}),
            step: dir.path().display().to_string(),
            identity: String::new(),
        };
        Self { dir, environment }
    }

    fn put(&self, name: &str, contents: &str) {
        let path = self.dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    fn get(&self, name: &str) -> String {
        fs::read_to_string(self.dir.path().join(name)).unwrap()
    }

    fn source(&self, tool: &str) -> Reader {
        let tool = step(&format!("kind: source, for_each: t, tool: {{{tool}}}"));
        let StepKind::Source(step) = tool else { unreachable!() };
        Reader { source: source(&step.tool, &self.environment).unwrap(), tool: step.tool }
    }

    async fn sink(&self, tool: &str, mode: Mode, incarnation: &str) -> Result<Box<dyn Sink>> {
        let tool = step(&format!("kind: sink, upstream: t, tool: {{{tool}}}"));
        let StepKind::Sink(step) = tool else { unreachable!() };
        let setup = SinkSetup {
            columns: vec![Column::new("id", "bigint"), Column::new("name", "text")],
            key: Some(vec![0]),
            mode,
            delivery: Delivery::ExactlyOnce,
            incarnation: incarnation.to_owned(),
        };
        let mut sink = sink(&step.tool, setup, &self.environment)?;
        sink.prepare().await.map(|()| sink)
    }
}

fn step(keys: &str) -> StepKind {
    let text = format!("[{{step: t, kind: table, schema: {{id: int}}}}, {{step: s, {keys}}}]");
    let (mut playbook, diagnostics) = noetl_playbook::parse(&text, "test.yaml");
    diagnostics.into_result().unwrap();
    playbook.steps.remove(1).kind
}

struct Reader {
    tool: SourceTool,
    source: Arc<dyn Source>,
}

impl Reader {
    /// For each piece, its values of one column and its resume token.
    async fn pieces(&self, column: &str, resume: Option<Bytes>) -> Result<Vec<(String, Bytes)>> {
        let mut decoder = decoder(&self.tool, &[Column::new(column, "text")], Default::default())?;
        let pieces = self.source.open(&Variables::default(), resume).await?;
        let decode = |piece| {
            let Piece::Data { chunk, resume, .. } = piece else { unreachable!() };
            let decoded = decoder.decode(&chunk)?;
            let values = (0..decoded.rows).map(|row| noetl_types::row_text(&decoded.columns, row));
            Ok((values.collect(), resume))
        };
        pieces.try_collect::<Vec<_>>().await?.into_iter().map(decode).collect()
    }

    /// Such as `(1)(2)`, or else the error.
    async fn ids_after(&self, resume: Option<Bytes>) -> String {
        match self.pieces("id", resume).await {
            Ok(pieces) => pieces.into_iter().map(|piece| piece.0).collect(),
            Err(error) => format!("{error:?}"),
        }
    }

    async fn ids(&self) -> String {
        self.ids_after(None).await
    }
}

/// A negative id is a retraction.
fn changes(epoch: u64, ids: &[i64]) -> SinkBatch {
    let columns: [(&str, ArrayRef); 2] = [
        ("id", Arc::new(Int64Array::from_iter_values(ids.iter().map(|id| id.abs())))),
        ("name", Arc::new(StringArray::from_iter_values(ids.iter().map(|_| "x")))),
    ];
    SinkBatch {
        name: format!("sink-{epoch}"),
        epoch,
        rows: RecordBatch::try_from_iter(columns).unwrap(),
        weights: ids.iter().map(|id| id.signum()).collect(),
        pop: None,
    }
}

async fn replace(sink: &mut Box<dyn Sink>, ids: &[i64]) -> u64 {
    sink.replace(rows(ids), future::ok(()).boxed()).await.unwrap()
}

fn rows(ids: &[i64]) -> stream::BoxStream<'static, Result<RecordBatch>> {
    stream::iter([Ok(changes(0, ids).rows)]).boxed()
}

fn lost_lease() -> future::BoxFuture<'static, Result<()>> {
    future::err(noetl_core::Error::conflict("it has a new driver")).boxed()
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in {text}");
}

/// This checks addresses only, and connects to nothing.
#[test]
fn link_local_addresses_are_refused_unless_allowed() {
    let strict = Settings::for_dir("d");
    let lax = Settings { allow_link_local: true, ..strict.clone() };
    for address in ["169.254.1.2", "::ffff:169.254.1.2", "fe80::1"] {
        let address = address.parse().unwrap();
        assert_eq!(guard::check_address(&strict, address).unwrap_err().kind(), ErrorKind::Denied);
        assert_eq!(guard::check_address(&lax, address), Ok(()));
    }
    assert_eq!(guard::check_address(&strict, [10, 0, 0, 1].into()), Ok(()));
}
