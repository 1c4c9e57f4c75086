"""The gateway's HTTP API: all its routes."""

from workbridge.gateway.http.routes import (
    accounts,
    approvals,
    command_io,
    dashboard,
    dashboard_files,
    execute,
    link,
    monitoring,
    operations,
    pairing,
    ports,
    transfers,
)
from workbridge.gateway.http.routes.librechat import (
    durable,
    enrolment,
    files,
    programmatic,
    unsupported,
    worker_status,
)

# In the order of the OpenAPI document.
ROUTES = (
    *execute.routes,
    *operations.routes,
    *command_io.routes,
    *durable.routes,
    *programmatic.routes,
    *files.routes,
    *transfers.routes,
    *ports.routes,
    *accounts.routes,
    *pairing.routes,
    *enrolment.routes,
    *link.routes,
    *worker_status.routes,
    *monitoring.routes,
    *dashboard_files.routes,
    *dashboard.routes,
    *approvals.routes,
    *unsupported.routes,
)
