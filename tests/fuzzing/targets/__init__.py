"""Every parser that Workbridge implements, with valid samples and its declared errors."""

from tests.fuzzing.targets import files, github, history, link, sockets

TARGETS = {
    target.name: target
    for module in (link, sockets, github, history, files)
    for target in module.TARGETS
}
