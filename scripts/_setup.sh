# Sourced by the other scripts. Each `require_*` installs what is missing, and says so first.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=$ROOT/.venv
TOOLS=$ROOT/.tools
PYTHON_VERSION=$(<"$ROOT/.python-version")
NODE_VERSION=26

log() { echo "${0##*/}: $*" >&2; }
fail() { log "$*"; exit 1; }
has_program() { PATH=$PATH:/usr/sbin command -v "$1" >/dev/null; }

install_with_apt() {
    has_program apt-get || fail "install these with your package manager, then try again: $*"
    local as_root=()
    if [ "$(id -u)" != 0 ]; then
        has_program sudo || fail "ask an administrator to run: apt-get install $*"
        as_root=(sudo)
    fi
    log "installing with ${as_root[*]:+sudo }apt-get: $*"
    "${as_root[@]}" apt-get update -qq >&2 || log "some package lists could not be updated"
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# Usage: download_with_apt DIRECTORY PACKAGE. Saves DIRECTORY/PACKAGE_*.deb, without root privileges.
download_with_apt() {
    local apt=(apt-get -qq -o "Dir::State::lists=$1" -o "Dir::Cache=$1")
    if [ ! -d "$1/partial" ]; then
        mkdir -p "$1/partial"
        "${apt[@]}" update >&2 || log "some package lists could not be updated"
    fi
    (cd "$1" && "${apt[@]}" download "$2")
}

# Usage: install_with_conda PREFIX SPEC. Fails if the machine has no conda client.
install_with_conda() {
    local client
    for client in micromamba mamba conda; do
        has_program "$client" || continue
        log "installing $2 from conda-forge into $1"
        "$client" create -q -y -p "$1" --override-channels -c conda-forge "$2" >&2
        return
    done
    return 1
}

# Each argument is PROGRAM:PACKAGE.
require_programs() {
    local missing_packages=() pair
    for pair; do has_program "${pair%%:*}" || missing_packages+=("${pair#*:}"); done
    [ ${#missing_packages[@]} = 0 ] || install_with_apt "${missing_packages[@]}"
}

require_postgres() {
    compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null || install_with_apt postgresql
}

# stringzilla has no wheel for this Python, so it is built from source.
require_compiler() {
    require_programs cc:gcc c++:g++
    [ "$(uname)" != Linux ] || [ -e /usr/include/stdio.h ] || install_with_apt libc6-dev
}

require_node() {
    [ ! -d "$TOOLS/node" ] || PATH=$TOOLS/node/bin:$PATH
    node -e "process.exitCode = +(parseInt(process.versions.node) < $NODE_VERSION)" 2>/dev/null && return
    install_with_conda "$TOOLS/node" "nodejs=$NODE_VERSION" ||
        fail "install Node.js $NODE_VERSION or later, then try again"
    PATH=$TOOLS/node/bin:$PATH
}

# Not from apt: Debian 12's Caddy cannot retry a POST.
require_caddy() {
    [ -d "$TOOLS/caddy" ] || install_with_conda "$TOOLS/caddy" caddy || has_program caddy ||
        fail "install the latest Caddy, then try again"
    PATH=$TOOLS/caddy/bin:$PATH
}

# Unpacked, not installed: Debian 12 has it in the package `prometheus`, which starts a server.
require_promtool() {
    PATH=$PATH:$TOOLS/promtool/usr/bin
    has_program promtool && return
    has_program apt-get || fail "install Prometheus's promtool, then try again"
    log "unpacking promtool from apt into $TOOLS/promtool"
    local apt_directory=$TOOLS/promtool/apt
    download_with_apt "$apt_directory" promtool 2>/dev/null || download_with_apt "$apt_directory" prometheus
    dpkg-deb --fsys-tarfile "$apt_directory"/*.deb | tar -x -C "$TOOLS/promtool" ./usr/bin/promtool
    rm -r "$apt_directory"
}

# Sets UV. Any Python 3 can install it.
require_uv() {
    UV=$TOOLS/uv/bin/uv
    [ -x "$UV" ] && return
    has_program uv && UV=uv && return
    python3 -c 'import ensurepip' 2>/dev/null || install_with_apt python3-venv
    log "installing uv into $TOOLS/uv"
    python3 -m venv "$TOOLS/uv"
    "$TOOLS/uv/bin/pip" install -q --disable-pip-version-check "$(grep '^uv==' "$ROOT/constraints.txt")"
}

is_required_python() {
    [ "$("$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)" = "$PYTHON_VERSION" ]
}

# Sets PYTHON to an interpreter of the version in .python-version.
require_python() {
    local conda_python=$TOOLS/python/bin/python3
    for PYTHON in python3 "python$PYTHON_VERSION" "$conda_python"; do
        is_required_python "$PYTHON" && PYTHON=$(command -v "$PYTHON") && return
    done
    log "Python $PYTHON_VERSION is not on PATH; installing it with uv"
    if "$UV" python install -q --no-bin "$PYTHON_VERSION"; then
        PYTHON=$("$UV" python find --system --managed-python "$PYTHON_VERSION")
    else
        install_with_conda "$TOOLS/python" "python=$PYTHON_VERSION" ||
            fail "install Python $PYTHON_VERSION, then try again"
        PYTHON=$conda_python
    fi
}

# Installs Workbridge into .venv. Arguments are passed to `uv pip install`.
require_workbridge() {
    local checksum
    checksum=$({ echo "$ROOT $*"; cat "$ROOT"/{pyproject.toml,constraints.txt}; } | cksum | tr -d ' ')
    [ -e "$VENV/.installed-$checksum" ] && return
    require_uv
    require_compiler
    if ! is_required_python "$VENV/bin/python"; then
        require_python
        "$UV" venv -q --clear --python "$PYTHON" "$VENV"
    fi
    log "installing Workbridge and its libraries into $VENV"
    (cd "$ROOT" && "$UV" pip install -q --python "$VENV" --compile-bytecode -c constraints.txt \
        -e '.[mcp,postgres]' "$@")
    touch "$VENV/.installed-$checksum"
}

# With PYTHONDONTWRITEBYTECODE set, every start would otherwise compile the source again.
compile_source() { "$VENV/bin/python" -m compileall -q "$ROOT/src"; }
