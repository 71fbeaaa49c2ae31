// One workload: why it is in its state, what happened to it, and its log.

import { get, post } from "./api.js";
import { h } from "./dom.js";
import { capital, counted, duration, moment, number, places, sorted } from "./format.js";
import { followLog } from "./log.js";
import { badge, card, facts, heading, kindOf, nodeLink, table } from "./parts.js";
import { href } from "./route.js";

export const EVERY_S = 1;
const MAX_NODES = 12;

export const load = ({ name }) => get(`dashboard/workloads/${encodeURIComponent(name)}`);

export function view({ workload: w, spec, events, why, held, may_act }, { act }) {
  const log = spec
    ? h("pre.log", { key: w.id, tabindex: 0, "aria-label": "Log", mount: (element) => followLog(element, w.id) })
    : h("p.soft", `Only ${w.owner} and admins can read it.`);
  // Requests pause a job many times a minute, and a card that came and went would shake the page.
  const stuck = ["pending", "offloaded", "lost", "failed"].includes(w.state) || why.remedies.length > 0;
  const title = [h("h1", w.name), w.emulated && badge("emulated GPUs"), badge(w.state), !stuck && h("span.soft", why.reason)];
  return [
    heading(title, w.type === "service" && !w.finished_at && h("a.button", { href: href("services", w.id) }, "Traffic and rollout"), may_act && !w.finished_at && actions(w, held, act)),
    stuck && explanation(why),
    h("div.columns", card(capital(kindOf(w)), null, summary(w, spec)), card("Timeline", null, timeline(w, events))),
    card("Log", null, log),
    spec && h("details.card", h("summary", "Spec"), h("pre", JSON.stringify(spec, null, 2))),
  ];
}

function actions(w, held, act) {
  const order = (verb) => act(() => post(`api/v1/workloads/${w.id}/${verb}`));
  const [verb, title] = held ? ["resume", "Let it go on"] : ["pause", "Stop its processes. It keeps its GPUs."];
  const open = async () => location.assign((await get(`api/v1/workloads/${w.id}/link`)).url);
  return [
    w.type === "job" && w.url && w.state === "running" && h("button", { title: "Its port, signed in", onclick: () => act(open) }, "Open"),
    kindOf(w) === "job" && h("button", { title, onclick: () => order(verb) }, capital(verb)),
    h("button.danger", { onclick: () => confirm(`Cancel ${w.name}? This cannot be undone.`) && order("cancel") }, "Cancel"),
  ];
}

function explanation({ state, reason, remedies, expected_start_at: expected }) {
  return h("section.card.why",
    h("header", h("h2", state === "pending" ? "Why it waits" : "Why"), expected && h("span.soft", `Expected to start by ${moment(expected)}`)),
    h("p.reason", capital(reason)),
    remedies.length > 0 && h("ul", remedies.map((remedy) => h("li", capital(remedy)))),
  );
}

function summary(w, spec) {
  const nodes = sorted(Object.entries(w.gpus), ([name]) => name);
  const where = nodes.slice(0, MAX_NODES).map(([node, ids]) => h("span", nodeLink(node), places({ "": ids })));
  return facts({
    Owner: w.owner,
    Queue: `${w.queue}, priority ${w.priority}`,
    "Runs on": nodes.length > 0 && h("div.row", where, nodes.length > MAX_NODES && `+${counted(nodes.length - MAX_NODES, "node")}`),
    Data: spec?.data && h("div.row", [spec.data].flat().map((name) => h("a", { href: href("data", "", { text: name }) }, name))),
    URL: w.url && h("code", w.url),
    "Replicas ready": w.ready && number(w.ready),
    Submitted: moment(w.submitted_at),
    Started: w.started_at && moment(w.started_at),
    Ended: w.finished_at && moment(w.finished_at),
    "Exit code": w.exit_code,
    Restarts: w.restarts || null,
    "Paused by requests": w.pauses > 0 && `${counted(w.pauses, "time")}, ${number(w.paused_seconds)} s in all; ${duration(w.pause_latency_ms / 1000)} to stop`,
    Id: h("code", w.id),
  });
}

function timeline(w, events) {
  const detail = (e) => [e.workload !== w.name && e.workload, places(e.gpus), e.reason, e.took_seconds > 0 && `took ${duration(e.took_seconds)}`];
  const columns = [
    ["When", (e) => moment(e.time)],
    ["What", (e) => badge(e.event)],
    ["", (e) => detail(e).filter(Boolean).join(" · "), "prose"],
  ];
  return h("div.timeline", { tabindex: 0 }, table(columns, events.toReversed()));
}
