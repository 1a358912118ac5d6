//! Rows kept in a temporary file until all have come, by the folder that they go to.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
};

use arrow::{
    array::{AsArray, RecordBatch, UInt32Array},
    compute::take_record_batch,
};
use futures::{TryStreamExt, stream::BoxStream};
use noetl_core::{Context, Error, Result};
use noetl_format::{Survey, folders};
use noetl_types::{Type, cast, ipc};
use tokio::task::spawn_blocking;

const MAX_FOLDERS: usize = 10_000;

pub(crate) type Batches = BoxStream<'static, Result<RecordBatch>>;

pub(crate) struct Spool {
    file: File,
    length: u64,
    /// Where each folder's batches are. A name is empty, or ends with a slash.
    pub folders: BTreeMap<String, Vec<Range<u64>>>,
    pub survey: Survey,
}

impl Spool {
    /// The columns at `keys` name the folders, and are left out of the rows.
    pub(crate) async fn fill(
        directory: &Path,
        mut batches: Batches,
        keys: &[usize],
    ) -> Result<Self> {
        let file = fs::create_dir_all(directory).and_then(|()| tempfile::tempfile_in(directory));
        let file = file.context(directory.display())?;
        let mut spool =
            Self { file, length: 0, folders: BTreeMap::new(), survey: Survey::default() };
        while let Some(batch) = batches.try_next().await? {
            let keys = keys.to_vec();
            spool = spawn_blocking(move || spool.add(&batch, &keys).map(|()| spool)).await??;
        }
        Ok(spool)
    }

    fn add(&mut self, batch: &RecordBatch, keys: &[usize]) -> Result<()> {
        let rest: Vec<_> = (0..batch.num_columns()).filter(|at| !keys.contains(at)).collect();
        let rows = batch.project(&rest)?;
        self.survey.observe(&rows);
        if keys.is_empty() {
            return self.append(String::new(), &rows);
        }
        let values = keys.iter().map(|at| cast(batch.column(*at), &Type::Text));
        let values = values.collect::<Result<Vec<_>>>()?;
        let mut columns: Vec<_> = values.iter().map(|own| own.as_string::<i32>().iter()).collect();
        let (mut groups, mut key) = (BTreeMap::<_, Vec<u32>>::new(), Vec::new());
        for row in 0..batch.num_rows() as u32 {
            key.clear();
            key.extend(columns.iter_mut().map(|column| column.next().flatten()));
            match groups.get_mut(&key) {
                Some(group) => group.push(row),
                None => _ = groups.insert(key.clone(), vec![row]),
            }
        }
        for (key, group) in groups {
            let name = |(at, value): (&usize, _)| {
                folders::name(batch.schema_ref().field(*at).name(), value) + "/"
            };
            let folder = keys.iter().zip(key).map(name).collect();
            self.append(folder, &take_record_batch(&rows, &UInt32Array::from(group))?)?;
        }
        Ok(())
    }

    fn append(&mut self, folder: String, rows: &RecordBatch) -> Result<()> {
        let (bytes, start) = (ipc::encode(rows)?, self.length);
        self.file.write_all_at(&bytes, start).context("a temporary file")?;
        self.length += bytes.len() as u64;
        self.folders.entry(folder).or_default().push(start..self.length);
        if self.folders.len() > MAX_FOLDERS {
            return Err(Error::exhausted(format!(
                "`partition_by` makes over {MAX_FOLDERS} folders at once; use a column with fewer values"
            )));
        }
        Ok(())
    }

    pub(crate) fn read(&self, extent: &Range<u64>) -> Result<RecordBatch> {
        let mut bytes = vec![0; (extent.end - extent.start) as usize];
        self.file.read_exact_at(&mut bytes, extent.start)?;
        ipc::decode(bytes.into())
    }

    pub(crate) fn into_batches(mut self) -> Batches {
        let extents = std::mem::take(&mut self.folders).into_values().flatten();
        Box::pin(futures::stream::iter(extents.map(move |extent| self.read(&extent))))
    }
}
