# shellcheck shell=bash
# Installs the Debian packages that a script needs.

BUILD_PACKAGES=(g++ make postgresql-15 postgresql-server-dev-15 libboost-container-dev libxxhash-dev python3-psycopg
    libmicrohttpd-dev libwslay-dev libcjose-dev rapidjson-dev libssl-dev)

# shellcheck disable=SC2034 # for the scripts that source this
DESTINATION_PACKAGES=(libpq-dev libhiredis-dev libssl-dev libnats-dev libcurl4-openssl-dev rapidjson-dev libsqlite3-dev
    librdkafka-dev python3-redis redis-tools kcat)

as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        sudo "$@"
    fi
}

# `apt-get update` does not wait for another one, so our scripts take turns.
apt_get() {
    quietly as_root flock /var/lib/apt env -u TMPDIR DEBIAN_FRONTEND=noninteractive \
        apt-get -y -o DPkg::Lock::Timeout=300 "$@"
}

# Left alone, Debian's server package would create a cluster, start it and keep it running.
apt_install_without_cluster() (
    setting=/etc/postgresql-common/createcluster.d/trickle-$$.conf
    trap 'as_root rm -f "$setting"' EXIT
    echo 'create_main_cluster = false' | as_root install -D -m 644 /dev/stdin "$setting" &&
        apt_get install --no-install-recommends "$@"
)

# Installed, Debian's packages of these would start servers and keep them running. So they are only unpacked.
# require_servers FOLDER: puts redis-server, redis-cli, nats-server, promtool and pgbouncer on PATH.
require_servers() {
    export PATH=$PATH:/usr/sbin:$1/usr/sbin:$1/usr/bin:$1/redis
    command -v nats-server >/dev/null || locked "$1" unpack nats-server "$1" || return
    command -v promtool >/dev/null || locked "$1" unpack prometheus "$1" || return
    command -v pgbouncer >/dev/null || locked "$1" unpack pgbouncer "$1" || return
    # The package redis-server adds only the service, and this name for a program of redis-tools.
    mkdir -p "$1/redis" && ln -sf /usr/bin/redis-check-rdb "$1/redis/redis-server"
}

# require_patroni FOLDER: after require_servers with that folder. Patroni's service stays down without a configuration.
require_patroni() {
    require_packages patroni python3-etcd && { command -v etcd >/dev/null || locked "$1" unpack etcd-server "$1"; }
}

# require_frameworks FOLDER: those of docs/frameworks.md. Drizzle comes from npm, and goes in the folder.
require_frameworks() {
    local node=()
    command -v npm >/dev/null || node=(npm)
    require_packages python3-django python3-psycopg2 python3-alembic ruby-railties ruby-activerecord ruby-pg "${node[@]}"
    export TRICKLE_DRIZZLE=$1/node_modules
    [[ -d $TRICKLE_DRIZZLE/drizzle-kit ]] ||
        locked "$1" quietly npm install --prefix "$1" drizzle-orm@0.45.4 drizzle-kit@0.31.11 pg@8
}

# require_webhook_verifier FOLDER: the library of the Standard Webhooks specification comes from npm, and goes there.
require_webhook_verifier() {
    command -v npm >/dev/null || require_packages npm
    export TRICKLE_WEBHOOK_VERIFIER=$1/node_modules/standardwebhooks
    [[ -d $TRICKLE_WEBHOOK_VERIFIER ]] ||
        locked "$1" quietly npm install --ignore-scripts --prefix "$1" standardwebhooks@1.0.0
}

# require_react FOLDER: what an application that uses the client's package has, from npm. It goes in the folder.
require_react() {
    command -v npm >/dev/null || require_packages npm
    export TRICKLE_REACT=$1/node_modules
    [[ -d $TRICKLE_REACT/typescript ]] || locked "$1" quietly npm install --ignore-scripts --prefix "$1" \
        react@18.3.1 react-test-renderer@18.3.1 @types/react@18.3.12 ws@8.18.3 typescript@5.6.3
}

# unpack PACKAGE FOLDER
unpack() (
    cd "$SCRATCH" && apt_get update && quietly apt-get download "$1" && dpkg-deb -x "$1"_*.deb "$2"
)

# require_packages PACKAGE...: installs what the build needs and these, if any is missing.
require_packages() {
    local package missing=()
    command -v dpkg-query >/dev/null || die "this script needs Debian; elsewhere, use 'make && make install'"
    for package in "${BUILD_PACKAGES[@]}" "$@"; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0

    ((EUID == 0)) || command -v sudo >/dev/null || die "there is no sudo; as root, run: apt-get install ${missing[*]}"
    say "installing ${missing[*]}"
    apt_get update
    if [[ " ${missing[*]} " == *" postgresql-15 "* ]]; then
        apt_install_without_cluster "${missing[@]}"
    else
        apt_get install --no-install-recommends "${missing[@]}"
    fi
}
