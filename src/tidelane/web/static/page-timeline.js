// A row for each GPU: who has had it, each hand-over, and the reservations ahead.

import { activity } from "./activity.js";
import { get } from "./api.js";
import { timeTicks } from "./chart.js";
import { h } from "./dom.js";
import { capital, counted, duration, moment, number } from "./format.js";
import { badge, card, empty, filter, heading, nodeLink, noNodes, pager, table, tabs, WEEK_WINDOWS, workloadLink } from "./parts.js";
import { href, hrefWith } from "./route.js";

export const EVERY_S = 2;
const SHORTEST_S = 30;
// Shares of a row's width. A busy week has too many spans for each to be an element.
const NARROW = 1 / 50;
const BETWEEN_MARKS = 1 / 100;
const HAIRLINE = 1 / 1000;
const LANE_PX = 13;
const MAX_LABELLED_LANES = 5;
const MAX_HAND_OVERS = 20;
const KEYS = { "by-replica": "Replica", "by-job": "Job", "in-transit": "Starting, paused, moving or stopping", "hand-over": "Hand-over" };
const DOING = {
  running: "",
  starting: "starting",
  restoring: "being restored",
  offloading: "being offloaded",
  pausing: "being paused",
  paused: "paused",
  unpause_pending: "paused",
  user_paused: "paused by its owner",
};

export const load = ({ query: { window, text, page } }) => get("dashboard/timeline", { window, text, page });

export function view({ nodes, count, first, window, reservations, ...times }, { query }) {
  if (!count && !query.text) return [heading(h("h1", "Timeline")), h("section.card", noNodes("The fleet has no GPUs yet"))];
  const shown = count > nodes.length && nodes.length ? `Nodes ${number(first + 1)} to ${number(first + nodes.length)} of ${number(count)}` : counted(count, "node");
  const top = heading([h("h1", "Timeline"), h("span.soft", shown)], tabs("window", WEEK_WINDOWS, window), filter(query.text, "Node, rack, pool or workload"));
  const turn = pager(Number(query.page ?? 0), first + nodes.length < count);
  if (!nodes.length) return [top, h("section.card", empty("No node matches", "The filter looks at names, sites, racks, pools, GPU models, reservations and what runs there now."), turn)];
  const scale = scaleOf(times, nodes, reservations);
  const drawn = reservations.filter((each) => each.nodes.length && each.start < scale.until);
  const keys = Object.entries({ ...KEYS, ...(drawn.length && { reserved: "Reserved" }) });
  return [
    top,
    reservations.length > 0 && card("Reservations ahead", null, h("div.timeline", { tabindex: 0 }, reservationTable(reservations, times.now))),
    card("Who had each GPU", h("div.legend", keys.map(([name, title]) => h("span.key", { class: name }, title))),
      h("div.lanes", nodes.map((node) => nodeRows(node, drawn.filter((each) => each.nodes.includes(node.name)), scale))),
      h("p.footnote", "Work that shares a GPU divides its row. There, each request to a replica pauses the job. Those pauses are too many to mark, and the Overview counts them."),
      turn,
    ),
    card("Latest hand-overs on these nodes", null, handOvers(nodes)),
  ];
}

const at = (share) => `${(share * 100).toFixed(3)}%`;

/** The span is cut to what has been recorded. If a node is reserved within as long again, that much of the future follows. */
function scaleOf({ from: earliest, now, watched_since: watched }, nodes, reservations) {
  const recorded = Math.min(watched, now - SHORTEST_S, ...nodes.map((node) => node.spans[0]?.start ?? now));
  const from = Math.max(earliest, recorded);
  const ahead = now - earliest;
  const until = reservations.some((each) => each.nodes.length && each.start < now + ahead) ? now + ahead : now;
  const start = until > now ? earliest : from;
  return { from: start, now, until, x: (time) => Math.min(Math.max((time - start) / (until - start), 0), 1) };
}

const purpose = ({ queue }) => (queue ? `Queue ${queue}` : "Maintenance");

function reservationTable(reservations, now) {
  const columns = [
    ["Name", (r) => h("a.name", { href: hrefWith({ text: r.name, page: null }) }, r.name)],
    ["For", purpose],
    ["Begins", (r) => `${moment(r.start)}, ${r.start > now ? `in ${duration(r.start - now)}` : "under way"}`],
    ["Ends", (r) => (r.end === null ? "When it is deleted" : moment(r.end))],
    ["Nodes", (r) => number(r.count), "number"],
    ["Reason", (r) => r.reason, "prose"],
  ];
  return table(columns, reservations);
}

function nodeRows(node, reservations, scale) {
  const hasFuture = scale.until > scale.now;
  const crowded = [0, 1, scale.x(scale.now)];
  const times = timeTicks(scale.from, scale.until).filter(([time]) => crowded.every((place) => Math.abs(scale.x(time) - place) > 0.03));
  const ticks = hasFuture ? [...times, [scale.now, h("b", "Now")]] : times;
  const count = Math.max(node.gpus.length, ...node.spans.flatMap((span) => span.gpus.map((gpu) => gpu + 1)));
  const rows = Array.from({ length: count }, (_, gpu) => [
    h("span.soft", { style: "grid-column:1" }, `GPU ${gpu}`),
    track(node, gpu, reservations, scale),
    node.gpus[gpu] ? activity(node.gpus[gpu]) : h("span"),
  ]);
  return [
    h("h3.row", node.state === "gone" ? node.name : nodeLink(node.name), h("span.soft", node.model), node.state !== "ready" && badge(node.state)),
    h("div.axis", ticks.map(([time, label]) => h("span", { style: `left:${at(scale.x(time))}` }, label))),
    h("span.soft", hasFuture ? "" : "Now"),
    rows,
  ];
}

