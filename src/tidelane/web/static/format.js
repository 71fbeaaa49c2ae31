// Numbers and times as people read them.

/** Without Intl, which takes longer to start than most pages take to draw. */
export function number(value) {
  const size = Math.abs(value);
  if (size >= 100) return value.toFixed(0).replace(/\B(?=(\d{3})+$)/g, ",");
  return String(Number(Number(value).toFixed(size >= 1 ? 1 : size >= 0.1 ? 2 : 3)));
}

/** For counts that run into millions. */
export function large(value) {
  const [size, unit] = [[1e12, "T"], [1e9, "B"], [1e6, "M"], [1e3, "k"]].find(([least]) => value >= least) ?? [1, ""];
  return number(value / size) + unit;
}

export const percent = (share) => `${Math.round(share * 100)}%`;
export const counted = (count, noun) => `${number(count)} ${noun}${number(count) === "1" ? "" : "s"}`;
export const gibibytes = (mib) => `${number(mib / 1024)} GiB`;
export const sum = (values) => values.reduce((total, value) => total + value, 0);
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function money(amount, currency) {
  const style = /^[A-Z]{3}$/.test(currency) ? { style: "currency", currency } : {};
  return amount.toLocaleString("en", { ...style, minimumFractionDigits: 2, maximumFractionDigits: 2 });
}

export function duration(seconds) {
  if (seconds < 1) return `${number(seconds * 1000)} ms`;
  if (seconds < 90) return `${number(seconds < 10 ? seconds : Math.round(seconds))} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${number(seconds / 3600)} h` : `${number(seconds / 86_400)} d`;
}

export const age = (time) => duration(Math.max(Math.round(Date.now() / 1000 - time), 1));

/** An amount and its unit, which is hours unless the `largest` of a column would be a small fraction. */
export function gpuTime(hours, largest = hours) {
  if (largest >= 1 || largest === 0) return [number(hours), "GPU-hours"];
  return largest >= 1 / 30 ? [number(hours * 60), "GPU-minutes"] : [number(hours * 3600), "GPU-seconds"];
}

const pad = (value) => String(value).padStart(2, "0");
const MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split(" ");

export function clock(time, withSeconds = true) {
  const at = new Date(time * 1000);
  return `${pad(at.getHours())}:${pad(at.getMinutes())}${withSeconds ? `:${pad(at.getSeconds())}` : ""}`;
}

export function day(time) {
  const at = new Date(time * 1000);
  return `${MONTHS[at.getMonth()]} ${at.getDate()}`;
}

export const moment = (time) => `${day(time)}, ${clock(time)}`;

export function places(gpus, max = 2) {
  const all = Object.entries(gpus).map(([node, ids]) => (ids.length ? `${node}:${span(ids)}` : node));
  return all.slice(0, max).join(" ") + (all.length > max ? ` +${counted(all.length - max, "node")}` : "");
}

function span(ids) {
  return ids.length > 2 && ids.at(-1) - ids[0] === ids.length - 1 ? `${ids[0]}–${ids.at(-1)}` : ids.join(",");
}

/** So that node-9 comes before node-10. */
export function sorted(items, nameOf) {
  const keyed = items.map((item) => [nameOf(item).toLowerCase().replace(/\d+/g, (digits) => digits.padStart(12, "0")), item]);
  return keyed.sort(([a], [b]) => (a > b) - (a < b)).map(([, item]) => item);
}
