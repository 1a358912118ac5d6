# shellcheck shell=bash
# What the `write-*.sh` scripts share. Each takes a release's version, works in a temporary folder
# with that release's binaries from the path, and writes VERSION-NAME.tar.xz here.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
version=${1:?give the version of the binaries on the path}
[ "$(noetl --version)" = "noetl $version" ] || { echo "\`noetl\` is not version $version" >&2; exit 1; }
scratch=$(mktemp -d /tmp/noetl-stored.XXXXXX)
trap 'jobs -p | xargs -r kill 2>/dev/null || true; wait; rm -rf "$scratch"' EXIT
export NOETL_PARALLELISM=2 NOETL_FILE_ROOT=.

# enter NAME: goes to the folder that becomes the archive NAME.
enter() {
    mkdir -p "$scratch/$1"
    cd "$scratch/$1"
}

# The POSIX format keeps a file's time to the nanosecond, which a resumed read compares.
archive() {
    tar -C "$scratch/$1" -c --format posix --pax-option delete=atime,delete=ctime --sort name \
        --owner 0 --group 0 --numeric-owner --exclude disk_cache --exclude 'LOG*' . |
        xz -9e >"$here/$version-$1.tar.xz"
}

# A relative base folder lets an execution resume wherever the archive is unpacked.
run() {
    noetl run --base-dir . --quiet "$@"
}

# The rows of a query, with no header.
rows() {
    noetl sql --format csv "$1" | tail -n +2
}

free_port() {
    python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'
}

# await COMMAND...: repeats the command until it succeeds.
await() {
    local deadline=$((SECONDS + 120))
    until "$@" >/dev/null 2>&1; do
        [ $SECONDS -lt $deadline ] || { echo "gave up waiting for: $*" >&2; exit 1; }
        sleep 0.02
    done
}

# holds QUERY: whether the query gives true.
holds() {
    [[ $(rows "$1") = t* ]]
}

# Starts a server on this folder. Commands go to it until `crash`.
serve() {
    local address
    address=127.0.0.1:$(free_port)
    noetl serve --listen "$address" --http-listen 127.0.0.1:0 --pg-listen 127.0.0.1:0 2>>"$scratch/log" &
    server=$!
    export NOETL_SERVER=$address
    await holds 'SELECT true'
}

crash() {
    kill -KILL "$server"
    wait "$server" 2>/dev/null || true
    unset NOETL_SERVER
}
