//! What a Decode does with the records that it cannot parse.
//!
//! One that is set aside stays until it is mended. How that shows depends on the source:
//!
//! | source | the record goes when |
//! |---|---|
//! | each read returns every row | a later read is complete |
//! | `for_each` | its parent's chunk is retracted |
//! | each read adds to the last, and the table has a key | a good record with its key comes |

use std::collections::{HashMap, HashSet};

use arrow::{
    array::{Array, ArrayRef, AsArray},
    datatypes::Int16Type,
};
use noetl_codec::{KeyCodec, Rows};
use noetl_connect::{Chunk, DecodeOptions, Decoded, Decoder, SourceConfig, SourceConnector};
use noetl_core::{Error, Result};
use noetl_pb::{Column, Node, decode::Control, node::Op};
use noetl_stream::{
    OperatorContext,
    set_aside::{BadRow, SetAside, row_json},
};
use noetl_types::types;

use crate::Ingest;

const UPSERT: i16 = noetl_connect::Operation::Upsert as i16;
const TRUNCATE: i16 = noetl_connect::Operation::Truncate as i16;

pub(crate) struct Rejects {
    set_aside: SetAside,
    goes_on: bool,
    is_captured: bool,
    /// Each read returns every row.
    is_replaced: bool,
    key: Option<Key>,
}

/// The key of the table that the Decode feeds.
struct Key {
    positions: Vec<u32>,
    columns: Vec<Column>,
    codec: KeyCodec,
    /// Parses just those columns, which a bad record may well have right.
    decoder: Box<dyn Decoder>,
}

/// What is known of a bad record whose key could be read.
struct Keyed {
    id: Vec<u8>,
    json: String,
    position: i64,
    is_delete: bool,
}

impl Rejects {
    pub(crate) fn new(
        ingest: &Ingest,
        context: &OperatorContext,
        spec: &noetl_pb::Decode,
        tool: &dyn SourceConnector,
    ) -> Result<Self> {
        let nodes = || ingest.pipeline_of(context.node.id).into_iter().flat_map(|p| p.nodes());
        let config = ingest.source_config(context.node.id, spec.source_node)?;
        let is_replaced = !tool.capabilities().endless
            && config.is_some_and(|SourceConfig { step, .. }| {
                !step.drain && step.incremental.is_none() && step.for_each.is_none()
            });
        let key = nodes().find_map(|node| table_key(node, &context.node)).map(|positions| {
            let columns: Vec<_> =
                positions.iter().map(|at| context.node.columns[*at as usize].clone()).collect();
            let codec = KeyCodec::new(&types(&columns)?);
            let options = DecodeOptions { key: spec.key.clone(), ..DecodeOptions::default() };
            let decoder = tool.decoder(&columns, options)?;
            Ok::<_, Error>(Key { positions, columns, codec, decoder })
        });
        Ok(Self {
            set_aside: SetAside::new(context),
            goes_on: context.node.continue_on_error,
            is_captured: spec.control() == Control::Cdc,
            is_replaced,
            key: key.transpose()?,
        })
    }

    /// Takes the bad records out of `decoded`. `parent` tells equal records of a `for_each` apart.
    pub(crate) async fn take(
        &mut self,
        chunk: &Chunk,
        decoded: &mut Decoded,
        weight: i64,
        parent: &[u8],
    ) -> Result<()> {
        let keys = match &mut self.key {
            Some(key) if !decoded.rejected.is_empty() => key.of_rejected(chunk, decoded)?,
            _ => Vec::new(),
        };
        let truncated_at = self.is_captured.then(|| last_truncate(decoded)).flatten();
        if truncated_at.is_some() {
            self.set_aside.clear();
        }
        let mut keys = keys.into_iter();
        let mut last_bad = HashMap::new();
        for (error, record) in std::mem::take(&mut decoded.rejected) {
            let Some(keyed) = keys.next().flatten() else {
                self.reject(error, &record, weight, parent)?;
                continue;
            };
            if Some(keyed.position) < truncated_at {
                continue;
            }
            if keyed.is_delete && self.is_captured {
                // It deletes a row that was just as bad, and so never reached the table.
                self.set_aside.mend([&keyed.id[..]].into_iter()).await?;
                continue;
            }
            // Only captured changes come again after a failure, so only they wait to be mended.
            if !self.goes_on && !self.is_captured {
                return Err(error);
            }
            let (id, key, whole) = (&keyed.id[..], keyed.json, record.clone());
            self.set_aside.add(BadRow { id, key, whole, text: &record, copies: 1 }, error)?;
            last_bad.insert(keyed.id, keyed.position);
        }
        self.mend(decoded, &last_bad).await
    }

