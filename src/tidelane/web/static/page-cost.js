// Who pays for what, which budgets run out, and what could be saved.

import { get, queryString, request } from "./api.js";
import { h } from "./dom.js";
import { capital, day, gpuTime, money, number, percent, sum } from "./format.js";
import { badge, bar, card, empty, figure, heading, table, tabs, workloadLink } from "./parts.js";

export const EVERY_S = 30;
const PERIODS = { today: "Today", week: "This week", month: "This month", "last-month": "Last month" };
const GROUPINGS = { queue: "Queue", user: "User", pool: "Pool", model: "Model" };
const MAX_ROWS = 15;

function asked({ period = "month", by = "queue" }) {
  return { period, by, timezone: Intl.DateTimeFormat().resolvedOptions().timeZone };
}

export function load({ query }) {
  const statement = get("api/v1/reports/cost", asked(query));
  const energy = statement.then(({ start, end }) => get("api/v1/reports/energy", { start, end }));
  return Promise.all([statement, energy, get("api/v1/budgets"), get("api/v1/reports/rightsizing")]);
}

export function view([statement, energy, budgets, advice], { query, act }) {
  const { period, by } = asked(query);
  const amount = (value) => money(value, statement.currency);
  const hours = sum(statement.lines.map((line) => line.gpu_hours));
  const priced = statement.total !== 0;
  const download = h("button", { onclick: () => act(() => saveAsCsv(query)) }, "Download CSV");
  return [
    heading(h("h1", "Cost"), tabs("period", PERIODS, period), download),
    statement.unpriced_gpu_hours > hours / 100 &&
      h("p.note.warn", `${gpuTime(statement.unpriced_gpu_hours).join(" ")} have no price. Apply a spec with `, h("code", "type: price"), " to see them as money."),
    h("div.figures",
      figure("Total", priced ? amount(statement.total) : "–", null, gpuTime(hours).join(" ")),
      figure("Billed to work", priced ? amount(statement.billed) : "–", null, "Jobs that yield pay nothing meanwhile"),
      figure("Idle", priced ? amount(statement.idle) : "–", null, `${percent(sum(idle(statement).map((line) => line.gpu_hours)) / (hours || 1))} of GPU time`),
      energyFigure(energy.filter((node) => node.kwh !== null)),
    ),
    card("Where it went", tabs("by", GROUPINGS, by), lines(statement, by, amount)),
    card("Budgets", null, budgetTable(budgets)),
    card("Right-sizing", savings(advice, amount), adviceTable(advice)),
  ];
}

const idle = (statement) => statement.lines.filter((line) => line.kind === "idle");

function energyFigure(nodes) {
  if (!nodes.length) return figure("Energy", "–", null, "No node measures or declares its watts");
  const total = (field, source) => sum(nodes.filter((node) => !source || node.source === source).map((node) => node[field]));
  const notes = [
    [total("kwh", "nvml"), "measured on GPUs"],
    [total("kwh", "declared"), "from declared watts"],
    [total("saved_kwh"), "saved by powering off"],
  ];
  return figure("Energy", number(total("kwh")), "kWh", notes.filter(([kwh]) => kwh).map(([kwh, how]) => `${number(kwh)} ${how}`).join(", "));
}

async function saveAsCsv(query) {
  const response = await request(`api/v1/reports/cost${queryString({ ...asked(query), format: "csv" })}`);
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(await response.blob()), download: "cost.csv" });
  link.click();
  URL.revokeObjectURL(link.href);
}

function lines(statement, by, amount) {
  if (!statement.lines.length) return empty("Nothing in this period", "GPU time is counted from the moment that a node joins.");
  const weight = (line) => (statement.total ? line.cost : line.gpu_hours);
  const ranked = statement.lines.toSorted((a, b) => weight(b) - weight(a));
  const whole = sum(ranked.map(weight)) || 1;
  const name = (line) => (line.kind === "usage" ? line.group[by] || "(none)" : h("span.soft", [capital(line.kind), line.group[by]].filter(Boolean).join(": ")));
  const columns = [
    [GROUPINGS[by], name],
    ["Share", (line) => bar({ [line.kind === "usage" ? "serving" : "held"]: weight(line) / whole }), "wide"],
    ["", (line) => percent(weight(line) / whole), "number"],
    ["GPU-hours", (line) => number(line.gpu_hours), "number"],
    ["Cost", (line) => amount(line.cost), "number"],
  ];
  return [table(columns, ranked.slice(0, MAX_ROWS)), more(ranked, "The CSV file has them all.")];
}

const more = (rows, where) => rows.length > MAX_ROWS && h("div.row.apart.soft", `And ${number(rows.length - MAX_ROWS)} more. ${where}`);

function budgetTable(budgets) {
  if (!budgets.length) return empty("No budget", "A spec with “type: budget” warns, holds or stops a queue's work when it has spent its share.");
  const amount = (b, value) => (b.unit === "GPU-hours" ? number(value) : money(value, b.unit));
  const tints = { ok: "training", warning: "lost", exhausted: "down" };
  const columns = [
    ["Name", (b) => b.name],
    ["State", (b) => badge(b.state)],
    ["For", (b) => [b.queue, b.user].filter(Boolean).join(", ") || "everyone"],
    ["Spent", (b) => bar({ [tints[b.state]]: b.spent / b.limit }), "wide"],
    ["", (b) => `${amount(b, b.spent)} of ${amount(b, b.limit)}${b.unit === "GPU-hours" ? " GPU-hours" : ""}`, "number"],
    ["Runs out", (b) => (b.exhausted_by ? day(Date.parse(b.exhausted_by) / 1000) : "–")],
    ["Then", (b) => b.action],
  ];
  return table(columns, budgets);
}

function savings(advice, amount) {
  const hourly = sum(advice.map((each) => each.saving_per_hour));
  return hourly > 0 && h("span.soft", "Could save ", h("b.good", amount(hourly)), " an hour");
}

function adviceTable(advice) {
  if (!advice.length) return empty("No advice", "Work that has used much less than it asked for shows here, with what to ask for instead.");
  const columns = [
    ["Workload", (a) => workloadLink(a.id, a.workload)],
    ["Owner", (a) => a.owner],
    ["Asks for", (a) => a.requested],
    ["Advice", (a) => h("b", a.recommended)],
    ["Saves", (a) => a.saving],
    ["Evidence", (a) => a.evidence, "prose"],
  ];
  return [table(columns, advice.slice(0, MAX_ROWS)), more(advice, "“tidelane report rightsizing” lists them all.")];
}
