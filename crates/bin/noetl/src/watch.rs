//! `noetl watch`: a relation's rows, then its changes, each with its epoch and weight.

use std::time::Duration;

use clap::Args;
use noetl_core::{Error, Result};
use noetl_net::{MAX_BATCH_BYTES, shutdown_signal};
use noetl_pb::{ChangeBatch, Column, SubscribeRequest, changes_client::ChangesClient};
use noetl_types::ColumnBuilder;

use crate::{
    engine::{Engine, Needs, Target},
    output::{self, reader_left, say},
    rows::{Format, Printer},
};

/// About half a minute with no worker to subscribe at.
const RECONNECTS: u32 = 60;
const RECONNECT_PAUSE: Duration = Duration::from_millis(500);

#[derive(Args)]
pub(crate) struct WatchCommand {
    /// `playbook.step`, or a name that only one table or view has
    step: String,
    /// How to print changes. `_weight` is +1 for a new row and -1 for one that is taken back
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
    /// Resume this subscription, whose number an earlier watch printed
    #[arg(long, requires = "after_epoch")]
    subscription: Option<u64>,
    /// The last epoch that the earlier watch printed whole
    #[arg(long, requires = "subscription")]
    after_epoch: Option<u64>,
}

struct Subscriber {
    /// Always asks for what follows the last whole epoch.
    request: SubscribeRequest,
    format: Format,
    printer: Option<Printer>,
    /// Part of an epoch has been printed.
    mid_epoch: bool,
    failures: u32,
}

pub(crate) async fn run(command: WatchCommand, target: &Target) -> Result<()> {
    let WatchCommand { step: relation, format, subscription, after_epoch } = command;
    let request =
        SubscribeRequest { relation, after_epoch, subscription: subscription.unwrap_or(0) };
    let mut subscriber =
        Subscriber { request, format, printer: None, mid_epoch: false, failures: 0 };
    if target.is_embedded() {
        say(
            "note: nothing else can change this data directory meanwhile; use --server to watch a server",
        );
    }
    let interrupt = shutdown_signal();
    let outcome = target.with(Needs::Worker, async |engine| {
        tokio::select! {
            outcome = subscriber.follow(engine) => outcome,
            () = interrupt => Ok(()),
            () = output::closed() => Ok(()),
        }
    });
    let outcome = outcome.await;
    if let SubscribeRequest { subscription, after_epoch: Some(epoch), .. } = subscriber.request {
        say(format_args!("resume with --subscription {subscription} --after-epoch {epoch}"));
    }
    outcome
}

impl Subscriber {
    async fn follow(&mut self, engine: &Engine) -> Result<()> {
        loop {
            match self.receive(engine).await {
                // Going on from the middle of an epoch would print some of its changes twice.
                Err(error)
                    if error.is_transient() && !self.mid_epoch && self.failures < RECONNECTS =>
                {
                    self.failures += 1;
                    tokio::time::sleep(RECONNECT_PAUSE).await;
                }
                outcome => return outcome,
            }
        }
    }

    async fn receive(&mut self, engine: &Engine) -> Result<()> {
        let client = ChangesClient::new(engine.worker().await?);
        let mut client = client.max_decoding_message_size(MAX_BATCH_BYTES);
        let mut batches = client.subscribe(self.request.clone()).await?.into_inner();
        self.failures = 0;
        while let Some(batch) = batches.message().await? {
            self.print(&batch)?;
            if reader_left() {
                return Ok(());
            }
            self.mid_epoch = !batch.ends_epoch;
            if batch.ends_epoch {
                self.request.subscription = batch.subscription;
                self.request.after_epoch = Some(batch.epoch);
            }
        }
        Err(Error::unavailable("the worker ended the subscription"))
    }

    fn print(&mut self, batch: &ChangeBatch) -> Result<()> {
        let printer = match &mut self.printer {
            Some(printer) => printer,
            none => {
                let own = [Column::new("_epoch", "bigint"), Column::new("_weight", "bigint")];
                none.insert(Printer::start(self.format, &[&own[..], &batch.columns].concat())?)
            }
        };
        let rows = batch.rows.len();
        let mut builders: Vec<_> =
            printer.types().iter().map(|t| ColumnBuilder::new(t, rows)).collect();
        for (row, weight) in batch.rows.iter().zip(&batch.weights) {
            let own = [batch.epoch.to_string(), weight.to_string()];
            let values = row.values.iter().map(|value| value.text.as_ref());
            for (builder, text) in builders.iter_mut().zip(own.iter().map(Some).chain(values)) {
                match text {
                    Some(text) => builder.push_text(text)?,
                    None => builder.push_null(),
                }
            }
        }
        let columns: Vec<_> = builders.iter_mut().map(ColumnBuilder::finish).collect();
        printer.print(&columns, rows)?;
        if batch.ends_epoch { printer.flush() } else { Ok(()) }
    }
}