    /// For a record with no known key.
    pub(crate) fn reject(
        &self,
        error: Error,
        record: &str,
        weight: i64,
        parent: &[u8],
    ) -> Result<()> {
        let id = &[parent, record.as_bytes()].concat();
        if weight < 0 {
            self.set_aside.retract(id, -weight);
            return Ok(());
        }
        if !self.goes_on {
            return Err(error);
        }
        let (key, whole) = (String::new(), record.to_owned());
        self.set_aside.add(BadRow { id, key, whole, text: record, copies: weight }, error)
    }

    /// `last_bad` has the position of each key's last bad record in the same chunk.
    async fn mend(&mut self, good: &Decoded, last_bad: &HashMap<Vec<u8>, i64>) -> Result<()> {
        let key = self.key.as_ref().filter(|_| !self.is_replaced && self.set_aside.may_have_rows());
        let Some(key) = key else { return Ok(()) };
        let columns: Vec<_> =
            key.positions.iter().map(|at| good.columns[*at as usize].clone()).collect();
        let ids = key.ids(&columns, good.rows)?;
        // An update that leaves a large value out would take it from a row that the table missed.
        let unchanged = self.is_captured.then(|| &good.columns[good.columns.len() - 2]);
        let mends = |row: &usize| {
            unchanged.is_none_or(|unchanged| unchanged.is_null(*row))
                && last_bad.get(ids.get(*row)).is_none_or(|bad| *bad < good.positions.value(*row))
        };
        self.set_aside.mend((0..good.rows).filter(mends).map(|row| ids.get(row))).await
    }

    pub(crate) fn barrier(&self, read: Option<u64>, is_complete: bool) {
        if let Some(read) = read.filter(|_| self.is_replaced) {
            self.set_aside.follow_read(read, is_complete);
        }
    }
}

/// The position of a captured chunk's last `TRUNCATE`.
fn last_truncate(changes: &Decoded) -> Option<i64> {
    let operations = changes.columns.last()?.as_primitive_opt::<Int16Type>()?;
    Some(changes.positions.value(operations.values().iter().rposition(|op| *op == TRUNCATE)?))
}

/// The key of `node`, if that is a table which takes the rows of `decode` as they are.
fn table_key(node: &Node, decode: &Node) -> Option<Vec<u32>> {
    let Some(Op::Table(table)) = &node.op else { return None };
    let key =
        &table.layout.as_ref().filter(|_| node.inputs.iter().any(|i| i.node == decode.id))?.key;
    let is_parsed = |at: &u32| decode.columns.get(*at as usize).is_some_and(|c| !c.hidden);
    (!key.is_empty() && key.iter().all(is_parsed)).then(|| key.clone())
}

impl Key {
    fn ids(&self, columns: &[ArrayRef], rows: usize) -> Result<Rows> {
        let mut ids = Rows::default();
        self.codec.encode(columns, rows, &mut ids)?;
        Ok(ids)
    }

    /// The key of each bad record, in order. The records that have a good key and are not among
    /// the good rows are, in order, the bad records that the key's decoder does not reject too.
    fn of_rejected(&mut self, chunk: &Chunk, whole: &Decoded) -> Result<Vec<Option<Keyed>>> {
        let keys = self.decoder.decode(chunk)?;
        let (columns, control) = keys.columns.split_at(self.columns.len());
        let ids = self.ids(columns, keys.rows)?;
        let operations = control.last().and_then(|column| column.as_primitive_opt::<Int16Type>());
        let good: HashSet<i64> = whole.positions.values().iter().copied().collect();
        let keyless: HashSet<&str> = keys.rejected.iter().map(|(_, record)| &record[..]).collect();
        let has_key = |(_, record): &&(Error, String)| !keyless.contains(&record[..]);
        let rows: Vec<_> =
            (0..keys.rows).filter(|row| !good.contains(&keys.positions.value(*row))).collect();
        if rows.len() != whole.rejected.iter().filter(has_key).count() {
            return Ok(Vec::new());
        }
        let keyed = |row| Keyed {
            id: ids.get(row).to_vec(),
            json: row_json(self.columns.iter().map(|c| c.name.as_str()).zip(columns), row),
            position: keys.positions.value(row),
            is_delete: operations.is_some_and(|operations| operations.value(row) != UPSERT),
        };
        let mut rows = rows.into_iter();
        let next = |bad| if has_key(&bad) { rows.next().map(keyed) } else { None };
        Ok(whole.rejected.iter().map(next).collect())
    }
}
