// Every service: is it fast enough, and what does it lend?

import { get } from "./api.js";
import { h } from "./dom.js";
import { duration, gpuTime, large, number } from "./format.js";
import { badge, empty, filter, heading, pager, serviceLink, table, tabs, WEEK_WINDOWS } from "./parts.js";

export const EVERY_S = 2;

export const load = ({ query: { window, text, page } }) => get("dashboard/services", { window, text, page });

export function view({ rows, more, count, window }, { query }) {
  const title = [h("h1", "Services"), count > 0 && h("span.soft", number(count))];
  if (!count) {
    const advice = "A service gets GPUs as its traffic rises, and lends them to jobs as it falls.";
    return [heading(title), h("section.card", empty("No service yet", advice, "tidelane apply -f examples/tide.yaml"))];
  }
  return [
    heading(title, tabs("window", WEEK_WINDOWS, window), filter(query.text, "Filter by name, owner or queue")),
    h("section.card",
      rows.length ? serviceTable(rows) : empty("No service matches", "The filter looks at names, owners and queues."),
      pager(Number(query.page ?? 0), more),
    ),
  ];
}

function serviceTable(rows) {
  const lent = Math.max(...rows.map((s) => s.reclaimed_gpu_hours));
  const columns = [
    ["Name", (s) => serviceLink(s.id, s.name)],
    ["State", (s) => h("span.row", { title: s.reason }, badge(s.state), s.rollout !== "complete" && badge(`rollout ${s.rollout.replace("_", " ")}`))],
    ["Owner", (s) => s.owner],
    ["Replicas needed", (s) => h("span", { class: s.needed > s.ready && "warn" }, number(s.needed)), "number"],
    ["Awake", (s) => number(s.awake), "number"],
    ["Asleep", (s) => number(s.asleep), "number"],
    ["Requests/s", (s) => number(s.requests_per_second), "number"],
    ["Failed", (s) => h("span", { class: s.failures > 0 && "bad" }, number(s.failures)), "number"],
    ["First token, p99", firstToken, "number"],
    ["Objective", (s) => (s.objective_s ? duration(s.objective_s) : "–"), "number"],
    ["Tokens", (s) => large(s.input_tokens + s.output_tokens), "number"],
    [`${gpuTime(lent)[1]} lent`, (s) => (s.reclaimed_gpu_hours ? gpuTime(s.reclaimed_gpu_hours, lent)[0] : "–"), "number"],
  ];
  return [table(columns, rows), h("p.footnote", "Replicas are as they are now. The other figures cover the chosen span.")];
}

function firstToken({ p99_s: p99, meets_objective: meets }) {
  if (p99 === null) return "–";
  return meets === false ? h("span.bad", `missed · ${duration(p99)}`) : duration(p99);
}
