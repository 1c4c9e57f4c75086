// The view of each worker with its slots, and of its workspaces with their unfinished operations.

import { createElement } from "./dom.js";
import {
  buildOperationLink,
  buildSummary,
  clock,
  describeQueueReason,
  escapeControlCharacters,
  formatCaller,
  formatDuration,
  formatTimestamp,
  formatWorkdir,
  getTiming,
} from "./operation.js";

// More slots than this are drawn to scale and not one by one.
const MAX_CELLS = 16;

export function buildWorkers(overview, selectedId) {
  if (overview.workers.length)
    return overview.workers.map((worker) => buildWorker(worker, overview, selectedId));
  const [invite, run] = ["invite", "run"].map((name) =>
    createElement("code", null, `workbridge ${name}`),
  );
  return createElement(
    "p.card.empty",
    null,
    "No worker is paired. Pair one with ",
    invite,
    ", then start it with ",
    run,
    ".",
  );
}

function buildWorker(worker, overview, selectedId) {
  // Every workspace repeats the sandbox and the slots of its worker.
  const [firstWorkspace] = worker.workspaces;
  return createElement(
    "section.worker",
    { "data-key": worker.id, "aria-label": `Worker ${worker.id}` },
    createElement(
      "header",
      null,
      createElement("h2", null, createElement("span.muted", null, "Worker "), worker.id),
      buildConnectionBadge(worker),
      firstWorkspace?.sandbox === "none" && createElement("span.status.queued", null, "no sandbox"),
      createElement("span.machine.muted", null, describeMachine(worker)),
      firstWorkspace && buildSlotMeter("Slots", firstWorkspace.slotsInUse, firstWorkspace.slots),
      firstWorkspace?.detachedSlots > 0 &&
        buildSlotMeter("Detached", firstWorkspace.detachedSlotsInUse, firstWorkspace.detachedSlots),
    ),
    createElement(
      "div.workspaces",
      null,
      worker.workspaces.map((workspace) => buildWorkspace(worker, workspace, overview, selectedId)),
    ),
  );
}

function describeMachine({ hostname, system, sandbox, version }) {
  const facts = [hostname, system, sandbox !== "none" && sandbox, version && `v${version}`];
  return escapeControlCharacters(facts.filter(Boolean).join(" · "));
}

function buildConnectionBadge({ connected, online, awaySince }) {
  if (connected) return createElement("span.status.good", null, "connected");
  const since = awaySince ? ` for ${formatDuration(clock.now() - Date.parse(awaySince))}` : "";
  return createElement(
    `span.status.${online ? "queued" : "bad"}`,
    { title: awaySince && `Last contact: ${formatTimestamp(awaySince)}` },
    (online ? "disconnected" : "offline") + since,
  );
}

function buildSlotMeter(name, used, total) {
  const cellCount = Math.min(total, MAX_CELLS);
  const filledCount = Math.ceil((used / total) * cellCount);
  const meter = {
    role: "meter",
    "aria-label": name,
    "aria-valuenow": used,
    "aria-valuemax": total,
  };
  return createElement(
    "span.slots",
    null,
    createElement("span.muted", null, name),
    createElement(
      "span.cells",
      meter,
      Array.from({ length: cellCount }, (_, index) =>
        createElement(index < filledCount ? "i.used" : "i"),
      ),
    ),
    `${used}/${total}`,
  );
}

function buildWorkspace(worker, workspace, overview, selectedId) {
  const operations = overview.unfinished.filter(({ workspaceId }) => workspaceId === workspace.id);
  const filterByState = (expectedState) =>
    operations.filter(({ state }) => state === expectedState);
  const counts = ["running", "queued"]
    .filter((state) => workspace[state])
    .map((state) => `${workspace[state]} ${state}`);
  const unlistedCount = workspace.running + workspace.queued - operations.length;
  const ownerNote = overview.role === "user" ? ", yours or others'" : "";
  return createElement(
    "section.card.workspace",
    { "data-key": workspace.id, "aria-label": `Workspace ${workspace.id}` },
    createElement(
      "header",
      null,
      createElement("h3", { title: workspace.name }, workspace.id),
      createElement("span.muted", null, counts.join(", ") || "idle"),
    ),
    [...filterByState("running"), ...filterByState("queued")].map((operation) =>
      buildOperationRow(operation, overview, selectedId),
    ),
    // The admin sees no operations, but sees who waits.
    overview.role === "admin" &&
      worker.queues.filter(({ workspaceId }) => workspaceId === workspace.id).map(buildQueueSummary),
    workspace.ports?.length > 0 &&
      createElement(
        "p.unlisted.muted",
        { title: `Open them with: workbridge forward -w ${workspace.id}` },
        `Listening on ${workspace.ports.join(", ")}`,
      ),
    unlistedCount > 0 &&
      overview.role !== "admin" &&
      createElement(
        "p.unlisted",
        null,
        createElement(
          "button.plain",
          { name: "unfinished", value: workspace.id },
          `${unlistedCount} more${ownerNote}`,
        ),
      ),
  );
}

function buildQueueSummary(queue) {
  const wait = formatDuration(clock.now() - Date.parse(queue.oldestCreatedAt));
  const blocker = queue.blockedByUser ? `, behind ${queue.blockedByUser}` : "";
  const text = `${formatCaller(queue)}: ${queue.queued} queued for up to ${wait}${blocker}`;
  return createElement("p.unlisted", null, text);
}

function buildOperationRow(operation, overview, selectedId) {
  const isQueued = operation.state === "queued";
  const { queuedMs, runningMs } = getTiming(operation);
  const notes = [
    operation.cancelRequested && "cancelling",
    overview.role === "owner" && operation.user,
    operation.detached && "detached",
    formatWorkdir(operation) !== operation.workspaceId && formatWorkdir(operation),
    isQueued && describeQueueReason(operation, overview),
  ].filter(Boolean);
  return buildOperationLink(
    `row.entry.${operation.state}`,
    operation,
    selectedId,
    isQueued
      ? createElement(
          "span.position",
          { title: "Position in the queue" },
          operation.queuePosition ?? "·",
        )
      : createElement("span.spinner", { role: "img", "aria-label": "running" }),
    buildSummary(operation),
    createElement("span.time", null, formatDuration(isQueued ? queuedMs : runningMs)),
    notes.length > 0 &&
      createElement(
        "span.note",
        null,
        notes.map((note, index) => [index > 0 && " · ", note]),
      ),
  );
}