function track(node, gpu, reservations, { x, now, until }) {
  const spans = node.spans.filter((span) => span.gpus.includes(gpu));
  const placed = inLanes(spans);
  const { wide = [], narrow = [] } = Object.groupBy(placed, ({ span }) => (x(span.end) - x(span.start) < NARROW ? "narrow" : "wide"));
  const height = LANE_PX * Math.min(Math.max(2, ...placed.map((each) => each.lanes)), MAX_LABELLED_LANES);
  const between = (start, end) => `left:${at(x(start))};width:${at(x(end) - x(start))}`;
  const box = ({ span, lane, lanes }) =>
    h("a.span",
      { class: tintOf(span), href: href("workloads", span.workload), title: story(span), tabindex: -1, style: `${between(span.start, span.end)};top:${at(lane / lanes)};height:${at(1 / lanes)}` },
      lanes <= MAX_LABELLED_LANES && span.name,
    );
  const reserved = (each) =>
    h("span.span.reserved", { title: [each.name, purpose(each), each.reason].filter(Boolean).join("\n"), style: between(each.start, each.end ?? until) }, each.start > now && h("b", each.name));
  const mark = (span) => h("span.hand-over", { title: story(span), style: `left:${at(x(span.start))}` });
  return h("div.track", { style: `height:${height}px`, role: "group", "aria-label": `${node.name} GPU ${gpu}`, onpointermove: namer(narrow, x) },
    until > now && h("span.ahead", { style: `left:${at(x(now))}` }),
    reservations.map(reserved),
    node.cut_at && h("span.unknown", { title: "Too much happened to show it all. Choose a shorter span.", style: `width:${at(x(node.cut_at))}` }),
    wide.map(box),
    narrow.length > 0 && picture(narrow, x),
    spacedOut(spans.filter((span) => span.rung), x).map(mark),
  );
}

/** One path for each colour. */
function picture(placed, x) {
  const shape = ({ span, lane, lanes }) => {
    const width = Math.max(x(span.end) - x(span.start) - HAIRLINE, HAIRLINE);
    return `M${x(span.start).toFixed(4)} ${lane / lanes}h${width.toFixed(4)}v${1 / lanes}h${-width.toFixed(4)}z`;
  };
  const paths = Object.entries(Object.groupBy(placed, ({ span }) => tintOf(span))).map(([tint, all]) => h("path", { class: tint, d: all.map(shape).join("") }));
  return h("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none", "aria-hidden": "true" }, paths);
}

/** A handler that gives the row the title of what is drawn at the pointer. */
function namer(placed, x) {
  return ({ currentTarget: row, clientX }) => {
    const { left, width } = row.getBoundingClientRect();
    const place = (clientX - left) / width;
    const near = placed.filter(({ span }) => x(span.start) - HAIRLINE <= place && place <= x(span.end) + HAIRLINE);
    row.title = near.slice(0, 4).map(({ span }) => story(span)).join("\n\n");
  };
}

const tintOf = ({ stage, replica }) => (stage !== "running" ? "in-transit" : replica ? "by-replica" : "by-job");

function story({ name, stage, start, end, cause }) {
  const what = [name, DOING[stage] ?? "stopping"].filter(Boolean).join(", ");
  return [what, `${moment(start)}, for ${duration(end - start)}`, capital(cause)].filter(Boolean).join("\n");
}

function spacedOut(spans, x) {
  const kept = [];
  for (const span of spans) if (!kept.length || x(span.start) - x(kept.at(-1).start) >= BETWEEN_MARKS) kept.push(span);
  return kept;
}

/** Spans that overlap divide the row's height among them. They come in the order of their start. */
function inLanes(spans) {
  const groups = [];
  for (const span of spans) {
    if (!groups.at(-1)?.ends.some((end) => end > span.start)) groups.push({ ends: [], placed: [] });
    const { ends, placed } = groups.at(-1);
    const free = ends.findIndex((end) => end <= span.start);
    const lane = free < 0 ? ends.length : free;
    ends[lane] = span.end;
    placed.push({ span, lane });
  }
  return groups.flatMap(({ ends, placed }) => placed.map((each) => ({ ...each, lanes: ends.length })));
}

function handOvers(nodes) {
  const all = nodes.flatMap((node) => node.spans.filter((span) => span.rung).map((span) => ({ ...span, node: node.name })));
  if (!all.length) return h("p.soft", "None in this span.");
  const columns = [
    ["When", (s) => moment(s.start)],
    ["GPUs", (s) => `${s.node}:${s.gpus.join(",")}`],
    ["Gave way", (s) => workloadLink(s.workload, s.name)],
    ["Rung", (s) => badge(s.rung)],
    ["Took", (s) => duration(s.end - s.start), "number"],
    ["Reason", (s) => s.cause, "prose"],
  ];
  return table(columns, all.sort((a, b) => b.start - a.start).slice(0, MAX_HAND_OVERS));
}
