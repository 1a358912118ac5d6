//! Removes a dropped sink's row from the table that holds its progress.

use noetl_core::{Context, Error, Result};

use super::{
    TableSink,
    destination::{PROGRESS_VERSION, exists, progress_table},
};
use crate::names::literal;

impl TableSink {
    pub(super) async fn delete_progress(&self) -> Result<()> {
        let (progress, sink) = (progress_table(&self.table), literal(&self.setup.incarnation));
        let delete = async {
            let mut connection = self.connect().await?;
            if exists(&mut connection, &progress).await? {
                let row = format!("sink = {sink} AND version = {PROGRESS_VERSION}");
                connection.run(&format!("DELETE FROM {progress} WHERE {row}")).await?;
            }
            Ok::<_, Error>(())
        };
        delete.await.context(format!("the row {sink} of {progress} could not be deleted"))
    }
}
