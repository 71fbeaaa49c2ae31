// The words for what a GPU does and why a node is closed. The server chooses among them, and every page shows them alike.

import { h } from "./dom.js";
import { capital } from "./format.js";
import { badge } from "./parts.js";

export const ACTIVITIES = {
  serving: "A replica has a request in flight",
  shared: "A job has the time between a replica's requests",
  training: "A job runs",
  held: "Booked but not working: a replica between requests, work that starts or stops, or a job that its owner paused",
  idle: "Free",
  down: "Faulty, closed or not responding",
  withheld: "Not Tidelane's to use",
};

/** The class that gives its colour. */
export const tintOf = (word) => (word === "shared" ? "both" : word);

export const activity = (word, ...after) => h("span.key", { class: tintOf(word), title: ACTIVITIES[word] }, capital(word), after);

const MARKS = { drain: "drained", maintenance: "maintenance", "health check": "fails a health check", "job failures": "jobs fail here" };

/** Its state and, where that does not say it, what keeps work off it. */
export const nodeWords = (state, closedBy) => [state, MARKS[closedBy]].filter((word) => word && !(word === "drained" && state === "draining"));

export const nodeBadges = (state, closedBy) => nodeWords(state, closedBy).map((word) => badge(word));
