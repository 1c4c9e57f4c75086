// Signs in, long-polls the gateway's overview, and renders the page from it.

import { BackgroundTask, approvalSecret, fetchJson, savedFilters, savedView, token } from "./api.js";
import { ApprovalPanel } from "./approvals.js";
import { confirmCancel } from "./cancel.js";
import { DetailPanel } from "./detail.js";
import { getElement, createElement, render } from "./dom.js";
import { History } from "./history.js";
import { listenForKeys } from "./keyboard.js";
import { clock } from "./operation.js";
import { buildSummaryTiles } from "./summary.js";
import { buildTimeline } from "./timeline.js";
import { buildWorkers } from "./workers.js";

const THEME_KEY = "workbridge theme";
const ROLES = {
  admin: "Admin: workers only",
  owner: "Owner: everyone's operations",
  user: "Your operations",
};

const overviewTask = new BackgroundTask();
const historyList = new History(renderPage);
const detail = new DetailPanel(renderPage);
const approvals = new ApprovalPanel(renderSummary);
let overview = null;
/** The view before a reload. The page is tall enough for its `scrollY` once History has loaded. */
let viewToRestore = JSON.parse(savedView.get());

function renderSummary() {
  const isShown = overview && overview.role !== "admin";
  getElement("summary").hidden = !isShown;
  render(getElement("summary"), isShown && buildSummaryTiles(overview, approvals.requestCount));
}

function renderPage() {
  const selectedId = detail.id;
  getElement("board").hidden = !overview;
  getElement("detail").hidden = !selectedId;
  getElement("timeline-section").hidden = getElement("history-section").hidden =
    overview?.role === "admin";
  renderSummary();
  render(getElement("role"), ROLES[overview?.role]);
  render(getElement("workers"), overview && buildWorkers(overview, selectedId));
  render(
    getElement("timeline"),
    overview && buildTimeline(overview, Number(getElement("range").value), selectedId),
  );
  render(getElement("history"), historyList.buildView(selectedId));
  render(getElement("operation-info"), overview && selectedId && detail.buildView(overview));
  if (viewToRestore && getElement("history").hasChildNodes()) {
    scrollTo(0, viewToRestore.scrollY);
    viewToRestore = null;
  }
}

function showConnection(colourClass, label) {
  render(
    getElement("connection"),
    label && createElement(`span.status.${colourClass}`, null, label),
  );
  getElement("board").classList.toggle("stale", colourClass !== "good");
}

async function pollOverview(signal) {
  const onRetry = () => showConnection("bad", "reconnecting");
  for (let after; ; after = overview.version) {
    overview = await fetchJson("dashboard/overview", { after, include: detail.id }, signal, {
      waitForChange: Boolean(after),
      onRetry,
    });
    clock.offset = Date.parse(overview.now) - Date.now();
    showConnection("good", "live");
    if (overview.version !== after && overview.role !== "admin") historyList.refresh(overview);
    renderPage();
  }
}

/** Discard all data that was loaded with the previous token. */
function resetPage(isSignedIn) {
  overviewTask.stop();
  approvals.stop();
  historyList.clear();
  detail.open(null);
  overview = null;
  getElement("confirm").close();
  getElement("sign-in").reset();
  getElement("sign-in").hidden = isSignedIn;
  getElement("sign-out").hidden = !isSignedIn;
  showConnection();
  renderPage();
}

function signIn(value) {
  if (!/^[ -~]+$/.test(value))
    return signOut("A token has only ASCII letters, digits and punctuation.");
  if (value !== token.get()) savedFilters.clear();
  token.set(value);
  resetPage(true);
  overviewTask.start(pollOverview, signOut);
  approvals.start();
  openOperationFromUrl();
}

function signOut(errorMessage) {
  token.clear();
  savedFilters.clear();
  approvalSecret.clear();
  resetPage(false);
  render(getElement("sign-in-error"), errorMessage);
  getElement("token").focus();
}

/** Return the token in the sign-in `link` and store its approval secret, or return null. */
function readSignInLink(link) {
  const [fragment] = /(?<=#)token=.*/.exec(link) ?? [];
  if (!fragment) return null;
  const parameters = new URLSearchParams(fragment.replaceAll("+", "%2B"));
  if (/^[!-~]+$/.test(parameters.get("approval") ?? "")) {
    approvalSecret.set(parameters.get("approval"));
  }
  return parameters.get("token");
}

/** Return the token in the page's URL, and remove its secrets from the navigation history. */
function takeLinkToken() {
  const linkToken = readSignInLink(location.hash);
  if (linkToken !== null) history.replaceState(null, "", location.pathname);
  return linkToken;
}

function openOperationFromUrl() {
  const id = new URLSearchParams(location.hash.slice(1)).get("operation");
  if (id === detail.id || !token.get()) return;
  const opener = document.querySelector("main [aria-current]");
  const focusInPanel = getElement("detail").contains(document.activeElement);
  detail.open(id);
  // The overview lists the open operation at any queue position.
  if (id) overviewTask.start(pollOverview, signOut);
  renderPage();
  if (id) getElement("detail").focus({ preventScroll: true });
  else if (focusInPanel) opener?.focus({ preventScroll: true });
}

/** Unlike a navigation to `#`, this keeps the scroll position. */
function closePanel() {
  if (!detail.id) return;
  history.pushState(null, "", location.pathname);
  openOperationFromUrl();
}

/** Offer to cancel the operation of the focused row or, if no row has the focus, the open one. */
function cancelFocusedOperation() {
  const id = document.activeElement.closest("a.row")?.dataset.key ?? detail.id;
  const candidates = [detail.operation, ...overview.unfinished, ...historyList.operations];
  confirmCancel(candidates.find((operation) => operation?.operationId === id));
}

function setTheme(theme) {
  getElement("theme").value = document.documentElement.style.colorScheme = theme;
  localStorage.setItem(THEME_KEY, theme);
}

addEventListener("hashchange", () => {
  const linkToken = takeLinkToken();
  if (linkToken) signIn(linkToken);
  else openOperationFromUrl();
});
getElement("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = getElement("token").value.trim();
  signIn(readSignInLink(text) ?? text);
});
getElement("board").addEventListener("click", ({ target }) => {
  const { name, value } = target.closest("button") ?? {};
  if (name === "close") closePanel();
  else if (name === "attention") {
    const approvalSection = getElement("approvals-section");
    (approvalSection.hidden ? getElement("workers") : approvalSection).scrollIntoView();
  } else if (["unfinished", "unsuccessful", "changed"].includes(name)) {
    historyList.showFiltered({ result: name, workspaceId: value });
  }
});
addEventListener("pagehide", () =>
  savedView.set(JSON.stringify({ scrollY, range: getElement("range").value })),
);
getElement("sign-out").addEventListener("click", () => signOut());
getElement("range").addEventListener("input", renderPage);
getElement("theme").addEventListener("input", ({ target }) => setTheme(target.value));
listenForKeys({ cancelFocusedOperation, closePanel });
if (viewToRestore) getElement("range").value = viewToRestore.range;
setTheme(localStorage.getItem(THEME_KEY) ?? "");
// Updates the displayed durations. It sends no request.
setInterval(() => overview && !document.hidden && renderPage(), 1000);

const initialToken = takeLinkToken() || token.get();
if (initialToken) signIn(initialToken);
else signOut();
