// Who pays for what, which budgets run out, and what could be saved.

import { get, queryString, request } from "./api.js";
import { h } from "./dom.js";
import { gpuTime, money, number, percent, sum } from "./format.js";
import { badge, bar, card, empty, figure, heading, table, tabs, workloadLink } from "./parts.js";

export const EVERY_S = 30;
const PERIODS = { today: "Today", week: "This week", month: "This month", "last-month": "Last month" };
const GROUPINGS = { queue: "Queue", user: "User", pool: "Pool", model: "Model", resource: "Resource" };
const REMAINDERS = { idle: "Idle", tier: "Tier prices" };
const RESOURCES = { gpu: "GPU", cpu: "CPU", memory: "Memory" };
const HOURS = { gpu_hours: "GPU-hours", cpu_hours: "Core-hours", memory_gib_hours: "GiB-hours" };
const MAX_ROWS = 15;

const ownZone = () => Intl.DateTimeFormat().resolvedOptions().timeZone;

/** The server gives each time in the zone that it counts in, which need not be the reader's. */
const wallClock = (time) => time.slice(0, 16).replace("T", " ");

function asked({ period = "month", by = "queue", zone }) {
  return { period, by, timezone: zone === "utc" ? "UTC" : ownZone() };
}

export function load({ query }) {
  const statement = get("api/v1/reports/cost", asked(query));
  const energy = statement.then(({ start, end }) => get("api/v1/reports/energy", { start, end }));
  return Promise.all([statement, energy, get("api/v1/budgets"), get("api/v1/reports/rightsizing")]);
}

export function view([statement, energy, budgets, advice], { query, act }) {
  const { period, by } = asked(query);
  const amount = (value) => money(Math.round(value * 100) / 100 || 0, statement.currency);
  const hours = sum(statement.lines.map((line) => line.gpu_hours));
  const cents = (value) => Math.round(value * 100);
  const billed = (cents(statement.total) - cents(statement.idle) - cents(statement.tier_difference)) / 100; // So that they add up.
  const priced = statement.total !== 0;
  const download = h("button", { onclick: () => act(() => saveAsCsv(query)) }, "Download CSV");
  const span = `From ${wallClock(statement.start)} to ${wallClock(statement.end)}, ${statement.timezone}`;
  const zones = ownZone() !== "UTC" && tabs("zone", { local: "Local time", utc: "UTC" }, query.zone ?? "local");
  return [
    heading([h("h1", "Cost"), h("span.soft", span)], zones, tabs("period", PERIODS, period), download),
    statement.unpriced_gpu_hours > hours / 100 &&
      h("p.note.warn", `${gpuTime(statement.unpriced_gpu_hours).join(" ")} had no price. A spec with `, h("code", "type: price"), " sets one, and its ", h("code", "since"), " reaches back."),
    h("div.figures",
      figure("Total", priced ? amount(statement.total) : "–", null, gpuTime(hours).join(" ")),
      figure("Billed to work", priced ? amount(billed) : "–", null, "Jobs that yield pay nothing meanwhile"),
      figure("Idle", priced ? amount(statement.idle) : "–", null, `${percent(sum(idle(statement).map((line) => line.gpu_hours)) / (hours || 1))} of GPU time`),
      statement.tier_difference !== 0 &&
        figure("Tier prices", amount(statement.tier_difference), null, `At its tier's price, work paid ${statement.tier_difference > 0 ? "less" : "more"} than its use cost`),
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
  const group = (line) => (by === "resource" ? RESOURCES[line.group[by]] : line.group[by]);
  const unnamed = (line) => (by === "model" && !line.gpu_hours ? "CPU and memory" : "(none)");
  const name = (line) =>
    line.kind === "usage" ? h("span.name", group(line) || unnamed(line)) : h("span.soft", [REMAINDERS[line.kind], group(line)].filter(Boolean).join(": "));
  const counted = Object.entries(HOURS).filter(([field]) => field === "gpu_hours" || ranked.some((line) => line[field]));
  const columns = [
    [GROUPINGS[by], name],
    ["Share", (line) => bar({ [line.kind === "usage" ? "serving" : "held"]: Math.max(weight(line) / whole, 0) }), "wide"],
    ["", (line) => percent(weight(line) / whole), "number"],
    ...counted.map(([field, title]) => [title, (line) => (line[field] ? number(line[field]) : "–"), "number"]),
    ["Cost", (line) => amount(line.cost), "number"],
  ];
  return [table(columns, ranked.slice(0, MAX_ROWS)), more(ranked, "The CSV file has them all.")];
}

const more = (rows, where) => rows.length > MAX_ROWS && h("div.row.apart.soft", `And ${number(rows.length - MAX_ROWS)} more. ${where}`);

function budgetTable(budgets) {
  if (!budgets.length) return empty("No budget", "A spec with “type: budget” warns, holds or stops a queue's work when it has spent its share.");
  const amount = (b, value) => (b.unit === "GPU-hours" ? number(value) : money(value, b.unit));
  const zone = (b) => h("span.soft", ` ${b.timezone}`);
  const tints = { ok: "training", warning: "lost", exhausted: "down" };
  const columns = [
    ["Name", (b) => b.name],
    ["State", (b) => badge(b.state)],
    ["For", (b) => [b.queue, b.user].filter(Boolean).join(", ") || "everyone"],
    ["Spent", (b) => bar({ [tints[b.state]]: b.limit ? b.spent / b.limit : 1 }), "wide"],
    ["", (b) => `${amount(b, b.spent)} of ${amount(b, b.limit)}${b.unit === "GPU-hours" ? " GPU-hours" : ""}`, "number"],
    ["Each", (b) => b.period],
    ["Resets", (b) => [wallClock(b.period_end).replace(" 00:00", ""), zone(b)]],
    ["Runs out", (b) => (b.exhausted_by ? [wallClock(b.exhausted_by), zone(b)] : "–")],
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
