// Jobs and services, a page at a time.

import { get } from "./api.js";
import { h } from "./dom.js";
import { capital, number } from "./format.js";
import { empty, filter, heading, pager, tabs, workloadTable } from "./parts.js";
import { hrefWith } from "./route.js";

export const EVERY_S = 2;
const TYPES = { "": "All", job: "Jobs", service: "Services" };
const NOTHING = {
  active: ["Nothing is running or waiting", "Submit a job, and it shows here at once.", "tidelane run --gpu 1 -- python train.py"],
  running: ["Nothing is running", "Work that has its GPUs shows here."],
  waiting: ["Nothing is waiting", "Work that cannot start yet shows here, with the reason."],
  yielded: ["No job has yielded", "Paused and offloaded jobs show here. They keep their progress."],
  lost: ["No job is lost", "A job is lost while its node is not responding."],
  ended: ["Nothing has ended yet", "The last thousand workloads to end show here."],
};

export const load = ({ query }) => get("dashboard/workloads", query);

export function view({ rows, more, counts }, { query }) {
  const { show = "active", text, queue, type } = query;
  const page = Number(query.page ?? 0);
  const offered = Object.keys(NOTHING).filter((name) => name !== "lost" || counts.lost || name === show);
  const labels = offered.map((name) => [name, name in counts && !queue && !type ? `${capital(name)} ${number(counts[name])}` : capital(name)]);
  const nothing = text || queue || type ? ["No workload matches", "The filter looks at names, owners, queues and ids."] : NOTHING[show];
  const narrowed = queue && h("a.button", { href: hrefWith({ queue: null, page: null }) }, `Queue ${queue} ✕`);
  return [
    heading([h("h1", "Workloads"), narrowed], tabs("type", TYPES, type ?? ""), tabs("show", Object.fromEntries(labels), show), filter(text, "Filter by name, owner or queue")),
    h("section.card",
      rows.length ? workloadTable(rows) : empty(...nothing),
      pager(page, more, ["Newer", "Older"]),
    ),
  ];
}
