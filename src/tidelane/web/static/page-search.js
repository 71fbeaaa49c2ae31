// Nodes, GPUs and workloads of every pool, by the same queries as `tidelane search`.

import { activity } from "./activity.js";
import { get } from "./api.js";
import { h } from "./dom.js";
import { counted, number } from "./format.js";
import { badge, empty, heading, table } from "./parts.js";
import { href } from "./route.js";

export const EVERY_S = 30;
const MAX_HITS = 100;
const EXAMPLES = ["model:H100 state:idle", "state:pending", "state:silent", "queue:default"];

export const load = async ({ query }) => query.q?.trim() && get("api/v1/search", { q: query.q, limit: MAX_HITS });

export function view(found, { query }) {
  const count = found && h("span.soft", `${counted(found.total, "result")} for `, h("code", query.q));
  return [heading([h("h1", "Search"), count]), h("section.card", found?.total ? results(found) : advice(found))];
}

function results({ hits, total }) {
  const place = (hit) => (hit.kind === "workload" ? href("workloads", hit.id) : href("fleet", hit.nodes[0]));
  const columns = [
    ["Name", (hit) => h("a.name", { href: place(hit) }, hit.name)],
    ["Kind", (hit) => hit.kind],
    ["State", (hit) => (hit.kind === "gpu" ? activity(hit.state) : badge(hit.state))],
    ["", (hit) => [hit.summary, hit.pool && `pool ${hit.pool}`].filter(Boolean).join(" · "), "prose"],
  ];
  return [table(columns, hits), total > hits.length && h("div.row.apart.soft", `And ${number(total - hits.length)} more. Add a term to narrow it.`)];
}

function advice(found) {
  const links = EXAMPLES.map((q) => h("a.button", { href: href("search", "", { q }) }, h("code", q)));
  const title = found ? "Nothing matches" : "Search nodes, GPUs and workloads";
  const help = "Write part of a name, a state, or terms that must all hold. Work that has ended is found by its name, or by a state such as failed.";
  return empty(title, help, h("div.row", links));
}
