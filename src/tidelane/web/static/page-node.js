// One node: its GPUs, and what runs there.

import { activity, nodeBadges } from "./activity.js";
import { get, post } from "./api.js";
import { h } from "./dom.js";
import { askToDrain } from "./drain.js";
import { capital, gibibytes, moment, number, percent } from "./format.js";
import { badge, bar, card, empty, facts, heading, table, workloadTable } from "./parts.js";
import { href } from "./route.js";

export const EVERY_S = 1;

export const load = ({ name }) => get(`dashboard/nodes/${encodeURIComponent(name)}`);

export function view({ node, workloads, closed_by }, { me, act }) {
  const title = [h("h1", node.name), nodeBadges(node.state, closed_by), node.emulated && badge("emulated GPUs")];
  const deadline = node.drain_deadline_at && `. Its work has until ${moment(node.drain_deadline_at)}.`;
  return [
    heading(title, me.role === "admin" && actions(node, closed_by, act)),
    node.reason && h("p.note.warn", capital(node.reason), deadline),
    card("GPUs", null, node.gpus.length ? gpus(node) : empty("No GPUs", "This node takes only work that needs none.")),
    card("Workloads", null, workloads.length ? workloadTable(workloads) : h("p.soft", "Nothing runs here.")),
    card("Host", null,
      facts({
        CPU: `${number(node.cpu_booked)} of ${number(node.cpu)} cores booked`,
        Memory: `${number(node.memory_booked_mib / 1024)} of ${gibibytes(node.memory_mib)} booked`,
        Pool: node.pool,
        Reservations: node.reservations.join(", "),
        More: h("div.row", h("a", { href: href("timeline", "", { text: node.name }) }, "Who has had its GPUs"), h("a", { href: href("data", "", { text: node.name }) }, "Its copies of data")),
        Labels: pairs(node.labels),
        Resources: pairs(node.resources),
      }),
    ),
  ];
}

function actions({ name, drained }, closedBy, act) {
  const open = () => act(() => post(`api/v1/nodes/${encodeURIComponent(name)}/undrain`));
  return [
    closedBy === "job failures" && h("button", { onclick: open }, "Reopen"),
    drained ? h("button", { onclick: open }, "Undrain") : h("button.danger", { onclick: () => act(() => askToDrain(name, act)) }, "Drain"),
  ];
}

const pairs = (values) => Object.entries(values).map(([name, value]) => `${name}=${value}`).join(", ");

function gpus({ gpus: all, reason }) {
  const foreign = (g) => (g.foreign_mib ? `, ${gibibytes(g.foreign_mib)} used by others` : "");
  const columns = [
    ["GPU", (g) => g.index],
    ["Model", (g) => g.model],
    ["State", (g) => activity(g.activity)],
    ["Memory booked", (g) => bar({ serving: g.booked_mib / g.memory_mib, lost: g.foreign_mib / g.memory_mib })],
    ["", (g) => `${number(g.booked_mib / 1024)} of ${gibibytes(g.memory_mib)}${foreign(g)}`],
    ["Busy", (g) => (g.utilization === null ? "–" : percent(g.utilization)), "number"],
    ["Used by", (g) => [g.workloads.join(", "), g.fault || (g.reason !== reason && g.reason)].filter(Boolean).join(" · "), "prose"],
  ];
  return table(columns, all);
}
