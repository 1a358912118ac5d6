//! The gRPC front.

use std::sync::Arc;

use arrow::{
    array::{RecordBatch, RecordBatchOptions},
    datatypes::{Field, Schema},
};
use futures::{StreamExt, stream::BoxStream};
use noetl_core::{Error, Result};
use noetl_proto::{
    Column, ExecuteRequest, ExecuteResponse, Literal, ResultColumns, TextRow, TextRows,
    execute_response::Part, sql_server::Sql,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use crate::{
    query::{Batch, Output, Rows},
    server::{self, ServerState},
    session::{Outcome, Session},
    sql::{self, Parameter},
};

/// Results are sent in messages of about this size, well within any client's default limit.
const MESSAGE_BYTES: usize = 256 * 1024;

/// The `Sql` service.
pub struct SqlService(pub(crate) Arc<ServerState>);

#[tonic::async_trait]
impl Sql for SqlService {
    type ExecuteStream = BoxStream<'static, Result<ExecuteResponse, Status>>;

    async fn execute(
        &self,
        request: Request<ExecuteRequest>,
    ) -> Result<Response<Self::ExecuteStream>, Status> {
        let mut session = Session::for_request(self.0.clone());
        let cancel_when_dropped = session.cancel.clone().drop_guard();
        let (sender, receiver) = mpsc::channel(2);
        server::spawn(async move {
            let reply = Reply(sender);
            if let Err(error) = execute(&mut session, request.into_inner(), &reply).await {
                let sqlstate = sql::sqlstate(&error).to_owned();
                let _ = reply.0.send(Err(error.with_sqlstate(&sqlstate))).await;
            }
        });
        let responses = ReceiverStream::new(receiver).map(move |part| {
            let _ = &cancel_when_dropped;
            Ok(ExecuteResponse { part: Some(part?) })
        });
        Ok(Response::new(responses.boxed()))
    }
}

async fn execute(session: &mut Session, request: ExecuteRequest, reply: &Reply) -> Result<()> {
    let parameter = |given: noetl_proto::Parameter| {
        let sql_type = (!given.r#type.is_empty()).then(|| given.r#type.parse()).transpose()?;
        Ok(Parameter { sql_type, text: given.text })
    };
    let parameters = request.parameters.into_iter().map(parameter).collect::<Result<Vec<_>>>()?;
    let statements = sql::parse(&request.sql)?;
    session.forwarded = request.forwarded;
    session.server.catch_up().await;
    for statement in &statements {
        let mut outcome = session.execute(statement, &parameters).await?;
        if let Outcome::CopyIn(mut copy) = outcome {
            if request.copy_data.is_empty() {
                return Err(sql::unsupported("COPY FROM STDIN without `copy_data`"));
            }
            copy.push_batch(noetl_types::ipc::decode(request.copy_data.clone())?.into())?;
            outcome = session.finish_copy(*copy).await?;
        }
        let tag = match outcome {
            Outcome::Rows(rows) => session.limit().run(reply.rows(rows, request.arrow)).await?,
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
