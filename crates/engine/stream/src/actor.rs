//! An actor runs one fragment for one slot's vnodes.
//!
//! It aligns on barriers: a channel that has delivered one is not read again until all have, so an
//! epoch's state reflects exactly the input before its barrier.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use noetl_core::{Error, Result};
use noetl_pb::{Barrier, BarrierReport};
use noetl_state::PipelineState;
use tokio::sync::mpsc::Receiver;

use crate::{
    MemoryBudget, Message,
    chain::{self, Link},
    exchange::closed,
    report::merge,
    timer::{Timer, yield_thread},
};

/// How often a source that is held back for memory looks again.
const MEMORY_RECHECK: Duration = Duration::from_millis(5);
/// Less time in an operator is left out of the report, which keeps an idle one small.
const REPORTED_TIME: Duration = Duration::from_millis(1);

pub(crate) struct InputChannel {
    receiver: Receiver<Message>,
    link: usize,
    input: usize,
    at_barrier: bool,
}

impl InputChannel {
    pub(crate) fn new(receiver: Receiver<Message>, link: usize, input: usize) -> Self {
        Self { receiver, link, input, at_barrier: false }
    }
}

pub(crate) struct Actor {
    pub(crate) slot: usize,
    pub(crate) links: Vec<Link>,
    channels: Vec<InputChannel>,
    state: PipelineState,
    memory: MemoryBudget,
    pub(crate) timer: Timer,
    /// Where the next look for work starts, so that no channel starves.
    turn: usize,
    started: bool,
    produced_in_epoch: bool,
}

enum Work {
    Received(usize, Option<Message>),
    Produce(usize),
}

impl Actor {
    pub(crate) fn new(
        slot: usize,
        links: Vec<Link>,
        channels: Vec<InputChannel>,
        state: PipelineState,
        memory: MemoryBudget,
        timer: Timer,
    ) -> Self {
        Self {
            slot,
            links,
            channels,
            state,
            memory,
            timer,
            turn: 0,
            started: false,
            produced_in_epoch: false,
        }
    }

    /// Works until a barrier has passed through every operator.
    pub(crate) async fn run_epoch(&mut self) -> Result<(Arc<Barrier>, BarrierReport)> {
        loop {
            match self.next_work().await {
                Work::Received(_, None) => return Err(closed()),
                Work::Received(channel, Some(Message::Change(change))) => {
                    let InputChannel { link, input, .. } = self.channels[channel];
                    chain::push(&mut self.links[link..], input, change, None).await?;
                }
                Work::Received(channel, Some(Message::Barrier(barrier, frontier))) => {
                    let link = &mut self.links[self.channels[channel].link];
                    link.take_frontier(self.channels[channel].input, frontier);
                    self.channels[channel].at_barrier = true;
                    if self.channels.iter().all(|channel| channel.at_barrier) {
                        let report = self.pass_barrier(&barrier).await?;
                        return Ok((barrier, report));
                    }
                    continue;
                }
                Work::Produce(link) => {
                    self.produced_in_epoch = true;
                    chain::produce(&mut self.links[link..]).await?;
                }
            }
            // One message can take milliseconds, and other actors share this thread.
            yield_thread().await;
        }
    }

    async fn next_work(&mut self) -> Work {
        while self.produced_in_epoch
            && !self.holds_barrier()
            && self.memory.is_spent(self.state.buffered_bytes())
        {
            self.links[0].signals.request_barrier();
            let received = poll_fn(|context| self.poll_channels(context));
            if let Ok(work) = tokio::time::timeout(MEMORY_RECHECK, received).await {
                return work;
            }
        }
        poll_fn(|context| {
            let received =
                if self.holds_barrier() { Poll::Pending } else { self.poll_channels(context) };
            if received.is_ready() { received } else { self.poll_sources(context) }
        })
        .await
    }

    fn holds_barrier(&self) -> bool {
        self.links.iter().any(|link| link.operator.holds_barrier())
    }

    fn poll_channels(&mut self, context: &mut Context<'_>) -> Poll<Work> {
        for offset in 1..=self.channels.len() {
            let index = (self.turn + offset) % self.channels.len();
            let channel = &mut self.channels[index];
            if !channel.at_barrier
                && let Poll::Ready(message) = channel.receiver.poll_recv(context)
            {
                self.turn = index;
                return Poll::Ready(Work::Received(index, message));
            }
        }
        Poll::Pending
    }

    fn poll_sources(&mut self, context: &mut Context<'_>) -> Poll<Work> {
        if !self.started {
            return Poll::Pending;
        }
        let ready =
            self.links.iter_mut().rposition(|link| link.operator.poll_ready(context).is_ready());
        ready.map_or(Poll::Pending, |link| Poll::Ready(Work::Produce(link)))
    }

    async fn pass_barrier(&mut self, barrier: &Arc<Barrier>) -> Result<BarrierReport> {
        self.state.close(barrier.epoch);
        let mut report = BarrierReport { complete: true, ..BarrierReport::default() };
        for link in 0..self.links.len() {
            chain::pass_barrier(&mut self.links[link..], barrier, &mut report).await?;
        }
        for Link { signals, .. } in &mut self.links {
            signals.set_aside.save(barrier).await?;
            if let Some(signalled) = signals.take_pending() {
                merge(&mut report, BarrierReport { complete: true, ..signalled });
            }
        }
        let times = self.links.iter().zip(self.timer.end_epoch());
        for (link, time) in times {
            let spent = (link.node.id, time.as_micros() as u64);
            report.cpu_micros.extend((spent.1 > 0).then_some(spent));
            report.busy_micros.extend((time >= REPORTED_TIME).then_some(spent));
        }

        if self.memory.should_evict() {
            for link in self.links.iter_mut().filter(|link| link.memory.is_worth_evicting()) {
                link.operator.evict();
                link.count_memory();
            }
        }
        self.channels.iter_mut().for_each(|channel| channel.at_barrier = false);
        self.started = true;
        self.produced_in_epoch = false;
        Ok(report)
    }

    /// The error to report after an operator has panicked.
    pub(crate) fn panic_error(&self) -> Error {
        let error = Error::internal("an operator panicked; the worker's log has the place");
        match self.timer.switch_to(None) {
            Some(link) => error.in_step(&self.links[link].node.step),
            None => error,
        }
    }
}
