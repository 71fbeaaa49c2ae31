// Each queue against its guarantee.

import { get } from "./api.js";
import { h } from "./dom.js";
import { counted, number } from "./format.js";
import { bar, card, empty, heading, table } from "./parts.js";
import { href } from "./route.js";

export const EVERY_S = 2;

export const load = () => get("api/v1/queues");

export function view(queues) {
  const legend = h("div.legend", h("span.key.serving", "Within its guarantee"), h("span.key.training", "Borrowed"), h("span.key.mark", "Guarantee"));
  const divided = queues.some((queue) => queue.name !== "default");
  const example = "type: queue\nname: research\nguarantee: 16";
  return [
    heading(h("h1", "Queues")),
    card("GPUs in use", legend,
      queues.length > 0 && shares(queues),
      !divided && empty("All work is in one queue", "Give each team a queue. Its guarantee is lent while it is idle, and comes back on demand.", example),
    ),
  ];
}

function shares(queues) {
  const depths = new Map();
  const rows = queues.flatMap((queue) => {
    const depth = (depths.get(queue.parent) ?? -1) + 1;
    depths.set(queue.name, depth);
    return [{ ...queue, depth }, ...queue.by_model.map((quota) => ({ ...quota, depth: depth + 1 }))];
  });
  const most = Math.max(1, ...rows.flatMap((row) => [row.used, row.guarantee]));
  const split = ({ used, guarantee }) => ({ serving: Math.min(used, guarantee) / most, training: Math.max(used - guarantee, 0) / most });
  const link = (row, show, text) => h("a", { href: href("workloads", "", { show, queue: row.name }) }, text);
  const columns = [
    ["Queue", (row) => h("span", { style: `padding-left:${row.depth * 18}px` }, row.model ? h("span.soft", row.model) : link(row, null, h("span.name", row.name)))],
    ["", (row) => bar(split(row), row.guarantee / most), "wide"],
    ["Used", (row) => number(row.used), "number"],
    ["Guarantee", (row) => (row.guarantee ? number(row.guarantee) : "–"), "number"],
    ["Limit", (row) => (row.limit === null ? "–" : number(row.limit)), "number"],
    ["Weight", (row) => row.weight, "number"],
    ["Waiting", (row) => (row.waiting ? link(row, "waiting", number(row.waiting)) : row.waiting), "number"],
    ["", standing],
  ];
  return table(columns, rows);
}

function standing({ used, guarantee, limit, waiting }) {
  if (limit !== null && used >= limit) return h("span.warn", "At its limit");
  if (used > guarantee) return h("span.soft", `Borrows ${counted(used - guarantee, "GPU")}`);
  if (used === guarantee) return "";
  return waiting ? h("span.warn", `${counted(guarantee - used, "GPU")} short`) : h("span.soft", `Can lend ${counted(guarantee - used, "GPU")}`);
}
