// The pipelines page: the list, one pipeline's graph, the chosen step, and the executions.

import * as api from "./api.js";
import { barrierChart, charts, line } from "./chart.js";
import { badge, card, control, facts, h, note, numeric, problem, table } from "./dom.js";
import { bytes, compact, count, duration, rows, time } from "./format.js";
import { graph } from "./graph.js";
import { shownSteps, stepLink } from "./samples.js";
import * as stepCard from "./step.js";

// Counting the rows that are set aside reads them all.
const RECOUNT_MICROS = 3e6;

/** @type {{at: number, byStep: Map<string, number>}} */
let setAside = { at: 0, byStep: new Map() };

/**
 * @param {Overview} overview
 * @param {string[]} names
 */
function chosen({ pipelines, executions }, [pipelineName, stepName]) {
  /** @param {string | undefined} name */
  const named = (name) => pipelines.find((pipeline) => pipeline.name === name);
  const pipeline = pipelineName ? named(pipelineName) : named(executions[0]?.playbook) ?? pipelines[0];
  /** @type {ShownStep[]} */
  const steps = (pipeline ? shownSteps(pipeline) : [])
    .map((step) => ({ ...step, setAside: setAside.byStep.get(step.link) }));
  return { pipeline, steps, step: steps.find((step) => step.name === stepName) };
}

/**
 * Fetches what the page shows besides the overview.
 * @param {Overview} overview
 * @param {string[]} names
 */
export async function load(overview, names) {
  if (overview.now_micros - setAside.at > RECOUNT_MICROS) {
    const found = await api.query("SELECT pipeline, step, rows_set_aside FROM noetl.steps WHERE rows_set_aside > 0");
    const counts = found.rows.map((row) => row.map(String));
    setAside = { at: overview.now_micros, byStep: new Map(counts.map(([p, s, n]) => [stepLink(p, s), Number(n)])) };
  }
  const { pipeline, step } = chosen(overview, names);
  if (pipeline && step) await stepCard.load(pipeline, step);
}

/**
 * The steps of other pipelines that these read.
 * @param {Overview} overview
 * @param {Pipeline} pipeline
 * @param {ShownStep[]} steps
 */
function outsideSteps({ pipelines }, pipeline, steps) {
  const used = new Set(steps.flatMap((step) => step.inputs));
  return pipelines.filter((other) => other !== pipeline).flatMap(shownSteps)
    .filter((step) => used.has(step.link))
    .map((step) => ({ ...step, label: step.fullName, inputs: [] }));
}

/** @param {Pipeline} pipeline */
function pauseOrResume({ name, state, execution }) {
  if (execution === null) return null;
  return state === "paused"
    ? control("Resume", { action: "resume", execution }, `${name} goes on.`)
    : control("Pause", { action: "pause", execution }, `${name} is paused at a checkpoint.`);
}

/** @param {Filling} step */
function filling({ name, rows: read, expected_rows: expected }) {
  const max = expected && Math.max(expected, read);
  return h("li", {}, h("progress", { max, value: max && read, "aria-label": name }),
    ` ${name}: ${rows(read)} read${max ? ` of about ${count(max)}` : ""}`);
}

/**
 * @param {ShownStep[]} steps
 * @param {(samples: Sample[]) => number} combine
 */
function together(steps, combine) {
  const length = Math.max(0, ...steps.map((step) => step.samples.length));
  return Array.from({ length }, (_, index) => combine(steps.flatMap((step) => step.samples.at(index - length) ?? [])));
}

/** @type {(start: string, failure: Failure | null) => Child} */
const failureNote = (start, failure) => failure && problem(`${start}${failure.step && `${failure.step}: `}${failure.message}`);

/**
 * @param {Overview} overview
 * @param {Pipeline} pipeline
 * @param {ShownStep[]} steps
 * @param {ShownStep | undefined} selected
 */
function pipelineCard(overview, pipeline, steps, selected) {
  const outside = outsideSteps(overview, pipeline, steps);
  const first = [...outside, ...steps].filter((step) => step.inputs.length === 0);
  const rates = together(first, (samples) => samples.reduce((sum, sample) => sum + sample.rate, 0));
  const lags = together(steps, (samples) => Math.max(...samples.map((sample) => sample.lagMicros)));
  return h("section", { class: "card", id: "pipeline" },
    h("div", { class: "title" },
      h("h1", {}, pipeline.name), badge(pipeline.state), pauseOrResume(pipeline),
      facts([
        ["Epoch", count(pipeline.epoch)],
        ["State", bytes(pipeline.levels.reduce((sum, level) => sum + level.bytes, 0))],
      ])),
    graph([...outside, ...steps], selected?.link),
    failureNote("", pipeline.failure),
    failureNote("The last change failed, and the version before it runs on. ", pipeline.failed_change),
    pipeline.throttled && note(`Sources are held back: ${pipeline.throttled}`),
    pipeline.filling.length > 0 && [h("h3", {}, "Being filled"), h("ul", { id: "filling" }, pipeline.filling.map(filling))],
    charts([
      ["Rows in a second", line(rates, compact)],
      ["Longest lag", line(lags, duration)],
      ["Barrier time", barrierChart(pipeline)],
    ]),
    !selected && note("Choose a step to see its rows and plan."));
}

/** @param {Cluster} cluster */
function firstSteps({ members }) {
  // A member that listens on every interface is where this page came from.
  const server = members.map(({ address }) => address.replace(/^(0\.0\.0\.0|\[::\])/, location.hostname)).join(",");
  const playbook = "[{step: notes, kind: table, schema: [{id: int}, {note: text}], primary_key: [id]}]";
  return card("No pipelines yet",
    note(`Create a table on the SQL page, or run a playbook${api.account() ? ", with NOETL_API_TOKEN set" : ""}:`),
    h("pre", { tabindex: 0 }, `echo '${playbook}' > hello.yaml\nnoetl run hello.yaml --server ${server}`));
}

/** @param {Overview} overview */
function executionsCard({ executions, now_micros: now }) {
  /** @param {Execution} execution */
  const row = (execution) => [
    String(execution.id),
    h("a", { href: stepLink(execution.playbook) }, execution.playbook),
    badge(execution.status),
    time(execution.started_micros),
    duration((execution.ended_micros ?? now) - execution.started_micros),
    execution.failure?.message ?? execution.notices.join(" "),
  ];
  const columns = [numeric("Id"), "Playbook", "Status", "Started", numeric("Took"), "Message"];
  return executions.length > 0 && card("Executions", table("Executions", columns, executions.map(row)));
}

/**
 * @param {Overview} overview
 * @param {string[]} names
 */
export function render(overview, names) {
  const { pipeline, steps, step } = chosen(overview, names);
  /** @param {Pipeline} one */
  const entry = (one) =>
    h("a", { href: stepLink(one.name), "aria-current": one === pipeline && "true" },
      h("span", {}, one.name), badge(one.state));
  const missing = () => names[0]
    ? card("No pipeline", note(`There is no pipeline called ${names[0]}. A run that fails before it is planned makes none.`))
    : firstSteps(overview.cluster);
  return [
    h("nav", { "aria-label": "Pipelines" }, overview.pipelines.map(entry)),
    h("div", {},
      pipeline ? pipelineCard(overview, pipeline, steps, step) : missing(),
      pipeline && step && stepCard.render(pipeline, step),
      executionsCard(overview)),
  ];
}
