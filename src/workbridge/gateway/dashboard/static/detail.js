// The side panel: one operation's fields, its live output, its changes and its cancel button.

import { BackgroundTask, fetchJson, sendRequest, sleep } from "./api.js";
import { confirmCancel } from "./cancel.js";
import { ChangesView } from "./changes.js";
import { getElement, createElement, render } from "./dom.js";
import {
  buildStatusBadge,
  describeQueueReason,
  escapeControlCharacters,
  formatByteCount,
  formatCaller,
  formatDuration,
  formatTimestamp,
  formatWorkdir,
  getTiming,
  hasEnded,
} from "./operation.js";
import { Terminal } from "./terminal.js";

// After rendering output, the panel pauses for this many times as long, so that input is handled.
const RENDER_PAUSE_FACTOR = 8;
const MAX_RENDER_PAUSE_MS = 3000;
const UNKNOWN_OUTCOME_POLL_MS = 1500;

/** Such an operation has ended, but its worker may still report more output and the true result. */
const isOutcomeUnknown = ({ ending }) => ending === "OUTCOME_UNKNOWN";

export class DetailPanel {
  id = null;
  #operation = null;
  #errorMessage = null;
  #outputBytes = 0;
  #omittedBytes = 0;
  #task = new BackgroundTask();
  #terminal = new Terminal(getElement("output"));
  #changes = new ChangesView();
  #redraw;

  constructor(redraw) {
    this.#redraw = redraw;
    getElement("operation-info").addEventListener("click", ({ target }) => {
      if (target.name === "cancel") confirmCancel(this.#operation);
      if (target.name === "save") this.#runAction(() => this.#saveStream(target.value));
    });
  }

  get operation() {
    return this.#operation;
  }

  /** Show the operation `id`, or none if it is null. */
  open(id) {
    [this.id, this.#operation, this.#errorMessage] = [id, null, null];
    this.#task.stop();
    this.#terminal.clear();
    this.#changes.show(null);
    if (id)
      this.#task.start(
        (signal) => this.#pollTranscript(signal),
        (errorMessage) => this.#showError(errorMessage),
      );
  }

  async #pollTranscript(signal) {
    const path = `dashboard/transcripts/${encodeURIComponent(this.id)}`;
    let page = { cursor: 0 };
    for (;;) {
      const waitForChange = Boolean(page.operation) && !page.more && !hasEnded(page.operation);
      page = await fetchJson(path, { cursor: page.cursor }, signal, { waitForChange });
      this.#operation = page.operation;
      [this.#outputBytes, this.#omittedBytes] = [page.cursor, page.omittedBytes];
      this.#terminal.keepScrolledToEnd(this.#redraw);
      const startTime = performance.now();
      this.#terminal.write(page.passages, page.skippedBytes > 0);
      const renderMs = performance.now() - startTime;
      if (page.more || !hasEnded(page.operation))
        await sleep(Math.min(RENDER_PAUSE_FACTOR * renderMs, MAX_RENDER_PAUSE_MS));
      else if (isOutcomeUnknown(page.operation)) await sleep(UNKNOWN_OUTCOME_POLL_MS);
      else break;
    }
    if (!this.#outputBytes) this.#terminal.write(formatToolResult(page.operation));
    this.#terminal.keepScrolledToEnd(() => this.#changes.show(page.operation));
  }

  #showError(errorMessage) {
    this.#errorMessage = errorMessage;
    this.#redraw();
  }

  async #runAction(action) {
    const id = this.id;
    const errorMessage = await action().then(
      () => null,
      (error) => error.message,
    );
    if (id === this.id) this.#showError(errorMessage);
  }

