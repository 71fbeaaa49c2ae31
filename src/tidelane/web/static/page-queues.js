// Each queue against its guarantee.

import { get } from "./api.js";
import { h } from "./dom.js";
import { counted, gibibytes, number } from "./format.js";
import { bar, card, empty, heading, table } from "./parts.js";
import { href } from "./route.js";

export const EVERY_S = 2;

export const load = () => get("api/v1/queues");

export function view(queues) {
  const legend = h("div.legend", h("span.key.serving", "Within its guarantee"), h("span.key.training", "Borrowed"), h("span.key.mark", "Guarantee"));
  const divided = queues.some((queue) => queue.name !== "default");
  const example = "type: queue\nname: research\nguarantee: 16";
  const quotas = queues.flatMap(({ name, by_resource }) => by_resource.map((quota) => ({ ...quota, name })));
  return [
    heading(h("h1", "Queues")),
    card("GPUs in use", legend,
      queues.length > 0 && shares(queues),
      !divided && empty("All work is in one queue", "Give each team a queue. Its guarantee is lent while it is idle, and comes back on demand.", example),
    ),
    quotas.length > 0 && card("CPU, memory and named resources", legend, resources(quotas)),
  ];
}

function shares(queues) {
  const depths = new Map();
  const rows = queues.flatMap((queue) => {
    const depth = (depths.get(queue.parent) ?? -1) + 1;
    depths.set(queue.name, depth);
    return [{ ...queue, depth }, ...queue.by_model.map((quota) => ({ ...quota, depth: depth + 1 }))];
  });
  const max = Math.max(1, ...rows.flatMap((row) => [row.used, row.guarantee]));
  const split = ({ used, guarantee }) => ({ serving: Math.min(used, guarantee) / max, training: Math.max(used - guarantee, 0) / max });
  const link = (row, show, text) => h("a", { href: href("workloads", "", { show, queue: row.name }) }, text);
  const columns = [
    ["Queue", (row) => h("span", { style: `padding-left:${row.depth * 18}px` }, row.model ? h("span.soft", row.model) : link(row, null, h("span.name", row.name)))],
    ["", (row) => bar(split(row), row.guarantee / max), "wide"],
    ["Used", (row) => number(row.used), "number"],
    ["Guarantee", (row) => (row.guarantee ? number(row.guarantee) : "–"), "number"],
    ["Limit", (row) => (row.limit === null ? "–" : number(row.limit)), "number"],
    ["Weight", (row) => row.weight, "number"],
    ["Waiting", (row) => (row.pending ? link(row, "waiting", number(row.pending)) : row.pending), "number"],
    ["", standing, "prose"],
  ];
  return table(columns, rows);
}

/** Each bar has its own scale, since the rows are in different units. */
function resources(quotas) {
  const amount = (row, value) => (row.resource === "memory" ? gibibytes(value) : row.resource === "cpu" ? counted(value, "core") : number(value));
  const remark = (row) => {
    if (row.limit !== null && row.used >= row.limit) return h("span.warn", "At its limit");
    if (!row.guarantee || row.used === row.guarantee) return "";
    return `${row.used > row.guarantee ? "Borrows" : "Can lend"} ${amount(row, Math.abs(row.used - row.guarantee))}`;
  };
  const usage = ({ used, guarantee, limit }) => {
    const max = Math.max(used, guarantee, limit ?? 0) || 1;
    return bar({ serving: Math.min(used, guarantee) / max, training: Math.max(used - guarantee, 0) / max }, guarantee / max);
  };
  const columns = [
    ["Queue", (row) => h("a.name", { href: href("workloads", "", { queue: row.name }) }, row.name)],
    ["Resource", (row) => row.resource],
    ["", usage, "wide"],
    ["Used", (row) => amount(row, row.used), "number"],
    ["Guarantee", (row) => (row.guarantee ? amount(row, row.guarantee) : "–"), "number"],
    ["Limit", (row) => (row.limit === null ? "–" : amount(row, row.limit)), "number"],
    ["", remark, "prose"],
  ];
  return table(columns, quotas);
}

function standing({ used, guarantee, limit, waiting, held, held_by }) {
  if (held && held === waiting) return h("span.warn", `Held: ${held_by}`);
  if (limit !== null && used >= limit) return h("span.warn", "At its limit");
  if (used > guarantee) return h("span.soft", `Borrows ${counted(used - guarantee, "GPU")}`);
  if (used === guarantee) return "";
  return waiting ? h("span.warn", `${counted(guarantee - used, "GPU")} short`) : h("span.soft", `Can lend ${counted(guarantee - used, "GPU")}`);
}
