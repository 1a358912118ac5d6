//! The linearizable map for small records.

use std::ops::Bound;

use noetl_pb::{LookupRequest, LookupResponse, Record, TransactRequest};

use super::State;

const PAGE_RECORDS: usize = 1000;
const PAGE_BYTES: usize = 16 << 20;

impl State {
    pub(crate) fn lookup(&self, request: &LookupRequest) -> LookupResponse {
        let mut page = LookupResponse::default();
        if !request.prefix {
            page.records.extend(self.registry.get(&request.key).cloned());
            return page;
        }
        let from = if request.after.is_empty() || request.after < request.key {
            Bound::Included(request.key.as_str())
        } else {
            Bound::Excluded(request.after.as_str())
        };
        let mut bytes = 0;
        for (key, record) in self.registry.range::<str, _>((from, Bound::Unbounded)) {
            if !key.starts_with(&request.key) {
                break;
            }
            if page.records.len() == PAGE_RECORDS || bytes >= PAGE_BYTES {
                page.more = true;
                break;
            }
            bytes += record.value.len();
            page.records.push(record.clone());
        }
        page
    }

    pub(super) fn transact(&mut self, request: TransactRequest) -> bool {
        let revision_of = |key| self.registry.get(key).map_or(0, |record| record.revision);
        if request.expect.iter().any(|(key, expected)| revision_of(key) != *expected) {
            return false;
        }
        for key in &request.delete {
            self.registry.remove(key);
        }
        for (key, value) in request.put {
            self.registry.insert(key.clone(), Record { key, value, revision: self.revision });
        }
        true
    }
}
