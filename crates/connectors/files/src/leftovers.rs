//! What Hadoop, Spark and Hive leave beside a job's output, which is no part of it.

use noetl_core::{Error, Result, warn_once};
use noetl_format::Format;

/// Unfinished copies, and folders where a store has none.
const ENDINGS: [&str; 2] = ["._COPYING_", "_$folder$"];
const WORK_FOLDERS: [&str; 2] = ["_temporary", "_spark_metadata"];
/// Only these say which of a table's files are current.
const LOGS: [(&str, &str); 2] = [("_delta_log", "Delta Lake"), (".hoodie", "Hudi")];

/// `found` is the part of a name that a wildcard or a prefix left open. A part that `is_named` was
/// asked for.
pub(crate) fn is_leftover(found: &str, is_named: impl Fn(&str) -> bool) -> Result<bool> {
    let mut parts = found.split('/').peekable();
    while let Some(part) = parts.next() {
        let is_folder = parts.peek().is_some();
        let is_hidden = part.starts_with('_')
            && !part.contains('=')
            && (is_folder || Format::of_name(part).is_none());
        if is_named(part)
            || !(is_hidden
                || part.starts_with('.')
                || ENDINGS.iter().any(|end| part.ends_with(end)))
        {
            continue;
        }
        if let Some((_, kind)) = LOGS.iter().find(|log| log.0 == part) {
            return Err(Error::failed(format!(
                "{found} shows a {kind} table, whose files include deleted rows; export it as plain Parquet"
            )));
        }
        if is_folder && is_hidden && !WORK_FOLDERS.contains(&part) {
            warn_once(&format!("folders named `{part}` are not read, since that starts with `_`"));
        }
        return Ok(true);
    }
    Ok(false)
}
