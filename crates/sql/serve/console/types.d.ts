// What the server's JSON routes answer with, and the shapes that the pages share. Only the type
// checker reads this file.

interface Overview {
  now_micros: number;
  pipelines: Pipeline[];
  executions: Execution[];
  cluster: Cluster;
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
  state: string;
  epoch: number;
  failure: Failure | null;
  throttled: string;
  barrier_micros: number[];
  steps: Step[];
  slots: { worker: number; vnodes: number[] }[];
  levels: Level[];
}

interface Level {
  level: number;
  runs: number;
  bytes: number;
}

interface Step {
  name: string;
  kind: string;
  upstream: string[];
  stored: boolean;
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
}

interface SqlAnswer {
  results?: SqlResult[];
  error?: { message: string };
}

type SqlResult = SqlRows | { tag: string; columns?: undefined; rows?: undefined };

interface SqlRows {
  columns: { name: string; type: string }[];
  rows: (string | null)[][];
  truncated: boolean;
}

/** A step with what the page has worked out about it. */
interface ShownStep extends Step {
  link: string;
  rate: number;
  failure: string | false;
  rowErrors?: number;
  lastRowError?: string | null;
}

/** A place in the graph: a step's, or that of an edge which passes through a column. */
interface Box {
  column: number;
  x: number;
  y: number;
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
