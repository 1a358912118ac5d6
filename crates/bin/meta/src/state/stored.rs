//! What meta stores: the proposals in its log, and the state in its snapshots. Both are protobuf,
//! so fields are only ever added.

use std::collections::BTreeMap;

use bytes::Bytes;
use noetl_pb::{
    ApplyRequest, BarrierReport, CatalogChange, CatalogObject, Command, DriveRequest, Event,
    Execution, Failure, ObjectFailure, Pipeline, Placement, Progress, Record, ReserveBlockRequest,
    RowError, Run, RunId, Schedule, SubmitRequest, TransactRequest, WorkerInfo,
};
use prost::{Message, Oneof};

use super::schedules::{RunSchedule, ScheduleRecord};

/// One log entry.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Proposal {
    /// The leader's tenure. A proposal from an earlier tenure is refused.
    #[prost(uint64, tag = "1")]
    pub tenure: u64,
    /// The id that the caller gave its call, so that a retry is applied once. 0 for none.
    #[prost(uint64, tag = "2")]
    pub request: u64,
    /// The leader's clock. The state machine reads no other.
    #[prost(int64, tag = "3")]
    pub at_micros: i64,
    #[prost(
        oneof = "Op",
        tags = "10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 50, 51"
    )]
    pub op: Option<Op>,
}

#[derive(Clone, PartialEq, Oneof)]
#[allow(clippy::large_enum_variant)]
pub(crate) enum Op {
    /// Opens the tenure of a leader that knew only version 1 of the state.
    #[prost(message, tag = "10")]
    LeadVersion1(Lead),
    #[prost(uint64, tag = "11")]
    Allocate(u64),
    #[prost(message, tag = "12")]
    Apply(ApplyRequest),
    #[prost(message, tag = "13")]
    Deploy(Deploy),
    #[prost(message, tag = "14")]
    Commit(Commit),
    #[prost(message, tag = "15")]
    Halt(Halt),
    #[prost(message, tag = "16")]
    Submit(Submit),
    #[prost(message, tag = "17")]
    SetStatus(SetStatus),
    #[prost(message, tag = "18")]
    Drive(DriveRequest),
    /// As release 0.1.0 wrote `Join`.
    #[prost(message, tag = "19")]
    Register(WorkerInfo),
    #[prost(uint64, tag = "20")]
    BeginLeave(u64),
    #[prost(uint64, tag = "21")]
    RemoveWorker(u64),
    #[prost(message, tag = "22")]
    Transact(TransactRequest),
    #[prost(message, tag = "23")]
    Swap(Swap),
    #[prost(message, tag = "24")]
    Forget(Forget),
    #[prost(message, tag = "25")]
    Mirrored(Mirrored),
    /// Opens a tenure, and brings the state to version 2 if it is not there yet.
    #[prost(message, tag = "26")]
    Lead(Lead),
    #[prost(message, tag = "27")]
    ReserveBlock(ReserveBlockRequest),
    #[prost(message, tag = "28")]
    Change(CatalogChange),
    #[prost(message, tag = "29")]
    Isolate(Isolate),
    /// To this feature level.
    #[prost(uint32, tag = "30")]
    RaiseLevel(u32),
    #[prost(message, tag = "31")]
    Join(WorkerRecord),
    #[prost(message, tag = "50")]
    RunSchedule(RunSchedule),
    /// By playbook name.
    #[prost(string, tag = "51")]
    RemoveSchedule(String),
}

/// Opens a tenure. The first ever also creates the catalog.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Lead {
    #[prost(string, tag = "1")]
    pub cluster_id: String,
    #[prost(uint32, tag = "2")]
    pub vnode_count: u32,
    #[prost(bool, tag = "3")]
    pub standby: bool,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Deploy {
    #[prost(uint64, tag = "1")]
    pub pipeline: u64,
    #[prost(uint64, tag = "2")]
    pub pipeline_revision: u64,
    #[prost(message, required, tag = "3")]
    pub placement: Placement,
    #[prost(message, repeated, tag = "4")]
    pub assignments: Vec<SlotAssignment>,
}

/// One actor slot of a worker, by name, with the vnodes that it has or last had.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct SlotAssignment {
    #[prost(string, tag = "1")]
    pub worker: String,
    #[prost(uint32, tag = "2")]
    pub index: u32,
    #[prost(uint32, repeated, tag = "3")]
    pub vnodes: Vec<u32>,
    /// The worker is away, and others have its vnodes.
    #[prost(bool, tag = "4")]
    pub vacant: bool,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Commit {
    #[prost(uint64, tag = "1")]
    pub pipeline: u64,
    #[prost(uint64, tag = "2")]
    pub generation: u64,
    #[prost(uint64, tag = "3")]
    pub epoch: u64,
    #[prost(int64, tag = "4")]
    pub time_micros: i64,
    /// The reads that the barrier carried.
    #[prost(btree_map = "uint64, uint64", tag = "5")]
    pub reads: BTreeMap<u64, u64>,
    /// Every worker's report, as one.
    #[prost(message, required, tag = "6")]
    pub report: BarrierReport,
}

