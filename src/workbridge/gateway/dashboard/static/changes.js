// The side panel's view of what an operation changed: its files, their diffs, and undo.

import { BackgroundTask, sendRequest } from "./api.js";
import { createElement, getElement, render } from "./dom.js";
import { escapeControlCharacters, formatCount } from "./operation.js";

const MAX_FILES = 200;
const MAX_LINES_PER_FILE = 1000;
/** Further files start collapsed once this many lines are shown. */
const MAX_EXPANDED_LINES = 400;
const LINE_CLASSES = { "+": "added", "-": "removed", " ": "context" };

const formatReason = (reason) => reason.replaceAll("_", " ");

export function buildLineCounts({ added, removed }) {
  return createElement(
    "span.line-counts",
    null,
    createElement("span.added", null, `+${added}`),
    " ",
    createElement("span.removed", null, `−${removed}`),
  );
}

/** Call `diff` or `undo` for `operation`. The gateway finds its worktree by its id. */
async function callHistory(name, { workspaceId, operationId }, fields, signal) {
  const body = { protocolVersion: 1, operation: name, workspaceId, operationId, ...fields };
  return (await sendRequest("workspace-tools/execute", { method: "POST", body, signal })).json();
}

export class ChangesView {
  #operation = null;
  #task = new BackgroundTask();

  constructor() {
    getElement("undo").addEventListener("click", () => this.#confirmUndo());
  }

  /** Show the changes of the ended `operation`, or nothing if it is null or has none. */
  show(operation) {
    this.#task.stop();
    this.#operation = operation;
    getElement("changes").hidden = !operation?.changes;
    getElement("undo").disabled = false;
    render(getElement("undo-result"));
    getElement("diff").replaceChildren();
    if (!operation?.changes) return;
    const { changes } = operation;
    render(
      getElement("changes-summary"),
      changes.files > 0 && [`${formatCount(changes.files, "file")} `, buildLineCounts(changes)],
    );
    this.#task.start(async (signal) => {
      const view = await callHistory("diff", operation, { maxFiles: MAX_FILES }, signal).then(
        (diff) => buildDiff(diff, changes.files),
        (error) => [createElement("p.error-message", { role: "alert" }, error.message)],
      );
      if (!signal.aborted) render(getElement("diff"), view);
    });
  }

  #confirmUndo() {
    const operation = this.#operation;
    const dialog = getElement("confirm-undo");
    render(getElement("confirm-undo-summary"), escapeControlCharacters(operation.summary));
    dialog.returnValue = "";
    dialog.onclose = () => dialog.returnValue === "undo" && this.#undo(operation);
    dialog.showModal();
  }

  async #undo(operation) {
    const button = getElement("undo");
    button.disabled = true;
    render(getElement("undo-result"), createElement("p.muted", null, "Undoing…"));
    const [view, isUndone] = await callHistory("undo", operation).then(
      (result) => [buildUndoResult(result), true],
      (error) => [createElement("p.failure", null, escapeControlCharacters(error.message)), false],
    );
    if (operation !== this.#operation) return;
    button.disabled = isUndone;
    render(getElement("undo-result"), view);
  }
}

function buildUndoResult({ restoredCount, mergedCount, notRestored, notRestoredCount, warnings }) {
  const listed = notRestored.slice(0, 20);
  const lines = [
    ...listed.map(({ path, reason }) => `Not restored: ${path} (${formatReason(reason)})`),
    notRestoredCount > listed.length && `Not restored: ${notRestoredCount - listed.length} more`,
    ...warnings,
  ];
  return createElement(
    "p.undone",
    null,
    createElement("strong", null, "Undone."),
    ` ${formatCount(restoredCount, "file")} restored`,
    mergedCount > 0 && `, ${mergedCount} merged with later changes`,
    ".",
    lines.filter(Boolean).map((line) => [createElement("br"), escapeControlCharacters(line)]),
  );
}

