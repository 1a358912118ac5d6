//! The Views service.

use noetl_proto::{ViewDelta, WatchViewRequest, views_server::Views};
use tonic::Request;

use super::{Replies, Reply, Service};
use crate::state::SentView;

#[tonic::async_trait]
impl Views for Service {
    type WatchViewDeltasStream = Replies<ViewDelta>;

    async fn watch_view_deltas(&self, _: Request<WatchViewRequest>) -> Reply<Replies<ViewDelta>> {
        let mut sent = SentView::default();
        self.stream(move |state| {
            let delta = sent.advance(state).transpose()?;
            let has_failed = delta.is_err();
            Some((delta, has_failed))
        })
        .await
    }
}
