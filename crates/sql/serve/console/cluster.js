// The cluster page: members, caches, and each pipeline's placement, barriers and state.

import { HEIGHT, barrierChart, chart } from "./chart.js";
import { badge, card, h, note, numeric, svg, table } from "./dom.js";
import { bytes, count, percent, time } from "./format.js";

const COLOURS = 6;
const LEVELS = [0, 1, 2, 3, 4, 5, 6];

/**
 * @param {WorkerInfo[]} workers
 * @param {number} id
 */
const colour = (workers, id) => `worker-${workers.findIndex((worker) => worker.id === id) % COLOURS}`;

/** @param {Cluster} cluster */
function members({ members: meta, workers, compactors }) {
  const rows = [
    ...meta.map((member) => [
      "meta", String(member.id), member.address,
      [badge(member.leader ? "leader" : "follower"), ` log at ${count(member.log_index)}`],
    ]),
    ...workers.map((worker) => [
      "worker", [h("span", { class: `swatch ${colour(workers, worker.id)}` }), worker.name], worker.address,
      `${worker.parallelism} actor slots, ${bytes(worker.state_memory_bytes)} of state in memory`,
    ]),
    ...compactors.map((name) => ["compactor", name, "", ""]),
  ];
  return card("Members", table("Members", ["Role", "Name", "Address", "State"], rows));
}

/** @param {Cluster} cluster */
function caches({ workers }) {
  /** @type {(worker: WorkerInfo, pool: Pool) => Child[]} */
  const row = (worker, pool) => [
    worker.name,
    pool.name,
    [
      h("meter", { max: pool.capacity_bytes, value: pool.live_bytes, "aria-label": "Used" }),
      ` ${bytes(pool.live_bytes)} of ${bytes(pool.capacity_bytes)}`,
    ],
    pool.hits + pool.misses ? percent(pool.hits / (pool.hits + pool.misses)) : "no reads",
    count(pool.evictions),
    bytes(pool.spill_backlog_bytes),
    pool.files_at_level.join(" · "),
  ];
  const columns = [
    "Worker", "Pool", "Used", numeric("Hits"), numeric("Evictions"), numeric("To upload"), "Files by level",
  ];
  const rows = workers.flatMap((worker) => worker.pools.map((pool) => row(worker, pool)));
  return card("Disk cache", table("Disk cache", columns, rows));
}

/**
 * @param {Pipeline} pipeline
 * @param {Cluster} cluster
 */
function vnodeMap({ slots }, { workers, vnode_count: total }) {
  const shapes = [];
  /** @type {Map<number, number>} */
  const shares = new Map();
  for (const { worker, vnodes } of slots) {
    shares.set(worker, (shares.get(worker) ?? 0) + vnodes.length);
    const owned = new Set(vnodes);
    for (const first of vnodes.filter((vnode) => !owned.has(vnode - 1))) {
      let end = first;
      while (owned.has(end)) end++;
      shapes.push(svg("rect",
        { x: first, width: end - first, height: HEIGHT, class: colour(workers, worker) },
        svg("title", {}, `vnodes ${first} to ${end - 1}`)));
    }
  }
  /** @param {[number, number]} entry */
  const share = ([id, number]) => `${workers.find((worker) => worker.id === id)?.name ?? id}: ${number}`;
  const summary = [...shares].map(share).join(", ") || "not deployed";
  return chart(summary, total, shapes);
}

/** @param {Overview} overview */
function levels({ pipelines }) {
  /** @param {Level | undefined} level */
  const cell = (level) => level ? [bytes(level.bytes), h("small", {}, `runs: ${level.runs}`)] : "–";
  const rows = pipelines.map((pipeline) =>
    [pipeline.name, ...LEVELS.map((number) => cell(pipeline.levels.find((l) => l.level === number)))]);
  const columns = ["Pipeline", ...LEVELS.map((number) => numeric(`L${number}`))];
  return card("LSM levels", table("LSM levels", columns, rows));
}

/** @param {Cluster} cluster */
function compactions({ compactions: done }) {
  const columns = ["Ended", "Reason", numeric("To level"), numeric("Read"), numeric("Written")];
  const rows = done.map((task) => [
    time(task.ended_micros), task.reason, task.target_level, bytes(task.input_bytes), bytes(task.output_bytes),
  ]);
  return card("Compactions", rows.length ? table("Compactions", columns, rows) : note("None yet."));
}

/** @param {Overview} overview */
export function render(overview) {
  const { cluster, pipelines } = overview;
  const rows = pipelines.map((one) => [one.name, vnodeMap(one, cluster), barrierChart(one)]);
  return [
    members(cluster),
    card("Placement and barriers", table("Placement", ["Pipeline", "Vnode map", "Barrier latency"], rows)),
    caches(cluster),
    levels(overview),
    compactions(cluster),
  ];
}