/// Ends a generation.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Halt {
    #[prost(uint64, tag = "1")]
    pub pipeline: u64,
    #[prost(uint64, tag = "2")]
    pub pipeline_revision: u64,
    /// Fails the running execution, or else the preparation, if the definition is still the one
    /// that failed.
    #[prost(message, optional, tag = "3")]
    pub failure: Option<Failure>,
    /// With no execution to fail, keep the pipeline stopped.
    #[prost(bool, tag = "4")]
    pub give_up: bool,
}

/// Ends a generation, and takes the step that made it fail out of the plan.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Isolate {
    #[prost(uint64, tag = "1")]
    pub pipeline: u64,
    /// One of the step's nodes. Its name may belong to another step by now.
    #[prost(uint64, tag = "2")]
    pub node: u64,
    #[prost(message, required, tag = "3")]
    pub failure: ObjectFailure,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Submit {
    #[prost(string, tag = "1")]
    pub playbook: String,
    #[prost(message, required, tag = "2")]
    pub request: SubmitRequest,
    #[prost(string, tag = "3")]
    pub traceparent: String,
    /// An execution that follows its sources runs on until this one is ready. Version 1 cancelled it.
    #[prost(bool, tag = "40")]
    pub beside: bool,
    /// The table to read from nothing, for a refresh.
    #[prost(string, tag = "41")]
    pub refresh: String,
    /// That of the playbook's text.
    #[prost(message, optional, tag = "50")]
    pub schedule: Option<Schedule>,
    /// Without this, `schedule` only replaces one that has been started.
    #[prost(bool, tag = "51")]
    pub starts_schedule: bool,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct SetStatus {
    #[prost(uint64, tag = "1")]
    pub execution: u64,
    #[prost(enumeration = "noetl_pb::ExecutionStatus", tag = "2")]
    pub status: i32,
}

/// Puts a merge's outputs where its inputs were.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Swap {
    #[prost(uint64, tag = "1")]
    pub pipeline: u64,
    #[prost(message, repeated, tag = "2")]
    pub inputs: Vec<RunId>,
    #[prost(message, repeated, tag = "3")]
    pub outputs: Vec<Run>,
}

/// Retired runs that need no record any longer.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Forget {
    #[prost(message, repeated, tag = "1")]
    pub runs: Vec<RunId>,
}

/// The last history ids that have been copied out. They never fall.
#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct Mirrored {
    #[prost(uint64, tag = "1")]
    pub postgres_event: u64,
    #[prost(uint64, tag = "2")]
    pub postgres_error: u64,
    #[prost(uint64, tag = "3")]
    pub nats_event: u64,
}

