//! Keeps connectors' records in meta's registry.

use std::fmt;

use async_trait::async_trait;
use bytes::Bytes;
use noetl_connect::{Record, Records};
use noetl_core::Result;
use noetl_meta_client::Client;
use noetl_pb::{LookupRequest, TransactRequest};

const PREFIX: &str = "connector/";

pub(crate) struct MetaRecords(pub Client);

impl fmt::Debug for MetaRecords {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("MetaRecords")
    }
}

#[async_trait]
impl Records for MetaRecords {
    async fn get(&self, key: &str) -> Result<Record> {
        let request = LookupRequest { key: format!("{PREFIX}{key}"), ..LookupRequest::default() };
        let found = self.0.lookup(request).await?.records.pop().unwrap_or_default();
        Ok(Record { value: found.value, revision: found.revision })
    }

    async fn swap(&self, key: &str, revision: u64, value: Option<Bytes>) -> Result<Option<u64>> {
        let key = format!("{PREFIX}{key}");
        let mut request =
            TransactRequest { expect: [(key.clone(), revision)].into(), ..Default::default() };
        match value {
            Some(value) => request.put = [(key, value)].into(),
            None => request.delete = vec![key],
        }
        let response = self.0.transact(request).await?;
        Ok(response.applied.then_some(response.revision))
    }
}
