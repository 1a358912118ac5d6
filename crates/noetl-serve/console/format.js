// Numbers, sizes and times as people read them.

const whole = new Intl.NumberFormat("en");
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const count = (number) => whole.format(number);

export const rows = (number) => `${count(number)} ${number === 1 ? "row" : "rows"}`;

export const compact = (number) => short.format(number);

export const percent = (share) => `${Math.round(share * 100)}%`;

export function bytes(number) {
  const units = ["B", "KB", "MB", "GB", "TB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(number, 1)) / 10), units.length - 1);
  return `${Number((number / 1024 ** power).toFixed(1))} ${units[power]}`;
}

export function duration(micros) {
  const seconds = micros / 1e6;
  if (seconds < 1) return `${Number((micros / 1000).toFixed(1))} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return `${(seconds / 3600).toFixed(1)} h`;
}

export const time = (micros) => new Date(micros / 1000).toLocaleString();
