// Following the end of a log, for as long as its element is on the page.

import { queryString, request } from "./api.js";

const KEPT_BYTES = 200_000;
const DRAW_EVERY_MS = 150;
const TERMINAL_CODES = /\x1b\[[0-9;?]*[ -/]*[@-~]/g;

export async function followLog(element, workload) {
  const leaving = new AbortController();
  const output = new Output();
  let [drawn, ended] = [null, false];

  const drawing = setInterval(() => {
    if (!element.isConnected) {
      clearInterval(drawing);
      return leaving.abort();
    }
    const cut = output.isCut ? `… "tidelane logs ${workload}" has the earlier lines.\n` : "";
    const latest = cut + output.text() || (ended ? "It wrote nothing." : "No output yet.");
    if (latest !== drawn && !isBeingRead(element)) {
      element.textContent = asOnATerminal((drawn = latest));
      element.scrollTop = element.scrollHeight;
    }
  }, DRAW_EVERY_MS);

  while (!ended && !leaving.signal.aborted) {
    try {
      const path = `api/v1/workloads/${workload}/logs/pieces${queryString({ follow: true, tail: KEPT_BYTES })}`;
      const { body } = await request(path, { signal: leaving.signal });
      for await (const line of linesOf(body)) output.add(JSON.parse(line));
      ended = true;
    } catch {
      await new Promise((resolve) => setTimeout(resolve, 2000));
    }
  }
}

async function* linesOf(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield* lines;
  }
}

/** The logs of all members as one. A piece that is sent again is dropped, and no line is split. */
class Output {
  isCut = false;
  #logs = new Map();
  #passages = []; // Each is of one log. One that ends within a line is that log's `open` one.
  #length = 0;

  add({ log: id, offset, data }) {
    if (!this.#logs.has(id)) this.#logs.set(id, { end: 0, decoder: new TextDecoder(), open: null });
    const log = this.#logs.get(id);
    const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
    let text = log.decoder.decode(bytes.subarray(Math.max(log.end - offset, 0)), { stream: true });
    if (offset > log.end) {
      this.isCut ||= !log.end;
      text = (log.end ? `\n[tidelane: ${offset - log.end} bytes are left out here]\n` : "") + fromItsSecondLine(text);
    }
    log.end = Math.max(log.end, offset + bytes.length);
    this.#append(log, text);
    this.#trim();
  }

  text() {
    return this.#passages.map(({ text }) => (text.endsWith("\n") ? text : `${text}\n`)).join("");
  }

  #append(log, text) {
    this.#length += text.length;
    if (log.open) {
      const end = text.indexOf("\n") + 1 || text.length;
      log.open.text += text.slice(0, end);
      text = text.slice(end);
    }
    if (text) this.#passages.push((log.open = { log, text }));
    if (log.open?.text.endsWith("\n")) log.open = null;
  }

  #trim() {
    while (this.#length > KEPT_BYTES) {
      const [first] = this.#passages;
      const kept = fromItsSecondLine(first.text.slice(this.#length - KEPT_BYTES));
      this.#length -= first.text.length - kept.length;
      this.isCut = true;
      if ((first.text = kept)) return;
      if (first.log.open === this.#passages.shift()) first.log.open = null;
    }
  }
}

const fromItsSecondLine = (text) => text.slice(text.indexOf("\n") + 1);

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
