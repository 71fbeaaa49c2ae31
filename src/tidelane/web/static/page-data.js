// Data sets, where they come from, and the nodes that hold copies.

import { get } from "./api.js";
import { h } from "./dom.js";
import { capital, gibibytes, number, percent } from "./format.js";
import { badge, bar, card, empty, filter, heading, nodeLink, pager, table } from "./parts.js";
import { hrefWith } from "./route.js";

export const EVERY_S = 5;
const PAGE = 50;
const URGENCY = ["failed", "fetching", "ready"];

export const load = () => get("api/v1/datasets");

export function view(all, { query: { text = "", page = 0 } }) {
  const title = h("h1", "Data");
  if (!all.length) {
    const advice = "Declare a data set or a model, and name it in a workload's data. The work then starts where it is, or once it has been fetched.";
    return [heading(title), h("section.card", empty("No data set yet", advice, "type: dataset\nname: corpus\nsize: 200GiB\nsources:\n  - location: s3://my-bucket/corpus"))];
  }
  const matches = (...fields) => fields.some((field) => field?.toLowerCase().includes(text.trim().toLowerCase()));
  const everyCopy = all.flatMap(({ name, copies }) => copies.map((copy) => ({ ...copy, name })));
  const ofNode = everyCopy.filter((copy) => copy.node === text);
  const copies = ofNode.length ? ofNode : everyCopy.filter((copy) => matches(copy.name, copy.node, copy.site, copy.state));
  copies.sort((a, b) => URGENCY.indexOf(a.state) - URGENCY.indexOf(b.state));
  const names = new Set(copies.map((copy) => copy.name));
  const datasets = all.filter(({ name }) => names.has(name) || matches(name));
  const first = page * PAGE;
  return [
    heading(title, filter(text, "Data set, node, site or state")),
    card("Data sets", null, datasets.length ? h("div.timeline", { tabindex: 0 }, datasetTable(datasets)) : h("p.soft", "None matches.")),
    card(["Copies on nodes", h("span.soft", ` · ${number(copies.length)}`)], null,
      copies.length ? copyTable(copies.slice(first, first + PAGE)) : h("p.soft", "None. A node fetches a bucket or a repository when work needs it there. A folder is read in place."),
      pager(Number(page), copies.length > first + PAGE),
    ),
  ];
}

function datasetTable(datasets) {
  const count = (state, tone) => ({ copies }) => {
    const found = copies.filter((copy) => copy.state === state).length;
    return h("span", { class: found > 0 && tone }, number(found));
  };
  const columns = [
    ["Name", (d) => h("a.name", { href: hrefWith({ text: d.name, page: null }) }, d.name)],
    ["Version", (d) => d.version || "–"],
    ["Size", (d) => gibibytes(d.size_mib), "number"],
    ["Workloads", (d) => number(d.workloads), "number"],
    ["Copies ready", count("ready"), "number"],
    ["Fetching", count("fetching"), "number"],
    ["Failed", count("failed", "bad"), "number"],
    ["May be used", (d) => (d.sites.length ? `Only at ${d.sites.join(", ")}` : "Anywhere")],
    ["Sources", (d) => d.sources.map(({ location, site }) => h("p", location, site && ` at ${site}`)), "prose"],
  ];
  return table(columns, datasets);
}

function copyTable(copies) {
  const done = (copy) => copy.done_mib / (copy.size_mib || 1);
  const notes = (copy) => [copy.reason, copy.in_use && "in use", copy.stale && "of an earlier version"].filter(Boolean).join("; ");
  const columns = [
    ["Data set", (copy) => copy.name],
    ["Node", (copy) => nodeLink(copy.node)],
    ["Site", (copy) => copy.site ?? "–"],
    ["State", (copy) => badge(copy.state)],
    ["Fetched", (copy) => percent(done(copy)), "number"],
    ["", (copy) => bar({ serving: done(copy) })],
    ["", (copy) => capital(notes(copy)), "prose"],
  ];
  return table(columns, copies);
}