/** Return each file's lines from `patch`, by path. A change of type has two sections. */
function splitPatch(patch) {
  const linesByPath = new Map();
  for (const section of patch.split(/(?<=^|\n)diff --git /).slice(1)) {
    const [names, ...lines] = section.slice(0, -1).split("\n");
    const path = parsePath(names.slice(0, (names.length - 1) / 2));
    const firstHunk = lines.findIndex((line) => line.startsWith("@@"));
    const modes = lines.slice(0, 2).filter((line) => /^(old|new) mode /.test(line));
    const hunks = firstHunk < 0 ? [] : lines.slice(firstHunk);
    linesByPath.set(path, [...(linesByPath.get(path) ?? []), ...modes, ...hunks]);
  }
  return linesByPath;
}

/** Decode `a/PATH`, or its quoted form, in which other bytes than plain ASCII are octal escapes. */
function parsePath(name) {
  if (!name.startsWith('"')) return name.slice(2);
  const bytes = name
    .slice(3, -1)
    .replace(/\\(\d{3})/g, (_, octal) => String.fromCharCode(parseInt(octal, 8)));
  return new TextDecoder().decode(Uint8Array.from(bytes, (byte) => byte.charCodeAt(0)));
}

function buildDiff({ patch, files, gitPaths, overlapped, nextCursor }, totalFileCount) {
  const linesByPath = splitPatch(patch);
  let shownLineCount = 0;
  const notes = [
    nextCursor && `${totalFileCount - files.length} more files: see \`workbridge diff\`.`,
    gitPaths.length > 0 &&
      `Git's own state changed: ${gitPaths.slice(0, 5).join(", ")}${gitPaths[5] ? ", …" : ""}`,
    !files.length && !gitPaths.length && "Only directories or git's objects changed.",
    overlapped && "Other work ran at the same time, so some changes may be from that work.",
  ];
  return [
    files.map((file) => {
      const lines = linesByPath.get(file.path) ?? [];
      const isOpen = shownLineCount + lines.length <= MAX_EXPANDED_LINES;
      if (isOpen) shownLineCount += lines.length;
      return buildFile(file, lines, isOpen);
    }),
    notes.map((note) => note && createElement("p.muted", null, escapeControlCharacters(note))),
  ];
}

function buildFile(file, lines, isOpen) {
  const detail = file.omitted ? formatReason(file.omitted) : file.binary && "binary";
  const element = createElement(
    "details.file",
    null,
    createElement(
      "summary",
      null,
      createElement("code", null, escapeControlCharacters(file.path)),
      file.status !== "modified" && createElement("span.muted", null, file.status),
      detail ? createElement("span.muted", null, detail) : buildLineCounts(file),
    ),
  );
  // A collapsed file's lines are built when it is first opened.
  element.addEventListener("toggle", () => element.append(buildLines(lines)), { once: true });
  element.open = isOpen && lines.length > 0;
  return element;
}

function buildLines(lines) {
  let [oldNumber, newNumber] = [0, 0];
  const rows = lines.slice(0, MAX_LINES_PER_FILE).map((line) => {
    const hunk = /^@@ -(\d+),\d+ \+(\d+)/.exec(line);
    if (hunk) [oldNumber, newNumber] = [Number(hunk[1]), Number(hunk[2])];
    const lineClass = LINE_CLASSES[line[0]];
    return createElement(
      `div.line.${lineClass ?? "hunk"}`,
      null,
      createElement("span", null, lineClass && line[0] !== "+" && String(oldNumber++)),
      createElement("span", null, lineClass && line[0] !== "-" && String(newNumber++)),
      createElement("span", null, escapeControlCharacters(line.replace(/\r$/, ""))),
    );
  });
  const omittedCount = lines.length - rows.length;
  const note = lines.length ? omittedCount > 0 && `${omittedCount} more lines.` : "No text to show.";
  return createElement("div.lines", null, rows, note && createElement("p.muted", null, note));
}
