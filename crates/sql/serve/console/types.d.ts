// What the server's JSON routes answer with, and the shapes that the pages share. Only the type
// checker reads this file.

interface Overview {
  now_micros: number;
  pipelines: Pipeline[];
  executions: Execution[];
  schedules: Schedule[];
  cluster: Cluster;
}

interface Schedule {
  playbook: string;
  cron: string;
  timezone: string;
  next_run_micros: number | null;
  last_execution: number;
}

interface Failure {
  step: string;
  message: string;
}

interface Execution {
  id: number;
  playbook: string;
  status: string;
  started_micros: number;
  ended_micros: number | null;
  failure: Failure | null;
  notices: string[];
}

interface Pipeline {
  name: string;
  schema: string;
  state: string;
  revision: number;
  epoch: number;
  /** The one that is unfinished. */
  execution: number | null;
  failure: Failure | null;
  failed_change: Failure | null;
  filling: Filling[];
  throttled: string;
  barrier_micros: number[];
  steps: Step[];
  slots: { worker: number; vnodes: number[] }[];
  levels: Level[];
}

interface Filling {
  name: string;
  rows: number;
  expected_rows: number | null;
}

interface Level {
  level: number;
  runs: number;
  bytes: number;
}

interface Step {
  name: string;
  kind: string;
  /** Each as its pipeline and its name. */
  upstream: [string, string][];
  stored: boolean;
  refreshable: boolean;
  state: string;
  last_error: string;
  last_error_micros: number | null;
  lag_micros: number;
  state_bytes: number;
  cpu_micros: number;
  rows_in: number;
  rows_out: number;
  back_pressure: number;
  lag_bytes: number | null;
}

interface Cluster {
  vnode_count: number;
  members: { id: number; address: string; leader: boolean; log_index: number }[];
  workers: WorkerInfo[];
  compactors: string[];
  compactions: {
    reason: string;
    ended_micros: number;
    input_bytes: number;
    output_bytes: number;
    target_level: number;
  }[];
}

interface WorkerInfo {
  id: number;
  name: string;
  address: string;
  parallelism: number;
  state_memory_bytes: number;
  pools: Pool[];
}

interface Pool {
  name: string;
  capacity_bytes: number;
  live_bytes: number;
  hits: number;
  misses: number;
  evictions: number;
  spill_backlog_bytes: number;
  files_at_level: number[];
}

interface Plan {
  query: string;
  plan: string;
  place: string | null;
}

interface SqlRequest {
  sql: string;
  session?: string;
  number?: number;
  close?: boolean;
}

interface SqlAnswer {
  results?: SqlResult[];
  error?: { message: string; sqlstate: string; position?: number };
  notices?: string[];
  warnings?: string[];
  session?: string;
  transaction?: "open" | "failed" | null;
}

type SqlResult = SqlRows | { tag: string; columns?: undefined; rows?: undefined };

interface SqlRows {
  columns: { name: string; type: string }[];
  rows: (string | null)[][];
  truncated: boolean;
}

/** A step with what the page has worked out about it. */
interface ShownStep extends Step {
  pipeline: string;
  /** What the graph calls it. */
  label: string;
  fullName: string;
  link: string;
  /** The links of its upstream steps. */
  inputs: string[];
  samples: Sample[];
  rate: number;
  cores: number;
  setAside?: number;
}

interface Sample {
  at: number;
  rows: number;
  cpuMicros: number;
  lagMicros: number;
  rate: number;
  cores: number;
}

/** What was fetched for the chosen step. A string says why there are no rows. */
interface Detail {
  link: string;
  revision: number;
  epoch: number;
  plan: Plan;
  rows: SqlRows | string | null;
  setAside: SqlRows | string | null;
  setAsideCount?: number;
}

/** An empty role is the administrator, whose secret is the token. */
interface Account {
  role: string;
  secret: string;
}

interface Page {
  render(overview: Overview, names: string[]): Node[];
  load?(overview: Overview, names: string[]): Promise<void>;
}

/** A place in the graph: a step's, or that of an edge which passes through a column. */
interface Box {
  column: number;
  x: number;
  y: number;
  width: number;
  height: number;
  before: Box[];
}

interface StepBox extends Box {
  step: ShownStep;
}

/** An edge, as the boxes that it passes. */
type Route = [StepBox, ...Box[]];

/** An element's content. Nested lists are flattened, and false and absent values left out. */
type Child = Node | string | number | false | null | undefined | Child[];

type Attributes = Record<string, string | number | false | null | undefined>;

interface TableColumn {
  title: string;
  hint?: string;
  number?: boolean;
}
