// The pipelines page: the list, one pipeline's graph, the chosen step, and the executions.

import * as api from "./api.js";
import { badge, card, h, note, numeric, problem, resultTable, table } from "./dom.js";
import { bytes, count, duration, percent, time } from "./format.js";
import { graph, stepLink } from "./graph.js";

const PREVIEW_ROWS = 100;
// Counts move once a barrier, so a rate is taken over several.
const RATE_WINDOW_MICROS = 4e6;

/** @type {Overview[]} */
const samples = [];
/** @type {{pipeline: string, name: string | null, total: number, message: string | null}[]} */
let rowErrors = [];
/** @type {{link: string, version: string, plan: Plan, rows: SqlAnswer | null} | null} */
let detail = null;

/** @param {Overview} overview */
export function record(overview) {
  samples.push(overview);
  while (samples.length > 2 && overview.now_micros - samples[0].now_micros > RATE_WINDOW_MICROS) {
    samples.shift();
  }
}

/**
 * @template {{name: string}} T
 * @param {T[] | undefined} list
 * @param {string | undefined} name
 */
const named = (list, name) => list?.find((item) => item.name === name);

/**
 * @param {Pipeline} pipeline
 * @param {Step} step
 */
function rate(pipeline, step) {
  const [first, last] = [samples[0], samples[samples.length - 1]];
  const before = named(named(first.pipelines, pipeline.name)?.steps, step.name)?.rows_out ?? 0;
  const seconds = (last.now_micros - first.now_micros) / 1e6;
  return seconds > 0 ? Math.max(step.rows_out - before, 0) / seconds : 0;
}

/**
 * @param {Overview} overview
 * @param {string | undefined} name
 */
function chosenPipeline({ pipelines, executions }, name) {
  if (name) return named(pipelines, name);
  return named(pipelines, executions[0]?.playbook) ?? pipelines[0];
}

/**
 * Fetches what the page shows besides the overview.
 * @param {Overview} overview
 * @param {string[]} names
 */
export async function load(overview, [pipelineName, stepName]) {
  const pipeline = chosenPipeline(overview, pipelineName);
  if (!pipeline) return;
  const errors = await api.sql(
    `SELECT DISTINCT ON (step) step, count(*) OVER (PARTITION BY step), message
     FROM noetl.errors WHERE pipeline = $1 ORDER BY step, created_at DESC`,
    { parameters: [pipeline.name] });
  rowErrors = (errors.results?.[0]?.rows ?? []).map(([name, total, message]) =>
    ({ pipeline: pipeline.name, name, total: Number(total), message }));

  const step = named(pipeline.steps, stepName);
  if (!step) return;
  const link = stepLink(pipeline.name, step.name);
  const version = `${step.rows_in} ${step.rows_out} ${pipeline.state}`;
  if (detail?.link === link && detail.version === version && !detail.rows?.error) return;
  const query = `SELECT * FROM ${api.quoted(pipeline.name)}.${api.quoted(step.name)}`;
  const [plan, rows] = await Promise.all([
    api.plan(pipeline.name, step.name),
    step.stored ? api.sql(query, { maxRows: PREVIEW_ROWS }) : null,
  ]);
  detail = { link, version, plan, rows };
}

/**
 * @param {Pipeline} pipeline
 * @param {Step} step
 * @returns {ShownStep}
 */
function describe(pipeline, step) {
  const errors = rowErrors.find((e) => e.pipeline === pipeline.name && e.name === step.name);
  return {
    ...step,
    link: stepLink(pipeline.name, step.name),
    rate: rate(pipeline, step),
    failure: pipeline.failure?.step === step.name && pipeline.failure.message,
    rowErrors: errors?.total,
    lastRowError: errors?.message,
  };
}

/**
 * The steps of other pipelines that this one reads.
 * @param {Overview} overview
 * @param {Pipeline} pipeline
 */
