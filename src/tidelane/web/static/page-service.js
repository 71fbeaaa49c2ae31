// One service: its traffic and latency, its replicas and forecast, its rollout and its keys.

import { get, post, request } from "./api.js";
import { legendOf, plot } from "./chart.js";
import { h } from "./dom.js";
import { capital, counted, day, duration, gpuTime, large, moment, money, number, percent } from "./format.js";
import { badge, card, empty, figure, heading, table, tabs, WEEK_WINDOWS } from "./parts.js";
import { href } from "./route.js";

export const EVERY_S = 2;
const FORECAST_WAIT_MS = 100;
const NOTHING = {
  p50: "Answers are timed as they pass through a gateway.",
  output: "A gateway counts the tokens of calls to the OpenAI and Anthropic APIs.",
};
let lastForecast = {};

/** A forecast from weeks of history takes the server a while, so the page does not wait for it. */
export async function load({ name, query }) {
  const page = await get(`dashboard/services/${encodeURIComponent(name)}`, { window: query.window });
  const { id } = page.history.figures;
  const renewed = get(`api/v1/workloads/${id}/forecast`).then((forecast) => (lastForecast = { [id]: forecast }), () => {});
  await Promise.race([renewed, new Promise((done) => setTimeout(done, FORECAST_WAIT_MS))]);
  return { ...page, forecast: lastForecast[id] };
}

export function view({ history: { figures: s, series, window, currency }, forecast, keys, ...rollout }, { act }) {
  return [
    heading(
      [h("h1", s.name), badge(s.state), h("span.soft", s.reason || s.owner)],
      h("a.button", { href: href("workloads", s.id) }, "Log and spec"),
      h("a.button", { href: href("timeline", "", { text: s.name }) }, "Its GPUs"),
      tabs("window", WEEK_WINDOWS, window),
    ),
    h("div.figures", traffic(s), firstToken(s), tokens(s), replicas(s), lent(s, currency)),
    h("div.pair.compact", charts(s, series)),
    h("div.compact", outlook(forecast)),
    h("div.pair", revisions(s, rollout, act), keyCard(s, keys, act)),
  ];
}

function traffic({ requests, failures, requests_per_second: rate }) {
  const note = [`${counted(requests, "request")}, `, h("span", { class: failures > 0 && "bad" }, `${number(failures)} failed`)];
  return figure("Mean traffic", number(rate), "a second", note);
}

function firstToken({ p99_s: p99, objective_s: objective, late_share: late, meets_objective: meets }) {
  const title = "Time to first token";
  if (p99 === null) return figure(title, "–", null, "No answer through the gateway");
  if (!objective) return figure(title, duration(p99), "at p99", ["No objective. Set ", h("code", "ttft"), " for one."]);
  const verdict = h("b", { class: meets ? "good" : "bad" }, meets ? "Meets" : "Misses");
  return figure(title, duration(p99), "at p99", [verdict, ` ${duration(objective)}: ${number(late * 100)}% took longer`]);
}

function tokens({ input_tokens: input, output_tokens: output }) {
  if (!input && !output) return figure("Tokens", "–", null, "None were counted");
  return figure("Tokens", large(input + output), null, `${large(input)} in, ${large(output)} out`);
}

function replicas({ awake, asleep, ready, needed }) {
  const starting = awake > ready ? `${number(awake - ready)} not ready yet, ` : "";
  return figure("Replicas now", number(awake), "awake", `${starting}${number(asleep)} asleep, ${number(needed)} needed`);
}

function lent({ reclaimed_gpu_hours: hours, reclaimed_value: value, peak_gpus: peak }, currency) {
  const title = "Lent to training";
  if (!hours) return figure(title, "–", null, "No job has needed its idle time");
  const source = `its peak's ${counted(peak, "GPU")}`;
  return figure(title, ...gpuTime(hours), value === null ? `From ${source}` : [h("b.good", money(value, currency)), `, from ${source}`]);
}

function charts({ objective_s: objective }, series) {
  const line = (name, title = capital(name)) => ({ name, title, values: series[name] });
  const target = objective && { name: "objective", title: "Objective", values: series.times.map(() => objective), dashed: true };
  const load = { name: "demand", title: "Filled by requests", values: series.load };
  const all = {
    "Requests a second": { bands: [line("answered"), line("failed")] },
    "Time to first token": { traces: [line("p50", "Median"), line("p99", "p99"), target].filter(Boolean), format: duration, least: 0.01 },
    "Tokens a second": { bands: [line("output"), line("input")], format: large },
    Replicas: { bands: [line("awake"), line("asleep")], traces: [load] },
  };
  return Object.entries(all).map(([title, drawn]) => {
    const [first] = drawn.bands ?? drawn.traces;
    if (series.times.length < 2) return card(title, null, empty("Too early to draw", "This span needs more history."));
    if (first.name in NOTHING && !first.values.some(Boolean)) return card(title, null, empty("None in this span", NOTHING[first.name]));
    return card(title, legendOf(drawn), plot(title, series.times, drawn));
  });
}

