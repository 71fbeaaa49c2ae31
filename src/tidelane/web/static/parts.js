// What several pages are made of.

import { h } from "./dom.js";
import { age, places } from "./format.js";
import { href, hrefWith } from "./route.js";

export const WEEK_WINDOWS = { "5m": "5 min", "1h": "Hour", "24h": "Day", "7d": "Week" };
export const WINDOWS = { ...WEEK_WINDOWS, "30d": "Month", "1y": "Year" };
const TONES = {
  good: ["complete", "current", "running", "succeeded", "ready", "started", "resumed", "pause", "ok"],
  warn: ["rolled back", "rollout rolled back", "pending", "starting", "stopping", "draining", "closed", "evicted", "evict", "warning", "connecting"],
  info: ["fetching", "progressing", "watching", "rollout progressing", "rollout watching", "paused", "offloaded", "offload", "resized"],
  bad: ["rollout failed", "failed", "lost", "silent", "faulty", "exhausted", "troubled"],
};

export function badge(word) {
  const tone = Object.keys(TONES).find((name) => TONES[name].includes(word)) ?? "soft";
  return h("span.badge", { class: tone }, word);
}

export const heading = (title, ...aside) => h("div.row.apart", h("div.row", title), h("div.row", aside));

export const card = (title, aside, ...body) => h("section.card", h("header", h("h2", title), aside), body);

export function figure(title, value, unit, note) {
  return h("section.card.figure", h("h2", title), h("strong", { class: String(value).length > 11 && "long" }, value, unit && h("small", unit)), h("p", note));
}

export function empty(title, advice, example) {
  return h("div.empty", h("h3", title), h("p", advice), example?.tag ? example : example && h("pre", example));
}

/** Each column is its head, a function of the row and, if need be, a class. */
export function table(columns, rows) {
  const head = columns.map(([title, , kind]) => h("th", { class: kind, scope: "col" }, title));
  const body = rows.map((row) => h("tr", columns.map(([, cell, kind]) => h("td", { class: kind }, cell(row)))));
  return h("div.scroll", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

export function facts(pairs) {
  const known = Object.entries(pairs).filter(([, value]) => value != null && value !== "" && value !== false);
  return h("dl.facts", known.map(([name, value]) => [h("dt", name), h("dd", value)]));
}

/** Links that set one setting of the page. `choices` maps each value to its label. */
export function tabs(setting, choices, chosen) {
  const links = Object.entries(choices).map(([value, label]) =>
    h("a", { href: hrefWith({ [setting]: value, page: null }), "aria-current": value === chosen }, label),
  );
  return h("nav.tabs", { "aria-label": setting }, links);
}

export function pager(page, more, [back, onward] = ["Previous", "Next"]) {
  const turn = (label, to) => h("a.button", { href: hrefWith({ page: to }) }, label);
  return (page > 0 || more) && h("div.row.apart", h("span.soft", `Page ${page + 1}`), h("div.row", page > 0 && turn(back, page - 1), more && turn(onward, page + 1)));
}

export function filter(value, placeholder) {
  const oninput = (event) => location.replace(hrefWith({ text: event.target.value, page: null }));
  return h("input", { type: "search", value, placeholder, "aria-label": placeholder, maxlength: 200, size: 30, oninput });
}

/** `parts` maps a colour's class to a share of the width. `mark` is a share too. */
export function bar(parts, mark) {
  const width = (share) => `${Math.min(share || 0, 1) * 100}%`;
  const fills = Object.entries(parts).map(([tint, share]) => h("i", { class: tint, style: `width:${width(share)}` }));
  return h("div.bar", fills, mark ? h("b", { style: `left:${width(mark)}` }) : null);
}

export const workloadLink = (id, name) => h("a.name", { href: href("workloads", id), title: name }, name);
export const serviceLink = (id, name) => h("a.name", { href: href("services", id), title: name }, name);
export const nodeLink = (name) => h("a.name", { href: href("fleet", name) }, name);

export const kindOf = (workload) => (workload.virtual_machine ? "virtual machine" : workload.type);

export function workloadTable(rows) {
  return table(
    [
      ["Name", (w) => workloadLink(w.id, w.name)],
      ["State", (w) => badge(w.state)],
      ["Type", kindOf],
      ["Owner", (w) => w.owner],
      ["Queue", (w) => w.queue],
      ["Runs on", (w) => places(w.gpus)],
      ["Age", (w) => age(w.submitted_at), "number"],
      ["Reason", (w) => w.reason, "prose"],
    ],
    rows,
  );
}

export const noNodes = (title = "No node has joined yet") =>
  empty(title, "Start an agent on each GPU machine. To try Tidelane without GPUs, emulate some.", "tidelane agent --emulate-gpus H100:8");
