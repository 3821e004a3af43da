# shellcheck shell=bash
# Two releases of the extension side by side, for test/test_updates.py.

# The git revision of the release before this one. Empty if there is none.
earlier_release() {
    git -C "$ROOT" tag --list 'v[0-9]*' --sort=-version:refname 2>/dev/null |
        grep -Fvx -m 1 "v$("$ROOT/scripts/make-variable" EXTVERSION)" || true
}

# stage FOLDER SOURCE [VARIABLE=VALUE...]: builds in the folder, and installs in its subfolder `stage`.
stage() {
    mkdir -p "$1" && quietly make -j "$JOBS" -C "$1" -f "$2/Makefile" DESTDIR="$1/stage" COPT=-g0 "${@:3}" install
}

stage_revision() {
    mkdir "$SCRATCH/revision" && git -C "$ROOT" archive "$2" | tar -x -C "$SCRATCH/revision" &&
        stage "$1" "$SCRATCH/revision"
}

# A made-up release: this one under another version, with what test/rehearsal.sql adds.
stage_rehearsal() {
    local scripts version
    scripts=$1/stage$(pg_config --sharedir)/extension version=$("$ROOT/scripts/make-variable" EXTVERSION)
    # Only this object knows the version.
    mkdir -p "$1" && cp -a "$BUILD/pg15/src" "$1" && rm "$1/src/pg.o" && stage "$1" "$ROOT" EXTVERSION=next &&
        sed -i "s/^default_version.*/default_version = 'next'/" "$scripts/trickle.control" &&
        tee -a "$scripts/trickle--next.sql" <"$ROOT/test/rehearsal.sql" >"$scripts/trickle--$version--next.sql"
}

# export_release NAME STAGE: makes a server with that in it, and exports its folders as prepare_server does.
export_release() {
    local tree=$SCRATCH/${1,,} folder
    mirror_server "$tree" && cp -RT --remove-destination "$2" "$tree" || return
    for folder in bindir pkglibdir sharedir; do
        export "TRICKLE_$1_${folder^^}=$tree$(pg_config "--$folder")"
    done
}

# After prepare_server 15.
prepare_releases() {
    local earlier=${TRICKLE_EARLIER_RELEASE:-$(earlier_release)} other=$SCRATCH/release bindir
    bindir=$(prefix_of 15)/bin
    local PATH=$bindir:$PATH
    if [[ -n $earlier ]]; then
        say "building $earlier"
        stage_revision "$other" "$earlier" && export_release EARLIER "$other/stage" &&
            export_release LATER "$BUILD/pg15/stage"
    else
        stage_rehearsal "$other" && export_release EARLIER "$BUILD/pg15/stage" && export_release LATER "$other/stage"
    fi
}