  get #isOutputDiscarded() {
    return this.#outputBytes > 0 && this.#omittedBytes >= this.#outputBytes;
  }

  async #saveStream(stream) {
    const { id } = this;
    const download = `${id}.${stream}.txt`;
    const response = await sendRequest(`workspace-tools/operations/${id}/output`, {
      query: { stream, markGaps: "true" },
    });
    const blob = await response.blob();
    // The gateway may have discarded the output since the panel opened.
    if (id === this.id && hasEnded(this.#operation)) {
      this.#omittedBytes = Number(response.headers.get("X-Workbridge-Omitted-Bytes"));
      if (this.#isOutputDiscarded) return;
    }
    const href = URL.createObjectURL(blob);
    createElement("a", { href, download }).click();
    URL.revokeObjectURL(href);
  }

  #describeOmission() {
    const [total, omitted] = [this.#outputBytes, this.#omittedBytes].map(formatByteCount);
    return this.#isOutputDiscarded
      ? `This output (${total}) is no longer kept.`
      : `${omitted} in the middle of this output (${total}) is not kept. A saved file marks the gap.`;
  }

  buildView(overview) {
    const close = createElement(
      "button.close",
      { name: "close", "aria-label": "Close", "data-key": "close" },
      "✕",
    );
    const errorAlert =
      this.#errorMessage && createElement("p.error-message", { role: "alert" }, this.#errorMessage);
    if (!this.#operation) return [createElement("header", null, close), errorAlert];
    // A transcript changes only on output or at the end, and may be paused. The overview is current.
    const liveOperation =
      !hasEnded(this.#operation) &&
      [...overview.unfinished, ...overview.recent].find(
        ({ operationId }) => operationId === this.id,
      );
    const operation = liveOperation
      ? { ...liveOperation, summary: this.#operation.summary }
      : this.#operation;
    const isCancellable = !hasEnded(operation) && !operation.cancelRequested;
    const buildSaveButton = (value) =>
      createElement("button", { name: "save", value }, `Save ${value}`);
    return [
      createElement(
        "header",
        null,
        buildStatusBadge(operation),
        createElement("span.muted", null, operation.operation),
        isCancellable &&
          createElement("button.danger", { name: "cancel", "aria-keyshortcuts": "c" }, "Cancel"),
        close,
      ),
      createElement("pre.command", { tabindex: 0 }, escapeControlCharacters(operation.summary)),
      buildFieldList(operation, overview),
      operation.error && buildFailure(operation.error),
      errorAlert,
      createElement(
        "div.output-title",
        null,
        createElement("h3", null, "Output"),
        this.#outputBytes > 0 &&
          !this.#isOutputDiscarded && [buildSaveButton("stdout"), buildSaveButton("stderr")],
      ),
      this.#omittedBytes > 0 && createElement("p.omission", null, this.#describeOmission()),
    ];
  }
}

function buildFieldList(operation, overview) {
  const { createdAt, queuedMs, runningMs } = getTiming(operation);
  const buildField = (selector, name, ...value) =>
    createElement(
      selector,
      { "data-key": name },
      createElement("dt", null, name),
      createElement("dd", null, value),
    );
  const position = operation.queuePosition && `position ${operation.queuePosition}, `;
  return createElement(
    "dl",
    null,
    buildField("div", "Workspace", formatWorkdir(operation)),
    buildField("div", "Arrived", formatTimestamp(createdAt)),
    buildField("div", "Waited", formatDuration(queuedMs)),
    buildField("div", "Ran", operation.startedAt ? formatDuration(runningMs) : "–"),
    buildField("div.half", "Id", createElement("code", null, operation.operationId)),
    buildField("div.half", "User", `${formatCaller(operation)} via ${operation.via}`),
    operation.state === "queued" &&
      buildField("div.whole", "Queue", position, describeQueueReason(operation, overview)),
  );
}

function buildFailure({ code, error, outcome }) {
  const outcomeText = outcome === "not_started" ? "Nothing ran." : "It may have run.";
  return createElement(
    "p.failure",
    null,
    createElement("strong", null, outcomeText),
    " ",
    createElement("code", null, code),
    createElement("br"),
    error,
  );
}

/** A file tool prints nothing, so its result is shown. */
function formatToolResult({ result }) {
  if (!result || result.operation === "execute_command") return [];
  const { protocolVersion, operation, workspaceId, ...toolFields } = result;
  return [{ stream: "stdout", text: result.content ?? JSON.stringify(toolFields, null, 2) }];
}
