//! Under `incremental`, a parent's read adds to its earlier ones. Those are stored only to be
//! retracted with the parent, so a read neither loads nor rewrites them.

use noetl_connect::Chunk;
use noetl_core::Result;
use noetl_pb::{Column, Node, Pipeline, node::Op};
use noetl_stream::Output;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{ForEach, parent::Counted};

/// Between the positions of two reads. A chunk has no more rows than bytes, unless it is compressed.
const GAP: i64 = 1 << 32;

/// For each of the parent's columns, whether any reader takes it. A new reader rebuilds the source.
pub(super) fn shown_columns(
    pipeline: Option<&Pipeline>,
    node: u64,
    parent: &[Column],
) -> Vec<bool> {
    let reads_it =
        |own: &&Node| matches!(&own.op, Some(Op::Decode(spec)) if spec.source_node == node);
    let readers: Vec<_> = pipeline.into_iter().flat_map(Pipeline::nodes).filter(reads_it).collect();
    let is_shown = |column: &Column| {
        let mut taken = readers.iter().flat_map(|reader| &reader.columns);
        readers.is_empty() || taken.any(|own| !own.hidden && own.name == column.name)
    };
    parent.iter().map(is_shown).collect()
}

impl ForEach {
    pub(super) async fn append(
        &mut self,
        key: &[u8],
        current: Counted,
        mut chunks: Vec<Chunk>,
        out: &mut dyn Output,
    ) -> Result<()> {
        let parent = self.store.parent(key);
        let (emitted, segments) = (parent.emitted.replace(current.clone()), parent.segments);
        if parent.next_position == 0 && emitted.is_some() {
            let last = self.store.chunks(key, 0).await?.pop();
            self.store.parent(key).next_position = last.map_or(0, |last| last.position + GAP);
        }
        // The rows carry their parent's columns. In a drain, a `for_each` further down must see them again.
        if let Some(emitted) = emitted
            && (self.draining || !self.look_alike(&emitted, &current)?)
        {
            for segment in 0..=segments {
                let old = self.store.chunks(key, segment).await?;
                if !old.is_empty() {
                    out.emit(self.change_of(key, &emitted, &old)?.negated()).await?;
                    out.emit(self.change_of(key, &current, &old)?).await?;
                }
            }
        }

        let parent = self.store.parent(key);
        let before = parent.cursor.clone();
        if let Some(cursor) = &mut self.cursor {
            chunks.iter().try_for_each(|chunk| cursor.observe(chunk, &mut parent.cursor))?;
        }
        let records = chunks.iter().fold(0, |seed, chunk| xxh3_64_with_seed(&chunk.data, seed));
        // Many APIs answer each poll with the rows at the cursor, until there are newer ones.
        let is_repeat = parent.cursor == before && parent.last_records == records;
        chunks.iter_mut().for_each(|chunk| chunk.position += parent.next_position);
        let Some(last) = chunks.last().filter(|_| !is_repeat) else { return Ok(()) };
        (parent.segments, parent.next_position) = (segments + 1, last.position + GAP);
        parent.last_records = records;
        out.emit(self.change_of(key, &current, &chunks)?).await?;
        self.store.set_chunks(key, segments + 1, chunks);
        Ok(())
    }

    /// Whether no reader could tell two versions of a parent apart.
    fn look_alike(&self, one: &Counted, other: &Counted) -> Result<bool> {
        let (mut left, mut right) = (&one.row[..], &other.row[..]);
        for (index, is_shown) in self.shown_columns.iter().enumerate() {
            let before = self.row_codec.take_column(index, &mut left)?;
            if self.row_codec.take_column(index, &mut right)? != before && *is_shown {
                return Ok(false);
            }
        }
        Ok(one.count == other.count)
    }
}
