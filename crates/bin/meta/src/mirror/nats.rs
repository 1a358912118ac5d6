//! Publishes each event on `noetl.events.<type>`, into the JetStream stream `NOETL_EVENTS`.

use std::time::Duration;

use async_nats::{HeaderMap, header::NATS_MESSAGE_ID, jetstream};
use noetl_core::{Error, Result};
use serde_json::json;

use super::{Target, after, payload, timestamp};
use crate::{
    leader::Leader,
    state::{History, Mirrored},
};

const STREAM: &str = "NOETL_EVENTS";
const SUBJECTS: &str = "noetl.events";
/// For a new stream. An existing one keeps its own.
const MAX_AGE: Duration = Duration::from_secs(7 * 24 * 3600);

pub(super) struct Events(jetstream::Context);

impl Target for Events {
    const NAME: &str = "NATS";

    fn is_behind(history: &History) -> bool {
        after(&history.events, history.mirrored.nats_event).next().is_some()
    }

    async fn connect(leader: &Leader) -> Result<Self> {
        let context = jetstream::new(noetl_net::connect_nats(&leader.node.settings).await?);
        let stream = jetstream::stream::Config {
            name: STREAM.to_owned(),
            subjects: vec![format!("{SUBJECTS}.>")],
            max_age: MAX_AGE,
            ..Default::default()
        };
        noetl_net::ensure_stream(&context, &leader.node.settings, stream).await?;
        Ok(Self(context))
    }

    async fn copy(&mut self, leader: &Leader) -> Result<Mirrored> {
        let (cluster, events) = {
            let state = leader.state();
            let events = after(&state.history.events, state.history.mirrored.nats_event);
            (state.cluster_id.clone(), events.map(|(_, event)| event.clone()).collect::<Vec<_>>())
        };
        let mut acknowledgements = Vec::new();
        for event in &events {
            let body = json!({
                "cluster_id": cluster, "event_id": event.id, "execution_id": event.execution,
                "event_type": event.r#type, "step": event.step,
                "created_at": timestamp(event.at_micros), "payload": payload(&event.payload_json),
            });
            let mut headers = HeaderMap::new();
            headers.insert(NATS_MESSAGE_ID, format!("{cluster}-{}", event.id));
            let body = body.to_string().into();
            let sent = self.0.publish_with_headers(subject(&event.r#type), headers, body);
            acknowledgements.push(sent.await.map_err(Error::unavailable)?);
        }
        for acknowledgement in acknowledgements {
            acknowledgement.await.map_err(Error::unavailable)?;
        }
        Ok(Mirrored { nats_event: events.last().map_or(0, |last| last.id), ..Mirrored::default() })
    }
}

fn subject(event_type: &str) -> String {
    let plain = |word: &str| {
        !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    format!("{SUBJECTS}.{}", if event_type.split('.').all(plain) { event_type } else { "other" })
}
