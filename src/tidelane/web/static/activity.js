// The words for what a GPU does. The server chooses among them, and every page shows them alike.

import { h } from "./dom.js";
import { capital } from "./format.js";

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
