// Charts over time: bands that are stacked, and traces drawn over them.

import { ACTIVITIES } from "./activity.js";
import { h, patch } from "./dom.js";
import { capital, clock, day, moment, number, sum } from "./format.js";

const { serving, training, held, idle, down } = ACTIVITIES;
/** The uses of GPU time. That of a shared GPU is split among the first three. */
export const BANDS = { serving, training, held, idle, down };
const SIDE = 1000;
const DAY = 86_400;
const TIME_STEPS = [1, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 7200, 10_800, 21_600, 43_200]
  .concat([1, 2, 7, 14, 30, 61].map((days) => days * DAY));

/** GPUs stacked by what they do, with demand and the forecast drawn over them. */
export function tideChart({ times, series, ahead }) {
  const [first, now] = [times[0], times.at(-1)];
  const future = ahead.filter(([time]) => time > now && time <= now + (now - first) / 4);
  const line = (name, values = [...series[name], ...future.map(() => null)]) => ({ name, title: capital(name), values });
  const foreseen = [...series.forecast.map((gpus) => gpus || null), ...future.map(([, gpus]) => gpus)];
  const forecast = foreseen.some(Boolean) ? [{ ...line("forecast", foreseen), dashed: true }] : [];
  const drawn = { bands: Object.keys(BANDS).map((band) => line(band)), traces: [line("demand"), ...forecast] };
  // Demand may pass the fleet, but one spike must not flatten everything else.
  return plot("GPUs over time", [...times, ...future.map(([time]) => time)], { ...drawn, overshoot: 1.25 });
}

/**
 * Each band and trace has a `name`, which is the class of its colour, a `title`, and `values` with
 * null for gaps. The axis reaches at `least` so high, and at most `overshoot` times the bands.
 */
export function plot(label, times, { bands = [], traces = [], format = number, least = 1, overshoot = Infinity }) {
  const [first, last] = [times[0], Math.max(times.at(-1), times[0] + 1)];
  const stacked = Math.max(...times.map((_, index) => sum(bands.map((band) => band.values[index] ?? 0))), least);
  const top = Math.min(Math.max(stacked, ...traces.flatMap((trace) => trace.values)), stacked * overshoot);
  const x = (time) => (time - first) / (last - first);
  const y = (value) => 1 - Math.min(value / top, 1);
  const along = (spell, values) => spell.map((index) => `${(x(times[index]) * SIDE).toFixed(1)},${(y(values[index]) * SIDE).toFixed(1)}`);

  let floor = times.map(() => 0);
  const areas = bands.map(({ name, values }) => {
    const [below, above] = [floor, floor.map((level, index) => level + values[index])];
    floor = above;
    const shapes = unbroken(values).map((spell) => `M${[...along(spell, above), ...along(spell, below).reverse()].join("L")}Z`);
    return h("path.band", { class: name, d: shapes.join("") });
  });
  // With a last step of no length, a value between two gaps shows as a dot.
  const lines = traces.map(({ name, values, dashed }) =>
    h("path.trace", { class: `${name} ${dashed ? "dashed" : ""}`, d: unbroken(values).map((spell) => `M${along(spell, values).join("L")}h0`).join("") }),
  );
  const levels = levelTicks(top, least);

  return h(
    "div.chart",
    { tabindex: 0, role: "img", "aria-label": `${label}. The arrow keys read out values.`, ...reader(times, [...bands, ...traces], format, x) },
    h("svg", { viewBox: `0 0 ${SIDE} ${SIDE}`, preserveAspectRatio: "none" },
      areas,
      h("path.rule", { d: levels.map((level) => `M0,${y(level) * SIDE}H${SIDE}`).join("") }),
      lines,
    ),
    h("div", levels.map((level) => h("span.tick.y", { style: `top:${y(level) * 100}%` }, level ? format(level) : 0))),
    h("div", timeTicks(first, last).map(([time, text]) => h("span.tick.x", { style: `left:${x(time) * 100}%` }, text))),
    h("div", { mount() {}, "aria-live": "polite" }),
  );
}

export function legendOf({ bands = [], traces = [] }) {
  return h("div.legend",
    bands.map(({ name, title }) => h("span.key", { class: name }, title)),
    traces.map(({ name, title, dashed }) => h("span.key.line", { class: `${name} ${dashed ? "dashed" : ""}` }, title)),
  );
}

/** Handlers that show the values at the pointer, or where the arrow keys have led. */
function reader(times, lines, format, x) {
  function show(chart, index) {
    chart.dataset.index = index;
    const known = lines.filter(({ values }) => values[index] !== null);
    const rows = known.map(({ name, title, values }) => h("p", h("span.key", { class: name }, title), format(values[index])));
    const share = x(times[index]);
    const reading = h("div.reading", { class: share > 0.6 && "flipped" }, h("b", moment(times[index])), rows.length ? rows : h("p", "Nothing was recorded"));
    patch(chart.lastChild, h("div.cursor", { style: `left:${share * 100}%` }, reading));
  }
  const hide = (event) => patch(event.currentTarget.lastChild);
  return {
    onpointerleave: hide,
    onblur: hide,
    onpointermove({ currentTarget: chart, clientX }) {
      const box = chart.getBoundingClientRect();
      const index = times.findIndex((time) => x(time) >= (clientX - box.left) / box.width);
      show(chart, index < 0 ? times.length - 1 : index);
    },
    onkeydown({ currentTarget: chart, key }) {
      const by = { ArrowLeft: -1, ArrowRight: 1 }[key];
      const from = Number(chart.dataset.index ?? times.length);
      if (by) show(chart, Math.max(Math.min(from + by, times.length - 1), 0));
    },
  };
}

/** The indexes of the values, in runs that no gap interrupts. */
function unbroken(values) {
  const spells = [[]];
  values.forEach((value, index) => (value === null ? spells.push([]) : spells.at(-1).push(index)));
  return spells.filter((spell) => spell.length);
}

function levelTicks(top, least) {
  const scale = 10 ** Math.floor(Math.log10(Math.max(top / 5, least)));
  const step = [1, 2, 5, 10].map((factor) => factor * scale).find((size) => top / size <= 5.5);
  return Array.from({ length: Math.floor(top / step + 0.01) + 1 }, (_, index) => index * step);
}

export function timeTicks(first, last) {
  const step = TIME_STEPS.find((size) => (last - first) / size <= 9) ?? TIME_STEPS.at(-1);
  const offset = new Date(last * 1000).getTimezoneOffset() * 60;
  const ticks = [];
  for (let local = Math.ceil((first - offset) / step) * step; local + offset <= last; local += step) {
    const time = local + offset;
    ticks.push([time, local % DAY ? clock(time, step < 60) : day(time + 7200)]);
  }
  return ticks;
}
