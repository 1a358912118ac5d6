// What the page has seen of each step while it was open, from which it works out rates.

const KEPT_MICROS = 300e6;
// Counts move once a barrier, so a rate is taken over several.
const RATE_WINDOW_MICROS = 4e6;

/** @type {Map<string, Sample[]>} */
let byStep = new Map();

/** @param {...string} names */
export const stepLink = (...names) => `#/pipelines/${names.map(encodeURIComponent).join("/")}`;

/** @param {Overview} overview */
export function record({ pipelines, now_micros: at }) {
  byStep = new Map(pipelines.flatMap((pipeline) => pipeline.steps.map((step) => {
    const link = stepLink(pipeline.name, step.name);
    const samples = (byStep.get(link) ?? []).filter((sample) => at - sample.at < KEPT_MICROS);
    const since = samples.find((sample) => at - sample.at <= RATE_WINDOW_MICROS) ?? samples.at(-1);
    // A count starts again with each execution.
    /** @type {(now: number, before: number | undefined) => number} */
    const perMicro = (now, before = now) => since ? Math.max(now - before, 0) / Math.max(at - since.at, 1) : 0;
    samples.push({
      at,
      rows: step.rows_out,
      cpuMicros: step.cpu_micros,
      lagMicros: step.lag_micros,
      rate: perMicro(step.rows_out, since?.rows) * 1e6,
      cores: perMicro(step.cpu_micros, since?.cpuMicros),
    });
    return [link, samples];
  })));
}

/**
 * A pipeline's steps, with what the page has worked out about them.
 * @param {Pipeline} pipeline
 * @returns {ShownStep[]}
 */
export const shownSteps = (pipeline) => pipeline.steps.map((step) => {
  const link = stepLink(pipeline.name, step.name);
  // The first has nothing before it to give it a rate.
  const samples = byStep.get(link)?.slice(1) ?? [];
  const { rate = 0, cores = 0 } = samples.at(-1) ?? {};
  const inputs = step.upstream.map((names) => stepLink(...names));
  const fullName = `${pipeline.schema}.${step.name}`;
  return { ...step, pipeline: pipeline.name, label: step.name, fullName, link, inputs, samples, rate, cores };
});
