// The tide: GPUs stacked by what they do, with demand and the forecast drawn over them.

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

export function tideChart({ times, series, ahead }) {
  const forecasts = ahead.length > 0 || series.forecast.some(Boolean);
  const [first, now] = [times[0], times.at(-1)];
  const future = ahead.filter(([time]) => time > now && time <= now + (now - first) / 4);
  const last = Math.max(future.at(-1)?.[0] ?? now, first + 1);
  const fleet = times.map((_, index) => sum(Object.keys(BANDS).map((band) => series[band][index] ?? 0)));
  const max = Math.max(...fleet, 1);
  // Demand may pass the fleet, but one spike must not flatten everything else.
  const top = Math.min(Math.max(max, ...series.demand, ...series.forecast, ...future.map(([, gpus]) => gpus)), max * 1.25);
  const x = (time) => (time - first) / (last - first);
  const y = (gpus) => 1 - Math.min(gpus / top, 1);
  const point = (time, gpus) => `${(x(time) * SIDE).toFixed(1)},${(y(gpus) * SIDE).toFixed(1)}`;
  const spells = unbroken(series.serving);
  const along = (spell, values) => spell.map((index) => point(times[index], values[index]));

  let floor = times.map(() => 0);
  const bands = Object.keys(BANDS).map((band) => {
    const [below, above] = [floor, floor.map((level, index) => level + series[band][index])];
    floor = above;
    const shapes = spells.map((spell) => `M${[...along(spell, above), ...along(spell, below).reverse()].join("L")}Z`);
    return h("path.band", { class: band, d: shapes.join("") });
  });
  const trace = (values) => unbroken(values).map((spell) => `M${along(spell, values).join("L")}`).join("");
  const foreseen = series.forecast.map((gpus) => gpus || null);
  const onward = future.map(([time, gpus], index) => (index || foreseen.at(-1) ? "L" : "M") + point(time, gpus)).join("");
  const levels = levelTicks(top);

  const names = [...Object.keys(BANDS), "demand", ...(forecasts ? ["forecast"] : [])];
  return h(
    "div.chart",
    { tabindex: 0, role: "img", "aria-label": "GPUs over time. The arrow keys read out values.", ...reader(times, series, names, x) },
    h("svg", { viewBox: `0 0 ${SIDE} ${SIDE}`, preserveAspectRatio: "none" },
      bands,
      h("path.rule", { d: levels.map((gpus) => `M0,${y(gpus) * SIDE}H${SIDE}`).join("") }),
      h("path.trace.demand", { d: trace(series.demand) }),
      forecasts && h("path.trace.forecast", { d: trace(foreseen) + onward }),
    ),
    h("div", levels.map((gpus) => h("span.tick.y", { style: `top:${y(gpus) * 100}%` }, number(gpus)))),
    h("div", timeTicks(first, last).map(([time, label]) => h("span.tick.x", { style: `left:${x(time) * 100}%` }, label))),
    h("div", { mount() {}, "aria-live": "polite" }),
  );
}

/** Handlers that show the values at the pointer, or where the arrow keys have led. */
function reader(times, series, names, x) {
  function show(chart, index) {
    chart.dataset.index = index;
    const rows = names.map((name) => h("p", h("span.key", { class: name }, capital(name)), number(series[name][index] ?? 0)));
    const share = x(times[index]);
    const reading = h("div.reading", { class: share > 0.6 && "flipped" }, h("b", moment(times[index])), series.serving[index] === null ? h("p", "No server ran") : rows);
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

function levelTicks(top) {
  const scale = 10 ** Math.floor(Math.log10(Math.max(top / 5, 1)));
  const step = [1, 2, 5, 10].map((factor) => factor * scale).find((size) => top / size <= 5.5);
  return Array.from({ length: Math.floor(top / step + 0.01) + 1 }, (_, index) => index * step);
}

function timeTicks(first, last) {
  const step = TIME_STEPS.find((size) => (last - first) / size <= 9) ?? TIME_STEPS.at(-1);
  const offset = new Date(last * 1000).getTimezoneOffset() * 60;
  const ticks = [];
  for (let local = Math.ceil((first - offset) / step) * step; local + offset <= last; local += step) {
    const time = local + offset;
    ticks.push([time, local % DAY ? clock(time, step < 60) : day(time + 7200)]);
  }
  return ticks;
}
