// Following the end of a log, for as long as its element is on the page.

import { queryString, request } from "./api.js";

const KEPT_BYTES = 200_000;
const DRAW_EVERY_MS = 150;
const TERMINAL_CODES = /\x1b\[[0-9;?]*[ -/]*[@-~]/g;

export async function followLog(element, workload, size) {
  const leaving = new AbortController();
  const decoder = new TextDecoder();
  let skip = Math.max(size - KEPT_BYTES, 0);
  let [text, drawn, ended] = ["", null, false];

  const drawing = setInterval(() => {
    if (!element.isConnected) {
      clearInterval(drawing);
      return leaving.abort();
    }
    const cut = skip > KEPT_BYTES ? `… "tidelane logs ${workload}" has the earlier lines.\n` : "";
    const latest = text ? cut + text : ended ? "It wrote nothing." : "No output yet.";
    if (latest !== drawn && !isBeingRead(element)) {
      element.textContent = asOnATerminal((drawn = latest));
      element.scrollTop = element.scrollHeight;
    }
  }, DRAW_EVERY_MS);

  while (!ended && !leaving.signal.aborted) {
    try {
      const path = `api/v1/workloads/${workload}/logs${queryString({ follow: true, skip })}`;
      const reader = (await request(path, { signal: leaving.signal })).body.getReader();
      for (let piece; !(piece = await reader.read()).done; skip += piece.value.length) {
        text = (text + decoder.decode(piece.value, { stream: true })).slice(-KEPT_BYTES);
      }
      ended = true;
    } catch {
      await new Promise((resolve) => setTimeout(resolve, 2000));
    }
  }
}

/** The log holds still while the reader has scrolled up or selected some of it. */
function isBeingRead(element) {
  const selection = getSelection();
  const scrolledUp = element.scrollHeight - element.scrollTop - element.clientHeight > 30;
  return scrolledUp || (!selection.isCollapsed && element.contains(selection.anchorNode));
}

/** Without colour codes, and with only the last state of each progress bar. */
function asOnATerminal(text) {
  const lines = text.replace(TERMINAL_CODES, "").split("\n");
  return lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");
}
