// The front page: is the fleet earning its keep?

import { get } from "./api.js";
import { BANDS, tideChart } from "./chart.js";
import { h } from "./dom.js";
import { age, capital, counted, duration, gpuTime, money, number, percent, sum } from "./format.js";
import { badge, card, empty, figure, heading, noNodes, serviceLink, table, tabs, WINDOWS, workloadLink } from "./parts.js";
import { href } from "./route.js";

export const EVERY_S = 1;
const MAX_ROWS = 6;

export function load({ query }) {
  return Promise.all([get("api/v1/overview"), get("api/v1/history", { window: query.window })]);
}

export function view([now, tide]) {
  const nodes = sum(Object.values(now.nodes));
  const gpus = Math.round(sum(Object.values(now.gpus)));
  const title = [
    h("h1", "Overview"),
    h("span.soft", `${counted(gpus, "GPU")} on ${counted(nodes, "node")}`),
    now.emulated && badge("emulated GPUs"),
    ["draining", "closed"].map((state) => now.nodes[state] && h("a", { href: href("fleet", "", { text: state }) }, `${counted(now.nodes[state], "node")} ${state}`)),
  ];
  if (!nodes && !sum(Object.values(tide.gpu_hours))) return [heading(title), h("section.card", noNodes())];
  const troubles = troublesOf(now);
  return [
    heading(title, tabs("window", WINDOWS, tide.window)),
    troubles.length > 0 && h("p.note.bad.row", troubles),
    h("div.figures", working(tide), reclaimed(tide), handOvers(tide), jobs(now)),
    card("The tide, in GPUs", legend(now, tide),
      tide.times.length > 1 ? tideChart(tide) : empty("Too early to draw", "This span needs more history. Choose a shorter one."),
    ),
    h("div.columns", card("Services", requests(tide), services(now)), card("Latest hand-overs", null, latest(now, tide))),
  ];
}

function troublesOf({ nodes, workloads }) {
  return [
    nodes.silent && h("a", { href: href("fleet", "", { text: "silent" }) }, `${counted(nodes.silent, "node")} not responding`),
    workloads.lost && h("a", { href: href("workloads", "", { show: "lost" }) }, `${counted(workloads.lost, "job")} lost`),
  ].filter(Boolean);
}

function working({ gpu_hours: hours }) {
  const share = (part) => percent(part / (sum(Object.values(hours)) || 1));
  const note = [`${share(hours.serving)} serving, ${share(hours.training)} training. `, h("a", { href: href("idle") }, "The rest")];
  return figure("GPU time at work", share(hours.serving + hours.training), null, note);
}

function reclaimed(tide) {
  if (!tide.reserved_gpus) return figure("Reclaimed for training", "–", null, "No service has GPUs to lend yet");
  const [amount, unit] = gpuTime(tide.reclaimed_gpu_hours);
  const source = `the peak's ${counted(tide.reserved_gpus, "GPU")}`;
  if (tide.reclaimed_value === null) return figure("Reclaimed for training", amount, unit, `From ${source}`);
  return figure("Reclaimed for training", amount, unit, [h("b.good", money(tide.reclaimed_value, tide.currency)), `, from ${source}`]);
}

function handOvers({ handovers, lost_gpu_hours: lost }) {
  const used = Object.entries(handovers).filter(([, rung]) => rung.count);
  const times = used.map(([name, rung]) => `${name} ${duration(rung.mean_seconds)}`).join(", ");
  const total = number(sum(used.map(([, rung]) => rung.count)));
  const cost = lost ? `${gpuTime(lost).join(" ")} of work lost` : "No work lost";
  return figure("Hand-overs", total, null, times ? `${capital(times)}. ${cost}` : "No job has had to give way");
}

function jobs({ workloads }) {
  const count = (...states) => sum(states.map((state) => workloads[state] ?? 0));
  const link = (show, total) => h("a", { href: href("workloads", "", { show }) }, `${number(total)} ${show}`);
  const note = [link("waiting", count("pending")), ", ", link("yielded", count("paused", "offloaded"))];
  return figure("Workloads now", number(count("starting", "running", "stopping")), "running", note);
}

function legend({ gpus }, { series, ahead }) {
  const bands = Object.keys(BANDS).filter((band) => band !== "down" || series.down.some(Boolean));
  return h("div.legend",
    bands.map((band) => h("span.key", { class: band, title: BANDS[band] }, capital(band), h("b", number(Math.round(gpus[band] * 10) / 10)))),
    h("span.key.demand", { title: "The GPUs that the services' traffic needs" }, "Demand"),
    (ahead.length > 0 || series.forecast.some(Boolean)) && h("span.key.forecast", { title: "The highest demand that is expected in each five minutes" }, "Forecast"),
  );
}

function requests({ requests: total, failed_requests: failed }) {
  return total > 0 && h("span.soft", `${counted(total, "request")}, `, h("span", { class: failed && "bad" }, `${number(failed)} failed`));
}

function services({ services: all }) {
  if (!all.length) {
    return empty("No service yet", "A service gets GPUs as its traffic rises, and lends them to jobs as it falls.", "tidelane apply -f examples/tide.yaml");
  }
  const columns = [
    ["Name", (s) => serviceLink(s.id, s.name)],
    ["Replicas ready", (s) => number(s.ready), "number"],
    ["Needed", (s) => h("span", { class: s.demand > s.ready && "warn" }, number(s.demand)), "number"],
    ["Requests/s", (s) => number(s.requests_per_second), "number"],
    ["First byte, p99", (s) => (s.latency_p99_ms === null ? "–" : duration(s.latency_p99_ms / 1000)), "number"],
  ];
  return [table(columns, all.slice(0, MAX_ROWS)), all.length > MAX_ROWS && h("div.row.apart", h("a", { href: href("services") }, "All services"))];
}

function latest({ handovers }, tide) {
  if (!handovers.length && Object.values(tide.handovers).some((rung) => rung.count)) {
    return empty("None on record", "An earlier version of Tidelane counted those above, and kept no list of them.");
  }
  if (!handovers.length) {
    return empty("None yet", "When other work needs a job's GPUs, the job is paused, offloaded or evicted. Each shows here.");
  }
  const columns = [
    ["Job", (o) => workloadLink(o.workload, o.name)],
    ["Rung", (o) => h("span", { title: o.reason }, badge(o.rung))],
    ["Times", (o) => number(o.count), "number"],
    ["Each took", (o) => duration(o.mean_seconds), "number"],
    ["Work lost", (o) => (o.lost_gpu_seconds ? gpuTime(o.lost_gpu_seconds / 3600).join(" ") : "none"), "number"],
    ["Last", (o) => `${age(o.time)} ago`, "number"],
  ];
  return table(columns, handovers.slice(0, MAX_ROWS));
}
