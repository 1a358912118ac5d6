//! What a connector knows besides its own options.

use std::{path::PathBuf, sync::Arc};

use arrow::{array::ArrayRef, datatypes::DataType};
use noetl_core::{Credential, Error, Result, Settings};
use noetl_options::template::Scope;
use noetl_pb::Column;
use noetl_types::ColumnWriter;
use serde_json::{Map, Value};

#[derive(Clone, Debug)]
pub struct Environment {
    pub settings: Arc<Settings>,
    /// Where relative paths start.
    pub base_dir: PathBuf,
    /// If not, files must be under `settings.file_root`.
    pub any_file: bool,
    pub workload: Value,
    pub step: String,
    /// Stable, and unique to the cluster and the source's node. It can name what a server
    /// keeps for the source, such as a replication slot.
    pub identity: String,
    /// For a sink: what it has in common with the others of its transaction.
    pub shared: crate::Shared,
    pub records: Arc<dyn crate::Records>,
    /// For a source that may have several inputs: the columns that its readers may ask for.
    pub columns: Vec<String>,
}

impl Environment {
    /// What templates see during one read.
    pub fn scope<'a>(&'a self, variables: &'a Variables) -> Scope<'a> {
        let Variables { row, cursor } = variables;
        Scope { workload: &self.workload, row: row.as_ref(), cursor: cursor.as_ref() }
    }

    /// What templates see in sinks and plain steps.
    pub fn workload_scope(&self) -> Scope<'_> {
        Scope::new(&self.workload)
    }

    /// The credential that an `auth` key names.
    pub fn credential(&self, auth: &str) -> Result<Credential> {
        self.settings.credentials().get(&self.workload_scope().text(auth)?)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Variables {
    /// The parent row, under `for_each`.
    pub row: Option<Map<String, Value>>,
    /// Under `incremental`; null before the first read if there is no `initial`.
    pub cursor: Option<Value>,
}

/// One row as templates see it, without its hidden columns. Timestamps are ISO 8601 text, and
/// decimals are text so that they keep every digit.
pub fn row_to_json(
    columns: &[Column],
    arrays: &[ArrayRef],
    row: usize,
) -> Result<Map<String, Value>> {
    let mut fields = Map::new();
    let mut json = Vec::new();
    for (column, array) in columns.iter().zip(arrays).filter(|(column, _)| !column.hidden) {
        let writer = ColumnWriter::new(array.as_ref())?;
        json.clear();
        let value = match array.data_type() {
            _ if writer.is_null(row) => Value::Null,
            DataType::Decimal128(..) | DataType::Decimal256(..) => {
                writer.text(row, &mut json);
                let text = String::from_utf8_lossy(&json);
                text.parse::<i64>().map_or_else(|_| text.as_ref().into(), Value::from)
            }
            _ => {
                writer.json(row, &mut json);
                serde_json::from_slice(&json).map_err(Error::failed)?
            }
        };
        fields.insert(column.name.clone(), value);
    }
    Ok(fields)
}
