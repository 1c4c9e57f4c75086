// Formats the fields of an operation for all views.

import { createElement } from "./dom.js";

/** The gateway's clock, in milliseconds. The viewer's own may be wrong. */
export const clock = {
  offset: 0,
  now: () => Date.now() + clock.offset,
};

export const hasEnded = (operation) => Boolean(operation.finishedAt);

export function formatDuration(ms) {
  const seconds = Math.floor(ms / 1000);
  const formatUnits = (large, unit, small, smallUnit) =>
    `${Math.floor(large)}${unit} ${String(Math.floor(small)).padStart(2, "0")}${smallUnit}`;
  if (ms < 1000) return `${Math.max(0, Math.floor(ms))}ms`;
  if (seconds < 10) return `${(Math.floor(ms / 100) / 10).toFixed(1)}s`;
  if (seconds < 60) return `${seconds}s`;
  if (seconds < 3600) return formatUnits(seconds / 60, "m", seconds % 60, "s");
  return formatUnits(seconds / 3600, "h", (seconds / 60) % 60, "m");
}

export function formatByteCount(byteCount) {
  if (byteCount < 1e3) return `${byteCount} bytes`;
  return byteCount < 1e6
    ? `${(byteCount / 1e3).toFixed(1)} kB`
    : `${(byteCount / 1e6).toFixed(1)} MB`;
}

export const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

export const formatCaller = ({ user, principal }) => user ?? principal;

export function formatTimestamp(timestamp) {
  const date = new Date(timestamp);
  const isToday = date.toDateString() === new Date().toDateString();
  const day = isToday ? {} : { month: "short", day: "numeric" };
  return date.toLocaleTimeString([], { ...day, hourCycle: "h23" });
}

/** Return its timestamps and durations in ms. A pending timestamp is the current time. */
export function getTiming(operation) {
  const createdAt = Date.parse(operation.createdAt);
  const finishedAt = hasEnded(operation) ? Date.parse(operation.finishedAt) : clock.now();
  const startedAt = operation.startedAt ? Date.parse(operation.startedAt) : finishedAt;
  return {
    createdAt,
    startedAt,
    finishedAt,
    queuedMs: startedAt - createdAt,
    runningMs: finishedAt - startedAt,
  };
}

/** Return the CSS class that colours an operation's state. */
export function getColourClass({ state, ending }) {
  if (state === "completed") return ending === "ok" ? "good" : "bad";
  return state === "failed" ? "bad" : state;
}

export function buildStatusBadge(operation) {
  const { state, ending, cancelRequested } = operation;
  let label = state === "cancelled" ? state : (ending ?? state);
  if (cancelRequested) label = "cancelling";
  else if (state === "queued" && operation.queuePosition) label += ` #${operation.queuePosition}`;
  else if (state === "failed")
    label = label.replace("WORKSPACE_", "").replaceAll("_", " ").toLowerCase();
  return createElement(`span.status.${getColourClass(operation)}`, { title: ending }, label);
}

/** Escape the characters with which `text` could hide or reorder part of itself. */
export function escapeControlCharacters(text) {
  const escapeCharacter = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  return text.replace(/(?![\n\t])[\p{Cc}\p{Bidi_Control}]/gu, escapeCharacter);
}

export function buildSummary(operation) {
  const tool = operation.operation === "execute_command" ? null : operation.operation;
  const text = escapeControlCharacters(operation.summary);
  return createElement(
    "span.summary",
    { title: text },
    tool && createElement("span.muted", null, `${tool} `),
    text.trim().replace(/\s*\n\s*/g, " ↵ "),
  );
}

export function formatWorkdir({ workspaceId, workspaceInstanceId, worktree }) {
  const instance = workspaceInstanceId ? `@${workspaceInstanceId.slice(0, 6)}` : "";
  return workspaceId + instance + (worktree ? `/${worktree}` : "");
}

/** Build a link that opens the operation in the side panel. */
export function buildOperationLink(selector, { operationId }, selectedId, ...children) {
  const attributes = {
    href: `#operation=${operationId}`,
    "data-key": operationId,
    "aria-current": operationId === selectedId && "true",
  };
  return createElement(`a.${selector}`, attributes, children);
}

function hasLockConflict(operation, other) {
  return (
    !operation.detached &&
    operation.workspaceId === other.workspaceId &&
    operation.workspaceInstanceId === other.workspaceInstanceId &&
    (operation.worktree === other.worktree || !operation.worktree || !other.worktree)
  );
}

/** Describe why a queued operation has not started. */
export function describeQueueReason(operation, overview) {
  const worker = overview.workers.find(({ id }) => id === operation.workerId);
  const blocker = overview.unfinished.find(
    ({ operationId }) => operationId === operation.blockedBy,
  );
  if (!worker?.connected) return "waiting for the worker to connect";
  if (!operation.queuePosition) return "starting";
  if (blocker)
    return hasLockConflict(operation, blocker)
      ? ["behind ", buildSummary(blocker)]
      : "waiting for a free slot";
  return overview.role === "owner"
    ? "waiting for the worker to accept it"
    : "behind someone else's work";
}