function outlook(forecast) {
  const title = "Forecast, in replicas";
  if (!forecast) return card(title, null, h("p.soft", "Working it out…"));
  const { history, prediction, following, track_record: record, trouble } = forecast;
  const warning = trouble && h("p.note.warn", `Its demand query gives nothing: ${trouble}`);
  if (!prediction.length) return card(title, null, warning, h("p.soft", "None yet. It begins after the first five minutes of history."));
  const ahead = (field) => [...history.map(() => null), ...prediction.map((point) => point[field])];
  const drawn = {
    bands: [{ name: "upper", title: "Upper bound", values: ahead("upper") }],
    traces: [
      { name: "demand", title: "Peak of each five minutes", values: [...history.map(([, peak]) => peak), ...prediction.map(() => null)] },
      { name: "expected", title: "Expected", values: ahead("expected"), dashed: true },
    ],
  };
  const times = [...history.map(([time]) => time), ...prediction.map((point) => point.time_s)];
  const use = following ? "Replicas are readied ahead of this forecast." : "Replicas only react to demand, until the forecast has more history or predicts better.";
  const checked = record && ` Demand stayed below the upper bound in ${percent(record.covered)} of ${counted(record.predictions, "check")}.`;
  return card(title, legendOf(drawn), warning, plot(title, times, drawn), h("p.footnote", use, checked));
}

function revisions({ id, name }, { rollout, revisions: all, undo_to: previous, may_act: mayAct }, act) {
  const goBack = (revision) => () =>
    confirm(`Roll ${name} back to revision ${revision}?`) && act(() => post(`api/v1/workloads/${id}/rollout/undo?to_revision=${revision}`));
  const split = Object.entries(rollout.weights).map(([revision, part]) => `revision ${revision} gets ${part}% of the requests`);
  const progress = rollout.old_replicas > 0 && `${number(rollout.updated_replicas)} new and ${number(rollout.old_replicas)} old replicas are ready`;
  const story = [rollout.reason, progress, ...split].filter(Boolean).join("; ");
  const columns = [
    ["Revision", (r) => r.revision],
    ["State", (r) => badge(r.state.replace("_", " "))],
    ["Applied", (r) => moment(r.created_at)],
    ["Changed", (r) => [r.changed.join(", "), r.reason].filter(Boolean).join(" · "), "prose"],
  ];
  return card(
    ["Rollout ", badge(rollout.state.replace("_", " "))],
    mayAct && previous && h("button", { onclick: goBack(previous) }, `Undo, to revision ${previous}`),
    story && h("p.soft", capital(story)),
    table(columns, all.toReversed()),
  );
}

function keyCard({ name, owner }, keys, act) {
  if (!keys) return card("Keys", null, h("p.soft", `Only ${owner} and admins can see them.`));
  if (!keys.count) return card("Keys", null, empty("No key yet", "A key lets a caller use this service, and nothing else.", `tidelane key create NAME --service ${owner}/${name}`));
  const revoke = (key) => () =>
    confirm(`Revoke ${key.name}? It stops working for ${key.services.join(", ")}.`) &&
    act(() => request(`api/v1/keys/${encodeURIComponent(`${key.owner}:${key.name}`)}`, { method: "DELETE" }));
  const limits = ({ rpm, tpm }) => [rpm && `${large(rpm)} requests`, tpm && `${large(tpm)} tokens`].filter(Boolean).join(", ") || "none";
  const expiry = ({ expires_at: at }) => (at === null ? "never" : at * 1000 < Date.now() ? h("span.bad", "expired") : day(at));
  const columns = [
    ["Name", (key) => h("span.name", { title: `Made by ${key.owner}` }, key.name)],
    ["Limits a minute", limits],
    ["Expires", expiry],
    ["Tokens in 24 h", ({ used }) => large(used ? used.input_tokens + used.output_tokens : 0), "number"],
    ["", (key) => h("button.quiet.danger", { onclick: revoke(key) }, "Revoke"), "number"],
  ];
  const rest = keys.count > keys.rows.length && h("span.soft", `The newest ${keys.rows.length} of ${number(keys.count)}`);
  return card("Keys", rest, h("div.timeline", { tabindex: 0 }, table(columns, keys.rows.toReversed())));
}
