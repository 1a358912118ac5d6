// Numbers, sizes and times as people read them.

const whole = new Intl.NumberFormat("en");
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

/** @param {number} number */
export const count = (number) => whole.format(number);

/** @param {number} number */
export const rows = (number) => `${count(number)} ${number === 1 ? "row" : "rows"}`;

/** @param {number} number */
export const compact = (number) => short.format(number);

/** @param {number} share */
export const percent = (share) => `${Math.round(share * 100)}%`;

/** @param {number} number */
export function bytes(number) {
  const units = ["B", "KB", "MB", "GB", "TB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(number, 1)) / 10), units.length - 1);
  return `${Number((number / 1024 ** power).toFixed(1))} ${units[power]}`;
}

/** @param {number} micros */
export function duration(micros) {
  const seconds = micros / 1e6;
  if (seconds < 1) return `${Number((micros / 1000).toFixed(1))} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return `${(seconds / 3600).toFixed(1)} h`;
}

/** @param {number} micros */
export const time = (micros) => new Date(micros / 1000).toLocaleString();

/** @param {unknown} error */
export function message(error) {
  if (error instanceof DOMException && error.name === "TimeoutError") return "the server does not answer";
  // What `fetch` throws when the connection fails.
  if (error instanceof TypeError) return "the server cannot be reached";
  return error instanceof Error ? error.message : String(error);
}
