// The map: sites, their racks, their nodes and every GPU.

import { activity, nodeBadges, nodeWords, tintOf } from "./activity.js";
import { get } from "./api.js";
import { h } from "./dom.js";
import { counted, number, sorted } from "./format.js";
import { badge, card, empty, filter, heading, nodeLink, noNodes, table } from "./parts.js";
import { href, hrefWith } from "./route.js";

export const EVERY_S = 2;
const WORDS = { s: "serving", b: "shared", t: "training", h: "held", i: "idle", d: "down", w: "withheld" };
const USES = Object.fromEntries(Object.entries(WORDS).map(([letter, word]) => [letter, tintOf(word)]));
const MAX_WITH_NAMES = 64;
const MAX_CLOSED = 6;
const UNITS_IN_A_COLUMN = 20;
const GAP = 1 / 48;
const MAX_WITH_GAPS = 16; // Cut into MIG slices, a node has more cells than there is room for gaps.

export async function load() {
  const { nodes, pools } = await get("dashboard/map");
  return [nodes.map(([name, site, rack, pool, model, state, gpus, closedBy, reason]) => ({ name, site, rack, pool, model, state, gpus, closedBy, reason })), pools];
}

export function view([all, pools], { query }) {
  const lenders = pools.length > 0 && card("Pools", null, poolTable(pools));
  if (!all.length) return [heading(h("h1", "Fleet")), h("section.card", noNodes()), lenders];
  const nodes = sorted(all.filter((node) => matches(node, query)), (node) => node.name);
  const closed = nodes.filter((node) => node.state !== "ready");
  const draw = nodes.length > MAX_WITH_NAMES ? dense : roomy;
  const sites = groups(nodes, "site").map(([site, here]) =>
    card([site ? `Site ${site}` : "Nodes", h("span.soft", ` · ${size(here)}`)], legend(here), draw(groups(here, "rack"))),
  );
  return [
    heading(
      [h("h1", "Fleet"), h("span.soft", size(all))],
      query.rack && h("a.button", { href: hrefWith({ site: null, rack: null }) }, `Rack ${query.rack} ✕`),
      filter(query.text, "Name, model, pool or state"),
    ),
    closed.length > 0 && card("Taking no new work", null, closedTable(closed)),
    sites.length ? sites : h("section.card", empty("No node matches", "Try fewer words, or use the search above.")),
    lenders,
  ];
}

function closedTable(nodes) {
  const columns = [
    ["Node", (node) => nodeLink(node.name)],
    ["State", (node) => h("div.row", nodeBadges(node.state, node.closedBy))],
    ["Reason", (node) => node.reason, "prose"],
  ];
  const more = nodes.length - MAX_CLOSED;
  return [table(columns, nodes.slice(0, MAX_CLOSED)), more > 0 && h("div.row.apart.soft", `And ${number(more)} more. The filter narrows this list too.`)];
}

function poolTable(pools) {
  const moving = (pool) => groups(pool.machines.filter((machine) => machine.state !== "joined"), "state");
  const columns = [
    ["Name", (pool) => h("a.name", { href: href("fleet", "", { text: pool.name }) }, pool.name)],
    ["State", (pool) => badge(pool.state)],
    ["Provider", (pool) => pool.provider],
    ["Nodes", (pool) => number(pool.nodes) + (pool.most === null ? "" : ` of ${number(pool.most)}`), "number"],
    ["Changing", (pool) => moving(pool).map(([state, machines]) => `${machines.length} ${state}`).join(", ")],
    ["Cost an hour", (pool) => (pool.hourly_cost ? number(pool.hourly_cost) : "–"), "number"],
    ["Reason", (pool) => pool.reason, "prose"],
  ];
  return table(columns, pools);
}

function matches(node, { text = "", site, rack }) {
  const words = `${node.name} ${node.site} ${node.rack} ${node.pool} ${node.model} ${nodeWords(node.state, node.closedBy).join(" ")}`.toLowerCase();
  const placed = !rack || (node.rack === rack && node.site === (site ?? ""));
  return placed && text.toLowerCase().split(/\s+/).every((word) => words.includes(word));
}

function groups(nodes, field) {
  return sorted([...Map.groupBy(nodes, (node) => node[field])], ([value]) => value);
}

const letters = (nodes) => nodes.map((node) => node.gpus).join("");
const size = (nodes) => `${counted(letters(nodes).replaceAll("w", "").length, "GPU")} on ${counted(nodes.length, "node")}`;
const tally = (gpus) => Object.keys(USES).map((letter) => [letter, gpus.split(letter).length - 1]);

function legend(nodes) {
  const shown = tally(letters(nodes)).filter(([letter, count]) => count || letter !== "w");
  return h("div.legend", shown.map(([letter, count]) => activity(WORDS[letter], h("b", number(count)))));
}

function summary(node) {
  const uses = tally(node.gpus).filter(([, count]) => count).map(([letter, count]) => `${count} ${WORDS[letter]}`);
  return `${node.name}: ${[...nodeWords(node.state, node.closedBy), ...uses].join(", ")}`;
}

function roomy(racks) {
  const tile = (node) =>
    h("a.node", { href: href("fleet", node.name), title: summary(node), "aria-label": summary(node) },
      h("div.row.apart", h("span.name", node.name), node.state === "ready" ? h("span.soft.name", node.model || "no GPUs") : badge(node.state)),
      h("div.cells", [...node.gpus].map((letter) => h("i", { class: USES[letter] }))),
    );
  return h("div.roomy", racks.map(([rack, nodes]) => [rack && h("h3", `Rack ${rack}`), h("div.nodes", nodes.map(tile))]));
}

function dense(racks) {
  const unit = (node) => h("a.unit", { href: href("fleet", node.name), title: summary(node), tabindex: -1 });
  const columns = racks.flatMap(([rack, nodes]) =>
    Array.from({ length: Math.ceil(nodes.length / UNITS_IN_A_COLUMN) }, (_, index) => {
      const part = nodes.slice(index * UNITS_IN_A_COLUMN, (index + 1) * UNITS_IN_A_COLUMN);
      const label = rack ? h("a", { href: hrefWith({ site: part[0].site, rack }), title: `Rack ${rack}` }, rack) : h("span.soft", part[0].name);
      return h("div.rack", label, h("div.units", picture(part), part.map(unit)));
    }),
  );
  return h("div.racks", columns);
}

/** A row for each node and one path for each use, since styling 8,000 elements would take a second. */
function picture(nodes) {
  const paths = Object.fromEntries(Object.keys(USES).map((letter) => [letter, ""]));
  nodes.forEach(({ gpus, state }, row) => {
    const cells = [...(gpus || (state === "silent" ? "d" : "i"))];
    const width = 1 / cells.length - (cells.length > MAX_WITH_GAPS ? 0 : GAP);
    cells.forEach((letter, column) => (paths[letter] += `M${column / cells.length} ${row}h${width}v.86h${-width}z`));
  });
  const shapes = Object.entries(paths).map(([letter, d]) => h("path", { class: USES[letter], d }));
  return h("svg", { viewBox: `0 0 1 ${nodes.length}`, preserveAspectRatio: "none", "aria-hidden": "true" }, shapes);
}
