// The dialog that confirms a cancellation. It stays open until the gateway has accepted it.

import { RequestRejectedError, sendRequest } from "./api.js";
import { getElement, render } from "./dom.js";
import { escapeControlCharacters, hasEnded } from "./operation.js";

const CANCEL_TIMEOUT_MS = 10_000;

/** Ask whether to cancel `operation`, unless it is absent or has ended. */
export function confirmCancel(operation) {
  if (!operation || hasEnded(operation)) return;
  const dialog = getElement("confirm");
  const errorAlert = getElement("confirm-error");
  const path = `workspace-tools/operations/${operation.operationId}/cancel`;
  dialog.dataset.operationId = operation.operationId;
  render(getElement("confirm-summary"), escapeControlCharacters(operation.summary));
  render(errorAlert);
  getElement("confirm-cancel").onclick = async () => {
    render(errorAlert);
    const signal = AbortSignal.timeout(CANCEL_TIMEOUT_MS);
    const errorMessage = await sendRequest(path, { method: "POST", signal }).then(
      () => null,
      (error) =>
        error instanceof RequestRejectedError
          ? `Nothing was cancelled. ${error.message}`
          : `The cancellation is not confirmed. It is safe to try again. ${error.message}`,
    );
    if (dialog.dataset.operationId !== operation.operationId) return;
    if (errorMessage) render(errorAlert, errorMessage);
    else dialog.close();
  };
  dialog.showModal();
}
