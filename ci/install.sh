# shellcheck shell=bash
# Installs what building, linting and testing need, if it is missing. System packages come from
# apt; everything else goes under $NOETL_DEV_HOME.

ci_dir=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=ci/env.sh
. "$ci_dir/env.sh"

install_apt() {
    if ! command -v apt-get >/dev/null; then
        echo "ci/dev: no apt here; make sure that you have the equivalents of: $*" >&2
        return
    fi
    local package missing=() as_root=()
    for package in "$@"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    echo "ci/dev: installing ${missing[*]}" >&2
    "${as_root[@]}" apt-get update -qq >&2
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# install_conda FOLDER PACKAGE...
install_conda() {
    local prefix=$NOETL_DEV_HOME/$1 package verb=create
    shift
    for package in "$@"; do
        compgen -G "$prefix/conda-meta/${package%%=*}-[0-9]*.json" >/dev/null && continue
        [ -d "$prefix/conda-meta" ] && verb=install
        echo "ci/dev: installing $* from conda-forge" >&2
        micromamba "$verb" -y -q -p "$prefix" -c conda-forge "$@" >&2
        return
    done
}

# Set `venv` to use another environment than the usual one.
install_python() {
    local venv=$NOETL_DEV_HOME/${venv:-venv}
    if [ ! -x "$venv/bin/pip" ]; then
        install_apt python3-venv
        python3 -m venv "$venv"
    fi
    "$venv/bin/pip" install -q --disable-pip-version-check "$@" >&2
}

# Debian 12 has promtool only in the server's package, which would start a server if it were installed.
install_promtool() {
    command -v promtool >/dev/null && return
    if ! command -v apt-get >/dev/null || apt-cache show promtool 2>/dev/null | grep -q '^Package:'; then
        install_apt promtool
        return
    fi
    local folder
    folder=$(mktemp -d)
    echo "ci/dev: taking promtool from the package prometheus" >&2
    (cd "$folder" && apt-get download -qq prometheus >&2 && dpkg-deb -x prometheus_*.deb .)
    install -D "$folder/usr/bin/promtool" "$NOETL_DEV_HOME/tools/bin/promtool"
    rm -r "$folder"
}

# Debian's package is only unpacked, since it cannot be installed beside a Node.js from elsewhere.
install_node_postgres() {
    command -v node >/dev/null || install_apt nodejs
    [ ! -d "$NODE_PATH/pg" ] && command -v apt-get >/dev/null || return 0
    apt-cache show node-pg >/dev/null 2>&1 || apt-get update -qq >&2
    local folder package
    folder=$(mktemp -d)
    (cd "$folder" && apt-get download -qq node-pg node-split2 node-xtend node-readable-stream >&2)
    for package in "$folder"/*.deb; do dpkg-deb -x "$package" "$NOETL_DEV_HOME/node"; done
    rm -r "$folder"
}

install_for_build() {
    if ! command -v cargo >/dev/null; then
        echo "ci/dev: Rust 1.95 or later is needed: https://rustup.rs" >&2
        exit 1
    fi
    install_apt build-essential libclang-dev libssl-dev pkg-config zlib1g-dev
    if command -v micromamba >/dev/null; then
        install_conda rocksdb rocksdb=11.8.1 || echo "ci/dev: RocksDB will be built from source" >&2
    fi
    # shellcheck source=ci/env.sh
    . "$ci_dir/env.sh"
}

install_for_lint() {
    install_for_build
    install_apt shellcheck
    install_python ruff mypy
    if ! command -v micromamba >/dev/null; then
        echo "ci/dev: micromamba is needed, to get ESLint and TypeScript from conda-forge" >&2
        exit 1
    fi
    install_conda javascript eslint=10 typescript=5
}

install_for_tests() {
    install_apt postgresql nats-server chromium chromium-driver default-jdk-headless libpostgresql-jdbc-java \
        mariadb-server-core mariadb-client-core pgbouncer iproute2 curl
    install_python gcp-storage-emulator 'psycopg[binary]' diskcache grpcio grpcio-tools pyarrow
    # dbt pins libraries that the tools above need later versions of.
    venv=clients install_python dbt-postgres==1.9.1 dbt-core==1.10.23 sqlalchemy 'psycopg[binary]' pandas pyarrow asyncpg \
        adbc-driver-postgresql polars connectorx duckdb==1.5.5 duckdb-extension-postgres-scanner==1.5.5
    install_node_postgres
    if command -v micromamba >/dev/null; then
        install_conda tools minio-server libduckdb duckdb-cli grpcurl just \
            kubernetes-helm kubernetes-server kubernetes-client etcd
        # Under root the server runs as `nobody`, who cannot enter a home folder.
        NOETL_DEV_HOME=/var/tmp/noetl-$(id -u) install_conda postgres18 postgresql=18
        install_conda mysql mysql-server mysql-client
        if command -v docker >/dev/null; then
            install_apt debootstrap
            install_conda compose docker-compose
        fi
    else
        echo "ci/dev: without micromamba, the tests that need MinIO, DuckDB, grpcurl, MySQL," \
            "PostgreSQL 18, Kubernetes or containers are skipped unless those are on PATH" >&2
    fi
    install_promtool
    install_for_build
}
