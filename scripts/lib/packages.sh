# shellcheck shell=bash
# Installs the Debian packages that a script needs.

BUILD_PACKAGES=(g++ make postgresql-15 postgresql-server-dev-15 libboost-container-dev libxxhash-dev python3-psycopg)

as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        sudo "$@"
    fi
}

apt_get() {
    quietly as_root env -u TMPDIR DEBIAN_FRONTEND=noninteractive apt-get -y -o DPkg::Lock::Timeout=300 "$@"
}

# Left alone, Debian's server package would create a cluster, start it and keep it running.
apt_install_without_cluster() (
    setting=/etc/postgresql-common/createcluster.d/trickle-$$.conf
    trap 'as_root rm -f "$setting"' EXIT
    echo 'create_main_cluster = false' | as_root install -D -m 644 /dev/stdin "$setting" &&
        apt_get install --no-install-recommends "$@"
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
