//! Upsert mode with `partition_by`: each folder's file is replaced, and those of folders that have no
//! rows left are deleted. A hidden marker shows that a sink wrote them.

use std::sync::Arc;

use noetl_connect::resume;
use noetl_core::{Context, Error, Result};
use object_store::ObjectStoreExt;

use super::{Dataset, upload::Folder};
use crate::spool::Spool;

impl Dataset {
    fn file_name(&self) -> String {
        format!("{}{}", self.naming.stem, self.naming.extension)
    }

    fn marker(&self) -> String {
        format!(".{}.noetl-written", self.file_name())
    }

    /// The `key=value` folders, at any depth, that have a file of the sink's name.
    async fn written_folders(&self, target: &Folder) -> Result<Vec<String>> {
        let (mut pending, mut found, name) = (vec![String::new()], Vec::new(), self.file_name());
        while let Some(folder) = pending.pop() {
            let listed = target.store.list_with_delimiter(Some(&target.path(&folder)?)).await;
            let listed = listed.context(target.describe(&folder))?;
            let inner = listed.common_prefixes.iter().filter_map(|path| path.filename());
            pending
                .extend(inner.filter(|own| own.contains('=')).map(|own| format!("{folder}{own}/")));
            let has_file = listed.objects.iter().any(|own| own.location.filename() == Some(&name));
            found.extend((has_file && !folder.is_empty()).then_some(folder));
        }
        Ok(found)
    }

    /// Whether the marker is there. With none, a file that would be replaced is refused.
    pub(super) async fn check_owned(&self, target: &Folder) -> Result<bool> {
        let (marker, place) = (target.path(&self.marker())?, target.describe(&self.marker()));
        match target.store.get(&marker).await {
            Err(object_store::Error::NotFound { .. }) => {}
            found => {
                let bytes = found.context(&place)?.bytes().await.context(&place)?;
                return resume::decode::<()>(&bytes).context(place).map(|()| true);
            }
        }
        let Some(folder) = self.written_folders(target).await?.pop() else { return Ok(false) };
        Err(Error::failed(format!(
            "{} exists, and NoETL has no record of writing it, so it was left as it is; move or \
             delete it, or give the sink another place",
            target.describe(&(folder + &self.file_name()))
        )))
    }

    pub(super) async fn rewrite(&self, target: &Folder, spool: Arc<Spool>) -> Result<()> {
        if !self.check_owned(target).await? {
            target.put_bytes(&self.marker(), resume::encode(&())?).await?;
        }
        let name = self.file_name();
        for folder in spool.folders.keys() {
            if let Some(file) = self.files(&spool, folder).next().await? {
                target.put(&format!("{folder}{name}"), file).await?;
            }
        }
        for folder in self.written_folders(target).await? {
            if !spool.folders.contains_key(&folder) {
                target.delete(&format!("{folder}{name}")).await?;
            }
        }
        Ok(())
    }

    /// Readers pass over a folder whose name starts with `_`.
    pub(super) async fn copy_aside(&self, target: &Folder, label: &str) -> Result<Option<String>> {
        let folders = self.written_folders(target).await?;
        for name in folders.iter().map(|folder| format!("{folder}{}", self.file_name())) {
            let copy = format!("_{label}/{name}");
            if target.size_of(&copy).await?.is_none() {
                let (from, to) = (target.path(&name)?, target.path(&copy)?);
                target.store.copy(&from, &to).await.context(target.describe(&copy))?;
            }
        }
        Ok((!folders.is_empty()).then(|| target.describe(&format!("_{label}"))))
    }
}
