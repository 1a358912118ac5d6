//! The part of a source that all captures share.

use std::{collections::BTreeSet, time::Duration};

use bytes::Bytes;
use futures::StreamExt;
use noetl_connect::{CapturedTable, ChangeStream, Environment};
use noetl_core::Result;
use tokio::sync::{mpsc, watch};

use crate::{
    Database, TableState,
    assembler::{Assembler, Table},
    session::Session,
    state::{Offset, floor},
};

/// A capture counts as held back after this many barrier intervals with no progress, or this long.
const STALL_BARRIERS: u32 = 3;
const LEAST_STALL: Duration = Duration::from_secs(10);

/// What the last committed checkpoint holds.
#[derive(Clone)]
pub(crate) struct Durable<P> {
    pub revision: u64,
    /// No table needs a transaction before this.
    pub position: Option<P>,
    /// The former readers that have been freed.
    pub released: BTreeSet<String>,
}

pub struct Reader<D: Database> {
    connect: Box<dyn Fn() -> Result<D> + Send + Sync>,
    stall_limit: Duration,
    durable: watch::Sender<Durable<D::Position>>,
}

impl<D: Database> Reader<D> {
    pub fn new(
        environment: &Environment,
        connect: impl Fn() -> Result<D> + Send + Sync + 'static,
    ) -> Self {
        Self {
            connect: Box::new(connect),
            stall_limit: LEAST_STALL.max(STALL_BARRIERS * environment.settings.barrier_interval()),
            durable: watch::Sender::new(Durable {
                revision: 0,
                position: None,
                released: BTreeSet::new(),
            }),
        }
    }

    pub fn database(&self) -> Result<D> {
        (self.connect)()
    }

    /// As [`Source::capture`](noetl_connect::Source::capture).
    pub fn open(&self, tables: Vec<CapturedTable>, offset: Option<Bytes>) -> Result<ChangeStream> {
        let mut offset = Offset::<TableState<D>>::decode(offset.as_deref())?;
        let table = |captured: CapturedTable| {
            let state = offset.take(&captured).map_err(|error| error.in_step(&captured.step))?;
            Table::new(captured, state)
        };
        let mut tables = tables.into_iter().map(table).collect::<Result<Vec<_>>>()?;
        // The server must keep its log for a new table until that has a snapshot.
        let kept = floor(tables.iter().map(|table| &table.state));
        for table in tables.iter_mut().filter(|table| table.state.position.is_none()) {
            table.state.position = kept.clone();
        }
        let (sender, changes) = mpsc::channel(1);
        let assembler = Assembler::new(tables, offset.revision, offset.obsolete);
        let session = Session::new(
            self.database()?,
            assembler,
            self.stall_limit,
            self.durable.subscribe(),
            sender,
        );
        // A task of its own answers the server while nobody takes changes. It ends with the stream.
        tokio::spawn(session.run());
        let next =
            async |mut changes: mpsc::Receiver<_>| changes.recv().await.map(|next| (next, changes));
        Ok(futures::stream::unfold(changes, next).boxed())
    }

    /// As [`Source::acknowledge`](noetl_connect::Source::acknowledge).
    pub async fn acknowledge(&self, offset: Bytes) -> Result<()> {
        let Offset { revision, tables, obsolete, .. } =
            Offset::<TableState<D>>::decode(Some(&offset))?;
        self.durable.send_modify(|durable| {
            (durable.revision, durable.position) = (revision, floor(tables.values()));
        });
        for former in obsolete {
            if !self.durable.borrow().released.contains(&former) {
                self.database()?.release(Some(&former)).await?;
                self.durable.send_modify(|durable| _ = durable.released.insert(former));
            }
        }
        Ok(())
    }
}
