mod buckets;
mod files;
mod http;
mod with;

use std::{fs, sync::Arc};

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use noetl_connect::*;
use noetl_core::{ErrorKind, Result, Settings};
use noetl_options::{Checker, Diagnostics, yaml};
use noetl_pb::Column;
use serde_json::json;
use tempfile::TempDir;

use crate::builtin;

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
            shared: Default::default(),
            records: Arc::new(LocalRecords::default()),
            columns: Vec::new(),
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
        let tool = tool_of(&builtin().sources, tool);
        Reader { source: tool.source(&self.environment).unwrap(), tool }
    }

    async fn sink(&self, tool: &str, mode: Mode, incarnation: &str) -> Result<Box<dyn Sink>> {
        let setup = SinkSetup {
            columns: vec![Column::new("id", "bigint"), Column::new("name", "text")],
            key: Some(vec![0]),
            mode,
            delivery: Delivery::ExactlyOnce,
            incarnation: incarnation.to_owned(),
        };
        let mut sink = tool_of(&builtin().sinks, tool).sink(setup, &self.environment)?;
        sink.prepare().await.map(|()| sink)
    }
}

fn tool_of<C: ?Sized + 'static>(kinds: &Kinds<C>, keys: &str) -> Tool<C> {
    let mut diagnostics = Diagnostics::new("test.yaml");
    let step = yaml::read(&format!("{{for_each: t, tool: {{{keys}}}}}"), &mut diagnostics).unwrap();
    let mut checker = Checker::new(&mut diagnostics);
    checker.allow_variables_of(&step);
    let checked = checker.check("tool", step.get("tool").unwrap(), &kinds.shape());
    diagnostics.into_result().unwrap();
    kinds.tool(&serde_json::from_value(checked.unwrap()).unwrap()).unwrap()
}

struct Reader {
    tool: Tool<dyn SourceConnector>,
    source: Arc<dyn Source>,
}

impl Reader {
    /// For each piece, its values of one column and its offset.
    async fn pieces(&self, column: &str, resume: Option<Bytes>) -> Result<Vec<(String, Bytes)>> {
        let mut decoder = self.tool.decoder(&[Column::new(column, "text")], Default::default())?;
        let pieces = self.source.open(&Variables::default(), &Split::default(), resume).await?;
        let decode = |piece| {
            let Piece { chunk, offset } = piece;
            let decoded = decoder.decode(&chunk)?;
            let values = (0..decoded.rows).map(|row| noetl_types::row_text(&decoded.columns, row));
            Ok((values.collect(), offset))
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
fn changes(ids: &[i64]) -> SinkBatch {
    let columns: [(&str, ArrayRef); 2] = [
        ("id", Arc::new(Int64Array::from_iter_values(ids.iter().map(|id| id.abs())))),
        ("name", Arc::new(StringArray::from_iter_values(ids.iter().map(|_| "x")))),
    ];
    SinkBatch::new(
        RecordBatch::try_from_iter(columns).unwrap(),
        ids.iter().map(|id| id.signum()).collect(),
    )
}

/// One batch for each row, so that every sink is shown to take a stream.
fn rows(ids: &[i64]) -> SinkBatches {
    stream::iter(ids.to_vec()).map(|id| Ok(changes(&[id]))).boxed()
}

fn range(epoch: u64) -> EpochRange {
    EpochRange { name: format!("sink-{epoch}"), epochs: epoch..=epoch }
}

async fn deliver(sink: &mut Box<dyn Sink>, epoch: u64, batches: SinkBatches) -> Result<()> {
    let written = sink.write(&range(epoch), batches).await?;
    sink.commit(&range(epoch), vec![written], None).await
}

async fn replace(sink: &mut Box<dyn Sink>, ids: &[i64]) {
    deliver(sink, 1, rows(ids)).await.unwrap();
}

async fn write_and_abort(sink: &mut Box<dyn Sink>, ids: &[i64]) {
    let written = sink.write(&range(1), rows(ids)).await.unwrap();
    sink.abort(vec![written]).await.unwrap();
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