/// What applying a proposal tells its caller.
#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct Outcome {
    #[prost(uint64, tag = "1")]
    pub revision: u64,
    /// The id that was made: of the first number, a worker, an execution or a generation.
    #[prost(uint64, tag = "2")]
    pub id: u64,
    /// A transaction's expectations did not hold.
    #[prost(bool, tag = "3")]
    pub declined: bool,
    #[prost(bool, tag = "4")]
    pub resumed: bool,
    #[prost(bool, tag = "5")]
    pub submit_again: bool,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct State {
    #[prost(string, tag = "1")]
    pub cluster_id: String,
    #[prost(uint32, tag = "2")]
    pub vnode_count: u32,
    #[prost(uint64, tag = "3")]
    pub revision: u64,
    #[prost(uint64, tag = "4")]
    pub catalog_revision: u64,
    #[prost(uint64, tag = "5")]
    pub tenure: u64,
    /// The highest number given out for an epoch, a generation, a read or a lease.
    #[prost(uint64, tag = "6")]
    pub counter: u64,
    /// Executions and workers are counted apart, so that people can type their ids.
    #[prost(uint64, tag = "7")]
    pub last_execution: u64,
    #[prost(uint64, tag = "8")]
    pub last_worker: u64,
    #[prost(btree_map = "uint64, message", tag = "9")]
    pub pipelines: BTreeMap<u64, PipelineRecord>,
    #[prost(btree_map = "uint64, message", tag = "10")]
    pub executions: BTreeMap<u64, ExecutionRecord>,
    #[prost(btree_map = "uint64, message", tag = "11")]
    pub workers: BTreeMap<u64, WorkerRecord>,
    #[prost(btree_map = "string, message", tag = "12")]
    pub registry: BTreeMap<String, Record>,
    #[prost(message, required, tag = "13")]
    pub history: History,
    /// Runs that have left their tree, and that an older view may still name.
    #[prost(message, repeated, tag = "14")]
    pub retired: Vec<Retired>,
    /// The latest calls' outcomes, by request id.
    #[prost(btree_map = "uint64, message", tag = "15")]
    pub answers: BTreeMap<u64, Outcome>,
    /// Version 1 left this and the fields below it unset.
    #[prost(uint32, tag = "16")]
    pub version: u32,
    #[prost(btree_map = "uint64, message", tag = "17")]
    pub objects: BTreeMap<u64, CatalogObject>,
    /// See `ObjectList.version`.
    #[prost(uint64, tag = "18")]
    pub objects_version: u64,
    #[prost(uint64, tag = "19")]
    pub last_object: u64,
    /// The last block of node ids given out.
    #[prost(uint64, tag = "20")]
    pub last_block: u64,
    /// The feature level, or 0 if it has never been raised.
    #[prost(uint32, tag = "21")]
    pub raised_level: u32,
    /// By playbook name.
    #[prost(btree_map = "string, message", tag = "50")]
    pub schedules: BTreeMap<String, ScheduleRecord>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct PipelineRecord {
    #[prost(message, required, tag = "1")]
    pub definition: Pipeline,
    #[prost(message, required, tag = "2")]
    pub progress: Progress,
    #[prost(message, repeated, tag = "3")]
    pub assignments: Vec<SlotAssignment>,
    /// The revision of the definition that the current placement runs.
    #[prost(uint64, tag = "4")]
    pub deployed_revision: u64,
    #[prost(int64, tag = "5")]
    pub time_micros: i64,
    /// By Log node.
    #[prost(btree_map = "uint64, message", tag = "6")]
    pub backlogs: BTreeMap<u64, Backlog>,
    /// By the Log node of a tap whose backfill has ended: the last epoch of the log at that time.
    #[prost(btree_map = "uint64, uint64", tag = "7")]
    pub filled_logs: BTreeMap<u64, u64>,
    /// At the last committed epoch, a candidate step had rows still to come.
    #[prost(bool, tag = "40")]
    pub preparing: bool,
}

/// Bytes that a log's reader has yet to finish with, by the last epoch that they belong to.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Backlog {
    #[prost(btree_map = "uint64, uint64", tag = "1")]
    pub bytes: BTreeMap<u64, u64>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct ExecutionRecord {
    /// Its `steps` and `epoch` are filled in only when it ends.
    #[prost(message, required, tag = "1")]
    pub execution: Execution,
    /// It was unfinished when a one-off command opened the data directory, so it is not run until
    /// it is submitted again.
    #[prost(bool, tag = "2")]
    pub dormant: bool,
    /// Rows delivered, by sink node.
    #[prost(btree_map = "uint64, uint64", tag = "3")]
    pub delivered: BTreeMap<u64, u64>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct WorkerRecord {
    #[prost(message, required, tag = "1")]
    pub info: WorkerInfo,
    #[prost(bool, tag = "2")]
    pub leaving: bool,
    /// The revision that it joined at, before which it reads nothing.
    #[prost(uint64, tag = "3")]
    pub joined_revision: u64,
    /// What it advertised.
    #[prost(string, tag = "4")]
    pub version: String,
}

/// What the `noetl` system tables show. Each map is by id, and holds only the latest entries.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct History {
    #[prost(btree_map = "uint64, message", tag = "1")]
    pub events: BTreeMap<u64, Event>,
    #[prost(btree_map = "uint64, message", tag = "2")]
    pub commands: BTreeMap<u64, Command>,
    #[prost(btree_map = "uint64, message", tag = "3")]
    pub errors: BTreeMap<u64, RowError>,
    #[prost(message, required, tag = "4")]
    pub mirrored: Mirrored,
    /// Ids start above this, which a restore raises past any that were copied out.
    #[prost(uint64, tag = "5")]
    pub floor: u64,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct Retired {
    #[prost(message, required, tag = "1")]
    pub run: RunId,
    /// The first revision whose view does not name it.
    #[prost(uint64, tag = "2")]
    pub revision: u64,
}

/// A snapshot, or a backup.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Image {
    #[prost(uint32, tag = "1")]
    pub format_version: u32,
    #[prost(bytes = "bytes", tag = "2")]
    pub state: Bytes,
    #[prost(fixed32, tag = "3")]
    pub crc32: u32,
}
