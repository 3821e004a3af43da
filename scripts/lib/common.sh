# shellcheck shell=bash
# Sourced first by every script: strict mode, the folders, and a scratch folder that goes when the script does.

set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
BUILD=$(realpath -m "${TRICKLE_BUILD:-$ROOT/build}")
JOBS=${TRICKLE_JOBS:-$(nproc)}
# Debian's Python packages are invisible to any other python3 that may be on PATH.
PYTHON=/usr/bin/python3
export ROOT BUILD JOBS PYTHON PYTHONPATH=$ROOT/test PYTHONPYCACHEPREFIX=$BUILD/pycache

# The caller's make and libpq settings must not steer our builds and connections.
unset MAKEFLAGS MAKELEVEL MFLAGS "${!PG@}"

# Servers run from the scratch folder, perhaps as another user, who may not be able to read the checkout.
umask 022
SCRATCH=$(mktemp -d -t trickle.XXXXXX)
chmod 755 "$SCRATCH"
export TMPDIR=$SCRATCH
# A client that names no host then finds no server, rather than the machine's own.
export PGHOST=$SCRATCH
trap 'rm -rf "$SCRATCH"' EXIT
# A trapped signal waits for the running command, which can thus stop its servers before their files go.
trap 'exit 130' HUP INT TERM

say() {
    printf '==> %s\n' "$*"
}

die() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
    exit 1
}

# Runs a command and shows its output only if it fails.
quietly() {
    "$@" >"$SCRATCH/output" 2>&1 || {
        cat "$SCRATCH/output" >&2
        return 1
    }
}

# locked FOLDER COMMAND...: runs the command in a subshell while no other script works in the folder.
locked() (
    mkdir -p "$1" && exec 9>"$1/.lock" && flock 9 && "${@:2}"
)
