//! The gRPC front.

use std::sync::Arc;

use arrow::{
    array::{RecordBatch, RecordBatchOptions},
    datatypes::{Field, Schema},
};
use futures::{StreamExt, stream::BoxStream};
use noetl_core::{Error, Result};
use noetl_net::Caller;
use noetl_pb::{
    Column, CommitPart, CommitResponse, ExecuteRequest, ExecuteResponse, ForwardRequest, Literal,
    ResultColumns, TextRow, TextRows, execute_response::Part, forwarding_server::Forwarding,
    sql_server::Sql,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use crate::{
    query::{Batch, Output, Rows},
    server::{self, ServerState},
    session::{Outcome, Session},
    sql::{self, Parameter},
    variables::Variables,
};

/// Results are sent in messages of about this size, well within any client's default limit.
const MESSAGE_BYTES: usize = 256 * 1024;

/// Set in the response's metadata by a worker that is cut off from meta.
const WARNING_KEY: &str = "noetl-warning";

/// The `Sql` and `Forwarding` services.
pub struct SqlService(pub(crate) Arc<ServerState>);

type Responses = BoxStream<'static, Result<ExecuteResponse, Status>>;

#[tonic::async_trait]
impl Sql for SqlService {
    type ExecuteStream = Responses;

    async fn execute(
        &self,
        request: Request<ExecuteRequest>,
    ) -> Result<Response<Responses>, Status> {
        let session = Session::for_request(self.0.clone(), Caller::of(&request));
        let mut response = Response::new(respond(session, request.into_inner()));
        if self.0.is_stale()
            && let Ok(warning) = self.0.staleness_warning().parse()
        {
            response.metadata_mut().insert(WARNING_KEY, warning);
        }
        Ok(response)
    }
}

#[tonic::async_trait]
impl Forwarding for SqlService {
    type ForwardStream = Responses;

    async fn commit(
        &self,
        parts: Request<Streaming<CommitPart>>,
    ) -> Result<Response<CommitResponse>, Status> {
        let session = Session::for_request(self.0.clone(), Caller::default());
        // Once the rows are handed over it must run to its end, whatever becomes of the caller.
        let committed =
            server::spawn(
                async move { crate::write::commit_parts(&session, parts.into_inner()).await },
            );
        let with_sqlstate = |error: Error| error.clone().with_sqlstate(sql::sqlstate(&error));
        committed.await.map_err(Error::from)?.map_err(with_sqlstate)?;
        Ok(Response::new(CommitResponse {}))
    }

    async fn forward(
        &self,
        requests: Request<Streaming<ForwardRequest>>,
    ) -> Result<Response<Responses>, Status> {
        let mut requests = requests.into_inner();
        let Some(ForwardRequest { statement: Some(statement), session: Some(context) }) =
            requests.message().await?
        else {
            return Err(Error::invalid("a forwarded write needs a statement and a session").into());
        };
        let session = Session::new(self.0.clone(), Variables::from_context(&context)?);
        let cancel = session.cancel.clone();
        server::spawn(async move {
            cancel.run_until_cancelled(requests.message()).await;
            cancel.cancel();
        });
        Ok(Response::new(respond(session, ExecuteRequest { forwarded: true, ..statement })))
    }
}

/// Dropping the stream cancels the statement.
fn respond(mut session: Session, request: ExecuteRequest) -> Responses {
    let cancel_when_dropped = session.cancel.clone().drop_guard();
    let (sender, receiver) = mpsc::channel(2);
    server::spawn(async move {
        let reply = Reply(sender);
        let outcome = execute(&mut session, request, &reply).await;
        if let Err(error) = session.finish(outcome).await {
            let sqlstate = sql::sqlstate(&error).to_owned();
            let _ = reply.0.send(Err(error.with_sqlstate(&sqlstate))).await;
        }
    });
    let responses = ReceiverStream::new(receiver).map(move |part| {
        let _ = &cancel_when_dropped;
        Ok(ExecuteResponse { part: Some(part?) })
    });
    responses.boxed()
}

async fn execute(session: &mut Session, request: ExecuteRequest, reply: &Reply) -> Result<()> {
    let parameter = |given: noetl_pb::Parameter| {
        let sql_type = (!given.r#type.is_empty()).then(|| given.r#type.parse()).transpose()?;
        Ok(Parameter { sql_type, text: given.text })
    };
    let parameters = request.parameters.into_iter().map(parameter).collect::<Result<Vec<_>>>()?;
    let pool = session.server.runtime.memory_pool.clone();
    let statements = sql::parse(&request.sql, &pool)?;
    session.forwarded = request.forwarded;
    session.server.catch_up().await;
    for statement in statements {
        let mut outcome = session.execute(&statement?, &parameters).await?;
        if let Outcome::CopyIn(mut copy) = outcome {
            if request.copy_data.is_empty() {
                return Err(sql::unsupported("COPY FROM STDIN without `copy_data`"));
            }
            copy.push_batch(noetl_types::ipc::decode(request.copy_data.clone())?.into())?;
            outcome = session.finish_copy(*copy).await?;
        }
        let tag = match outcome {
            Outcome::Rows(rows) => {
                session
                    .limit()
                    .run(session.variables.locale.scope(reply.rows(rows, request.arrow)))
                    .await?
            }
            Outcome::Done(tag) => tag,
            _ => return Err(sql::unsupported("COPY TO STDOUT over gRPC")),
        };
        reply.send(Part::Tag(tag)).await?;
    }
    Ok(())
}

struct Reply(mpsc::Sender<Result<Part>>);

impl Reply {
    async fn send(&self, part: Part) -> Result<()> {
        self.0.send(Ok(part)).await.map_err(|_| Error::cancelled("the client has gone"))
    }

    async fn rows(&self, mut rows: Rows, arrow: bool) -> Result<String> {
        let columns = rows.columns.iter().map(|c| Column::new(&c.name, &c.sql_type)).collect();
        self.send(Part::Columns(ResultColumns { columns })).await?;
        let mut sent = 0;
        while let Some(batch) = rows.next(usize::MAX).await? {
            let step = batch.rows.div_ceil(batch.bytes() / MESSAGE_BYTES + 1);
            for start in (0..batch.rows).step_by(step) {
                let slice = batch.slice(start, step.min(batch.rows - start));
                let part = if arrow { as_arrow(slice, &rows.columns) } else { as_text(&slice) };
                self.send(part?).await?;
            }
            sent += batch.rows;
        }
        Ok(rows.tag(sent))
    }
}

fn as_arrow(batch: Batch, columns: &[Output]) -> Result<Part> {
    let fields = columns.iter().map(|c| Field::new(&c.name, c.sql_type.arrow(), true));
    let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
    let options = RecordBatchOptions::new().with_row_count(Some(batch.rows));
    let batch = RecordBatch::try_new_with_options(schema, batch.columns, &options)?;
    noetl_types::ipc::encode(&batch).map(Part::Arrow)
}

fn as_text(batch: &Batch) -> Result<Part> {
    let writers = batch.writers()?;
    let row = |row| TextRow {
        values: writers.iter().map(|writer| Literal { text: writer.string(row) }).collect(),
    };
    Ok(Part::Rows(TextRows { rows: (0..batch.rows).map(row).collect() }))
}