function outsideSteps(overview, pipeline) {
  const used = new Set(pipeline.steps.flatMap((step) => step.upstream));
  return overview.pipelines.flatMap((other) => other.steps
    .map((step) => ({ ...describe(other, step), name: `${other.name}.${step.name}`, upstream: [] }))
    .filter((step) => used.has(step.name)));
}

/** @param {(string[] | false)[]} pairs */
const facts = (pairs) => h("dl", { class: "facts" },
  pairs.map((pair) => pair && h("div", {}, h("dt", {}, pair[0]), h("dd", {}, pair[1]))));

/**
 * @param {Overview} overview
 * @param {Pipeline} pipeline
 * @param {ShownStep[]} steps
 * @param {string | undefined} selected
 */
function pipelineCard(overview, pipeline, steps, selected) {
  const { failure, throttled, barrier_micros: barriers } = pipeline;
  return h("section", { class: "card" },
    h("div", { class: "title" },
      h("h1", {}, pipeline.name), badge(pipeline.state),
      facts([
        ["Epoch", count(pipeline.epoch)],
        barriers.length > 0 && ["Last barrier", duration(barriers[barriers.length - 1])],
        ["State", bytes(pipeline.levels.reduce((sum, level) => sum + level.bytes, 0))],
      ])),
    graph([...outsideSteps(overview, pipeline), ...steps], selected),
    failure && problem(failure.step ? `${failure.step}: ${failure.message}` : failure.message),
    throttled && note(`Sources are held back: ${throttled}`),
    !selected && note("Choose a step to see its rows and plan."));
}

/** @param {SqlAnswer} answer */
function preview({ results: [result] = [], error }) {
  return error ? problem(error.message) : result?.columns && resultTable("Rows", result);
}

/** @param {ShownStep} step */
function stepCard(step) {
  const { plan, rows } = detail?.link === step.link ? detail : {};
  /** @type {(label: string, text: string) => Child} */
  const code = (label, text) => text && [h("h3", {}, label), h("pre", { tabindex: 0 }, text)];
  return h("section", { class: "card", id: "step" },
    h("div", { class: "title" },
      h("h2", {}, step.name), badge(step.kind),
      facts([
        ["Rows in", count(step.rows_in)],
        ["Rows out", count(step.rows_out)],
        ["Back-pressure", percent(step.back_pressure)],
        step.lag_bytes !== null && ["Lag", bytes(step.lag_bytes)],
      ])),
    step.failure && problem(step.failure),
    step.rowErrors && problem(`${count(step.rowErrors)} in noetl.errors. The latest: ${step.lastRowError}`),
    !plan && note("Loading…"),
    h("div", { class: "columns" },
      rows && h("div", {}, h("h3", {}, "Rows"), preview(rows)),
      plan && h("div", {}, code("Query", plan.query), code("Plan", plan.plan))));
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
  return card("Executions", executions.length
    ? table("Executions", columns, executions.map(row))
    : note("None yet. Start one with: noetl run PLAYBOOK --server ADDRESS"));
}

/**
 * @param {Overview} overview
 * @param {string[]} names
 */
export function render(overview, [pipelineName, stepName]) {
  const pipeline = chosenPipeline(overview, pipelineName);
  const steps = pipeline?.steps.map((step) => describe(pipeline, step)) ?? [];
  const step = named(steps, stepName);
  /** @param {Pipeline} one */
  const entry = (one) =>
    h("a", { href: stepLink(one.name), "aria-current": one === pipeline && "true" },
      h("span", {}, one.name), badge(one.state));
  const missing = pipelineName
    ? `There is no pipeline called ${pipelineName}.`
    : "Run a playbook, or create a table in the SQL box.";
  return [
    h("nav", { "aria-label": "Pipelines" }, overview.pipelines.map(entry)),
    h("div", {},
      pipeline ? pipelineCard(overview, pipeline, steps, step?.name) : card("No pipeline", note(missing)),
      step && stepCard(step),
      executionsCard(overview)),
  ];
}
