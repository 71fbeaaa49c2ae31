// The frame around every page, and the loop that keeps the page fresh.

import { forgetToken, get, keepToken, Refusal, token } from "./api.js";
import { h, patch } from "./dom.js";
import { capital } from "./format.js";
import * as login from "./login.js";
import * as cost from "./page-cost.js";
import * as datasets from "./page-data.js";
import * as fleet from "./page-fleet.js";
import * as idle from "./page-idle.js";
import * as node from "./page-node.js";
import * as overview from "./page-overview.js";
import * as queues from "./page-queues.js";
import * as search from "./page-search.js";
import * as service from "./page-service.js";
import * as services from "./page-services.js";
import * as timeline from "./page-timeline.js";
import * as workload from "./page-workload.js";
import * as workloads from "./page-workloads.js";
import { empty } from "./parts.js";
import { currentRoute, href } from "./route.js";
import { signIn } from "./sign-in.js";

const SECTIONS = { "": "Overview", fleet: "Fleet", workloads: "Workloads", queues: "Queues", cost: "Cost", services: "Services", timeline: "Timeline", idle: "Idle time", data: "Data" };
const LISTS = { "": overview, fleet, workloads, queues, cost, services, timeline, idle, data: datasets, search };
const DETAILS = { fleet: node, workloads: workload, services: service };
const THEME = "tidelane-theme";
const NO_ANSWER = "The server did not answer, so that may not have been done.";
const root = document.getElementById("app");

let me = null;
let providers = [];
let last = null; // The page that is shown: its place, and what it looks like.
let complaint = ""; // Why the reader's last action failed.
let turn = 0;
let timer;

/**
 * A page is a module with `load(route)`, `view(data, context)` and `EVERY_S`. In the context are the
 * route, who is signed in, and `act`, which runs an action and shows its result.
 */
async function refresh() {
  clearTimeout(timer);
  if (!token()) return showSignIn();
  const own = ++turn;
  const route = currentRoute();
  const page = (route.name ? DETAILS : LISTS)[route.page] ?? overview;
  const place = href(route.page, route.name);
  let content, outage;
  try {
    const [who, data] = await Promise.all([me ?? get("api/v1/whoami"), page.load(route)]);
    if (own === turn) me = who;
    content = () => page.view(data, { ...route, me, act });
  } catch (error) {
    if (error.status === 401) return own === turn && showSignIn(error.message);
    if (error instanceof Refusal && error.status < 500) {
      content = () => h("section.card", empty("This cannot be shown", capital(error.message)));
    } else {
      outage = error instanceof Refusal ? capital(error.message) : "The server does not answer.";
    }
  }
  if (own !== turn) return;
  if (!document.hidden) timer = setTimeout(refresh, (outage ? 2 : page.EVERY_S) * 1000);
  if (last?.outage && !outage) complaint = "";
  const arrived = last?.place !== place;
  const turned = last?.number !== route.query.page;
  last = { place, number: route.query.page, outage, content: content?.() ?? (arrived ? null : last.content) };
  draw(route, outage);
  if ((arrived || turned) && !document.activeElement.matches("input")) {
    scrollTo(0, 0);
    root.querySelector("main").focus({ preventScroll: true });
  }
}

async function act(action) {
  complaint = await action().then(() => "", (error) => (error instanceof Refusal ? capital(error.message) : NO_ANSWER));
  refresh();
}

function draw(route, outage) {
  root.ariaBusy = null;
  patch(root,
    h("header.top", h("div", topBar(route))),
    h("main", { key: last.place, tabindex: -1 },
      outage && h("p.note.bad", { role: "alert" }, `${outage} What you see may be out of date. Trying again…`),
      complaint && h("p.note.bad", { role: "alert" }, complaint),
      last.content,
    ),
  );
  document.title = [root.querySelector("h1")?.textContent, "Tidelane"].filter(Boolean).join(" · ");
}

function topBar({ page, query }) {
  const links = Object.entries(SECTIONS).map(([name, title], index) =>
    h("a", { href: href(name), title: `Key ${index + 1}`, "aria-current": name === page && "page" }, title),
  );
  const onkeydown = ({ key, target }) => {
    if (key !== "Enter") return;
    const before = location.href;
    location.hash = href("search", "", { q: target.value });
    if (location.href === before) arrive();
  };
  return [
    h("a.brand", { href: href("") }, h("img", { src: "assets/icon.svg", alt: "" }), "Tidelane"),
    h("nav", { "aria-label": "Sections" }, links),
    h("input", { id: "search", type: "search", value: query.q, placeholder: "Search (press /)", "aria-label": "Search", onkeydown }),
    h("button.quiet", { onclick: switchTheme, title: "Light or dark (key T)", "aria-label": "Switch between light and dark" }, "◐"),
    me && h("span.soft", `${me.user} · ${me.role}`),
    h("button.quiet", { onclick: signOut }, "Sign out"),
  ];
}

/** The call that ends the login takes the token with it before that is forgotten. */
function signOut() {
  login.end();
  showSignIn();
}

async function showSignIn(problem) {
  forgetToken();
  clearTimeout(timer);
  const own = ++turn;
  me = last = root.ariaBusy = null;
  document.title = "Sign in · Tidelane";
  const leaveFor = (...choice) => login.leaveFor(...choice).catch((error) => showSignIn(error.message));
  const show = () => patch(root, h("main", { key: "sign-in" }, signIn(problem, tryToken, providers, leaveFor)));
  show();
  root.querySelector("input").focus();
  providers = await login.providers();
  if (own === turn && providers.length) show();
}

/** A typed token is tried alone, so that a wrong one is refused once and not by each of a page's calls. */
async function tryToken() {
  try {
    me = await get("api/v1/whoami");
  } catch (error) {
    if (error.status === 401) return showSignIn(error.message);
  }
  refresh();
}

function switchTheme() {
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (document.documentElement.dataset.theme ?? preferred) === "dark" ? "light" : "dark";
  localStorage.setItem(THEME, (document.documentElement.dataset.theme = next));
}

function shortcut(event) {
  if (event.key === "Escape") return event.target.blur();
  if (!me || event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input")) return;
  const section = Object.keys(SECTIONS)[event.key - 1];
  if (section !== undefined) location.hash = href(section);
  else if (event.key.toLowerCase() === "t") switchTheme();
  else if (event.key === "/") {
    event.preventDefault();
    document.getElementById("search").select();
    document.getElementById("search").focus();
  }
}

/** By the second click of a double click, Pause may have become Resume. */
function ignoreSecondClick(event) {
  if (event.detail > 1 && event.target.closest("main button")) event.stopPropagation();
}

/** A signed-in link has its token in the fragment, which browsers send to no server. */
function arrive() {
  if (login.isBack()) return login.finish().then(tryToken, (error) => showSignIn(error.message));
  const given = location.hash.match(/^#token=(.+)$/);
  if (given) {
    keepToken(given[1], false);
    me = null;
    history.replaceState(null, "", href(""));
  }
  complaint = "";
  root.ariaBusy = true;
  refresh();
}

if (localStorage.getItem(THEME)) document.documentElement.dataset.theme = localStorage.getItem(THEME);
addEventListener("hashchange", arrive);
addEventListener("keydown", shortcut);
addEventListener("click", ignoreSecondClick, { capture: true });
document.addEventListener("visibilitychange", () => document.hidden || !token() || refresh());
arrive();
