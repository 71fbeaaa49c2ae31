// The dialog that says what a drain would lose, before it is ordered.

import { get, post, queryString } from "./api.js";
import { h, patch } from "./dom.js";
import { capital, duration, gpuTime } from "./format.js";
import { badge, table } from "./parts.js";

const DEADLINES = { "": "At once", "10m": "In 10 minutes", "1h": "In an hour", "4h": "In 4 hours", "1d": "In a day" };
const ACTIONS = { evicted: "Is evicted", shrunk: "Goes on with fewer nodes", replaced: "Moves to another node", ends: "Reaches its time limit first" };
const MAX_REASON = 200;

export async function askToDrain(node, act) {
  const path = `api/v1/nodes/${encodeURIComponent(node)}/drain`;
  const dialog = Object.assign(document.createElement("dialog"), { className: "card", ariaLabel: `Drain ${node}` });
  let plan = await get(path);

  async function replan({ target }) {
    const deadline = target.value;
    const latest = await get(path, { deadline }).catch(() => null);
    if (deadline !== target.value) return;
    plan = latest;
    draw();
  }

  function onsubmit({ target }) {
    act(() => post(path + queryString(Object.fromEntries(new FormData(target)))));
  }

  const draw = () =>
    patch(dialog,
      h("form", { method: "dialog", onsubmit },
        h("h2", `Drain ${node}`),
        h("div", plan ? losses(plan) : h("p.note.bad", "The server did not say what this would lose.")),
        h("div.row",
          h("label", "Reason", h("input", { name: "reason", autofocus: true, maxlength: MAX_REASON, size: 40, placeholder: "Everyone sees it" })),
          h("label", "Stop its work", h("select", { name: "deadline", onchange: replan }, Object.entries(DEADLINES).map(([value, text]) => h("option", { value }, text)))),
        ),
        h("div.row", h("button.danger", "Drain"), h("button", { type: "button", onclick: () => dialog.close() }, "Keep it open")),
      ),
    );

  draw();
  dialog.onclose = () => dialog.remove();
  addEventListener("hashchange", () => dialog.close(), { once: true });
  document.querySelector("dialog")?.remove();
  document.body.append(dialog);
  dialog.showModal();
}

function losses({ effects, unsaved_gpu_hours: unsaved }) {
  if (!effects.length) return h("p", "Nothing runs here. It takes no new work until it is undrained.");
  const columns = [
    ["Workload", (e) => h("span.name", e.name)],
    ["Owner", (e) => e.owner],
    ["State", (e) => badge(e.state)],
    ["What happens", (e) => ACTIONS[e.action]],
    ["Unsaved work", (e) => (e.unsaved_seconds ? duration(e.unsaved_seconds) : "none"), "number"],
    ["", (e) => capital(e.notes.join("; ")), "prose"],
  ];
  const amount = unsaved ? `, ${gpuTime(unsaved).join(" ")} so far` : "";
  const warning = `Evicted jobs start again. Unless they save first, they lose the work since their last checkpoint${amount}.`;
  return [effects.some((e) => e.action === "evicted") && h("p.note.warn", warning), table(columns, effects)];
}
