//! The `Results` service, and the call that one worker makes on another's.

use std::time::Duration;

use async_stream::try_stream;
use async_trait::async_trait;
use futures::{
    Stream, StreamExt, TryStreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use noetl_core::{Error, MB, Result};
use noetl_net::MAX_MESSAGE_BYTES;
use noetl_pb::{
    self as proto, DeletedResults, ResultChunk, ResultEnvelope, ResultRequest,
    results_client::ResultsClient,
    results_server::{Results, ResultsServer},
};
use tonic::{Request, Response, Status, Streaming};

use crate::{
    ByteStream, OpenedResult, Peer, PutOptions, ResultStore, Scope, Tier,
    payload::once,
    read::gone,
    records::{Entry, Records},
    uri::Uri,
};

const PEER_TIMEOUT: Duration = Duration::from_secs(30);
/// A worker that has left the cluster may still be serving, so it gets this long to answer.
const DEPARTED_PEER_TIMEOUT: Duration = Duration::from_secs(1);

type RpcResult<T> = Result<Response<T>, Status>;
type RpcStream<T> = BoxStream<'static, Result<T, Status>>;

impl ResultStore {
    pub fn grpc_service(&self) -> ResultsServer<Self> {
        ResultsServer::new(self.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }
}

#[async_trait]
impl Results for ResultStore {
    type GetStream = RpcStream<ResultChunk>;
    type GetHeldStream = RpcStream<ResultChunk>;
    type ListStream = RpcStream<ResultEnvelope>;
    type MigrateStream = RpcStream<proto::Migrated>;

    async fn put(
        &self,
        request: Request<Streaming<proto::PutResultRequest>>,
    ) -> RpcResult<ResultEnvelope> {
        let mut messages = request.into_inner();
        let first = messages.message().await?.unwrap_or_default();
        let options = put_options(first.options)?;
        let bytes = once(first.data).chain(messages.map_ok(|message| message.data).err_into());
        let bytes = with_checked_size(bytes.boxed(), options.size_hint);
        Ok(Response::new(self.put_stream(options, bytes).await?.into()))
    }

    async fn get(&self, request: Request<ResultRequest>) -> RpcResult<Self::GetStream> {
        Ok(chunks(self.open_result(&request.get_ref().r#ref).await?))
    }

    async fn get_held(&self, request: Request<ResultRequest>) -> RpcResult<Self::GetHeldStream> {
        let entry = self.tiers.records.entry(&Uri::parse(&request.get_ref().r#ref)?).await?;
        let bytes = self.tiers.read_held(&entry.ok_or_else(gone)?.value).await?;
        Ok(chunks(OpenedResult { content_type: String::new(), bytes }))
    }

    async fn list(
        &self,
        request: Request<proto::ListResultsRequest>,
    ) -> RpcResult<Self::ListStream> {
        let execution = non_empty(request.into_inner().execution);
        Ok(stream_response(ResultStore::list(self, execution.as_deref())?.map_ok(Into::into)))
    }

    async fn delete(&self, request: Request<ResultRequest>) -> RpcResult<DeletedResults> {
        let count = ResultStore::delete(self, &request.get_ref().r#ref).await?.into();
        Ok(Response::new(DeletedResults { count }))
    }

    async fn end_scope(
        &self,
        request: Request<proto::EndScopeRequest>,
    ) -> RpcResult<DeletedResults> {
        let proto::EndScopeRequest { execution, scope, step } = request.into_inner();
        let scope = scope.parse()?;
        let step = (scope == Scope::Step).then_some(step.as_str());
        let count = ResultStore::end_scope(self, &execution, scope, step).await?;
        Ok(Response::new(DeletedResults { count }))
    }

    async fn put_manifest(
        &self,
        request: Request<proto::PutManifestRequest>,
    ) -> RpcResult<ResultEnvelope> {
        let proto::PutManifestRequest { options, parts, strategy } = request.into_inner();
        let envelope =
            ResultStore::put_manifest(self, put_options(options)?, &parts, &strategy).await?;
        Ok(Response::new(envelope.into()))
    }

    async fn collect(
        &self,
        _: Request<proto::CollectResultsRequest>,
    ) -> RpcResult<proto::CollectResultsResponse> {
        Ok(Response::new(ResultStore::collect(self).await?))
    }

    async fn stats(&self, _: Request<proto::ResultStatsRequest>) -> RpcResult<proto::ResultStats> {
        Ok(Response::new(ResultStore::stats(self).await?))
    }

    async fn upload(
        &self,
        _: Request<proto::UploadResultsRequest>,
    ) -> RpcResult<proto::UploadResultsResponse> {
        self.flush().await?;
        Ok(Response::new(proto::UploadResultsResponse {}))
    }

    async fn migrate(
        &self,
        request: Request<proto::MigrateRequest>,
    ) -> RpcResult<Self::MigrateStream> {
        let proto::MigrateRequest { dry_run, uris } = request.into_inner();
        Ok(stream_response(ResultStore::migrate(self, uris, dry_run)))
    }
}

fn non_empty(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

fn put_options(options: Option<proto::ResultOptions>) -> Result<PutOptions> {
    let options =
        options.ok_or_else(|| Error::invalid("the first message must carry `options`"))?;
    Ok(PutOptions {
        scope: non_empty(options.scope).map(|scope| scope.parse()).transpose()?,
        tier: non_empty(options.tier).map(|tier| Tier::parse(&tier, &options.name)).transpose()?,
        queryable: match options.access_pattern.as_str() {
            "" => false,
            "query" => true,
            other => {
                return Err(Error::invalid(format!("`{other}` is not the access pattern `query`")));
            }
        },
        ttl: (options.ttl_millis > 0).then(|| Duration::from_millis(options.ttl_millis)),
        execution: options.execution,
        name: options.name,
        step: non_empty(options.step),
        durable: options.durable,
        content_type: non_empty(options.content_type),
        size_hint: options.bytes,
    })
}

/// Fails a stream whose size is not the `promised` one. A cancelled upload can otherwise look
/// complete.
fn with_checked_size(mut bytes: ByteStream, promised: Option<u64>) -> ByteStream {
    let Some(promised) = promised else { return bytes };
    Box::pin(try_stream! {
        let mut sent = 0;
        while let Some(chunk) = bytes.try_next().await? {
            sent += chunk.len() as u64;
            if sent > promised {
                break;
            }
            yield chunk;
        }
        if sent != promised {
            Err(Error::failed(format!("{promised} bytes were announced, but {sent} were sent")))?;
        }
    })
}

fn stream_response<T>(
    items: impl Stream<Item = Result<T>> + Send + 'static,
) -> Response<RpcStream<T>> {
    Response::new(items.err_into().boxed())
}

fn chunks(OpenedResult { content_type, bytes }: OpenedResult) -> Response<RpcStream<ResultChunk>> {
    let cut = |mut rest: bytes::Bytes| {
        stream::iter(std::iter::from_fn(move || {
            let data = rest.split_to(rest.len().min(MB as usize));
            (!data.is_empty()).then(|| Ok(ResultChunk { data, ..Default::default() }))
        }))
    };
    let first = stream::iter([Ok(ResultChunk { content_type, ..Default::default() })]);
    stream_response(first.chain(bytes.map_ok(cut).try_flatten()))
}

/// Fetches a result that only `worker` has. The caller verifies the bytes.
pub(crate) async fn read_held(
    records: &Records,
    worker: &str,
    entry: &Entry,
) -> Result<ByteStream> {
    let Peer { channel, gone: mut left } = records.registry.worker(worker).await?;
    let (mut client, worker) = (ResultsClient::new(channel), worker.to_owned());
    let call = client.get_held(ResultRequest { r#ref: entry.envelope.uri.clone() });
    let mut chunks = await_peer(&worker, &mut left, call).await?.into_inner();
    Ok(Box::pin(try_stream! {
        while let Some(chunk) = await_peer(&worker, &mut left, chunks.message()).await? {
            yield chunk.data;
        }
    }))
}

/// Awaits a reply from another worker. Fails if that times out, or the worker has `left` the
/// cluster.
async fn await_peer<T>(
    worker: &str,
    left: &mut BoxFuture<'static, ()>,
    answer: impl Future<Output = Result<T, Status>>,
) -> Result<T> {
    let given_up = async {
        tokio::time::sleep(DEPARTED_PEER_TIMEOUT).await;
        match tokio::time::timeout(PEER_TIMEOUT, left).await {
            Ok(()) => "has left the cluster",
            Err(_) => "does not answer",
        }
    };
    tokio::select! {
        biased;
        answer = answer => Ok(answer?),
        cause = given_up => Err(Error::unavailable(format!("worker `{worker}` {cause}"))),
    }
}
