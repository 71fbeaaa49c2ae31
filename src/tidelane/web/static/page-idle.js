// Where the idle time goes, and what would win it back.

import { get } from "./api.js";
import { legendOf, plot } from "./chart.js";
import { h } from "./dom.js";
import { capital, gpuTime, money, sum } from "./format.js";
import { bar, card, empty, figure, heading, noNodes, serviceLink, table, tabs, WINDOWS } from "./parts.js";

export const EVERY_S = 5;
const share = (part) => (part > 0 && part < 0.0005 ? "under 0.1%" : `${(part * 100).toFixed(1)}%`);

export const load = ({ query }) => get("api/v1/reports/idle", { window: query.window });

export function view(report) {
  const top = heading(h("h1", "Idle time"), tabs("window", WINDOWS, report.window));
  if (!report.gpu_hours) return [top, h("section.card", noNodes("The fleet has had no GPUs in this span"))];
  return [
    top,
    h("div.figures", figures(report)),
    card("By cause", null, h("div.causes", causeTable(report))),
    overTime(report),
  ];
}

function figures({ goodput, serving, training, gpu_hours: hours, causes, currency }) {
  const [largest] = causes;
  const cost = largest.cost === null ? "" : `, worth ${money(sum(causes.map((cause) => cause.cost)), currency)}`;
  return [
    figure("Goodput", share(goodput), null, `${share(serving)} served requests, ${share(training)} did training that was kept`),
    figure("The rest", share(1 - goodput), null, `${gpuTime(hours * (1 - goodput)).join(" ")}${cost}`),
    largest.share > 0 && figure("The largest cause", share(largest.share), null, capital(largest.title)),
  ];
}

function causeTable({ causes, currency }) {
  const columns = [
    ["Cause", (c) => [h("p.key", { class: `${c.cause} ${c.share ? "" : "none"}` }, capital(c.title)), c.meaning], "prose"],
    ["Share", (c) => share(c.share), "number"],
    ["", (c) => bar({ [c.cause]: c.share / causes[0].share })],
    [gpuTime(causes[0].gpu_hours)[1], (c) => (c.share ? gpuTime(c.gpu_hours, causes[0].gpu_hours)[0] : "–"), "number"],
    causes[0].cost !== null && ["Cost", (c) => (c.share ? money(c.cost, currency) : "–"), "number"],
    ["What would win most of it back", remedy, "prose"],
  ];
  return [
    table(columns.filter(Boolean), causes),
    h("p.footnote", "A replica counts as serving only as far as requests fill its concurrency. The Overview counts it whole while it has any request, and so shows more time at work."),
  ];
}

function remedy({ remedy: advice, services }) {
  const words = advice.split("`").map((part, index) => (index % 2 ? h("code", part) : part));
  const links = services.map((key, index) => [index > 0 && ", ", serviceLink(key.replace("/", ":"), key.slice(key.lastIndexOf("/") + 1))]);
  return h("p.remedy", words, services.length > 0 && [" These lost the most: ", links, "."]);
}

function overTime({ times, series, causes }) {
  const title = "Idle GPUs over time";
  if (times.length < 2) return card(title, null, empty("Too early to draw", "This span needs more history. Choose a shorter one."));
  const titles = Object.fromEntries(causes.map((cause) => [cause.cause, capital(cause.title)]));
  const bands = Object.entries(series).map(([name, values]) => ({ name, title: titles[name], values }));
  return card(title, legendOf({ bands }), plot(title, times, { bands }), h("p.footnote", "Lost work is not drawn, because it is known only when the job is evicted."));
}
