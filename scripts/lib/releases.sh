# shellcheck shell=bash
# The latest release beside this tree, for test/test_updates.py.

# 0.1.0. It is named by its commit, since a clone may have no tags.
RELEASE=634a624bbd6e4b2a307a3bcb2dcd7998af6d9e7f

has_release() {
    git -C "$ROOT" cat-file -e "$RELEASE" 2>/dev/null
}

# build_release FOLDER: installs it in the subfolder `stage`. It runs only a few tests, so it is not optimized.
build_release() {
    [[ ! -e $1/.complete ]] || return 0
    say "building release ${RELEASE:0:7}"
    mkdir -p "$1/source" && git -C "$ROOT" archive "$RELEASE" | tar -x -C "$1/source" &&
        quietly make -j "$JOBS" -C "$1" -f "$1/source/Makefile" DESTDIR="$1/stage" COPT="-O0 -g0" install &&
        touch "$1/.complete"
}

# After prepare_server 15: makes a server with the release in it, and exports its folders as prepare_server does.
prepare_release() {
    local built=$BUILD/release-${RELEASE:0:7} tree=$SCRATCH/release bindir folder
    bindir=$(prefix_of 15)/bin
    local PATH=$bindir:$PATH
    locked "$built" build_release "$built" && mirror_server "$tree" &&
        cp -RT --remove-destination "$built/stage" "$tree" || return
    for folder in bindir pkglibdir sharedir; do
        export "TRICKLE_RELEASE_${folder^^}=$tree$(pg_config "--$folder")"
    done
}
