# shellcheck shell=bash
# Builds the extension for one PostgreSQL version and installs it in the scratch folder, never in the server's own.

# Root's home is closed to the user that its servers run as.
if ((EUID == 0)); then
    CACHE=${TRICKLE_CACHE:-/var/cache/trickle}
else
    CACHE=${TRICKLE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/trickle}
fi

# The server's headers need this sysroot, and its compiler flags this compiler.
CONDA_PACKAGES=(postgresql=18 gcc_linux-64 gxx_linux-64 sysroot_linux-64=2.17 libboost-headers xxhash libsqlite
    libmicrohttpd)
CONDA_PREFIX_18=$CACHE/pg18-$(cksum <<<"${CONDA_PACKAGES[*]}" | cut -d ' ' -f 1)
export TRICKLE_OPENSEARCH=$CACHE/opensearch-3

bindir_of() {
    case $1 in
    15) echo /usr/lib/postgresql/15/bin ;;
    18) echo "$CONDA_PREFIX_18/bin" ;;
    esac
}

is_in_conda() {
    [[ -e $1/.complete ]] || command -v micromamba >/dev/null
}

version_is_available() {
    [[ $1 == 15 ]] || is_in_conda "$CONDA_PREFIX_18"
}

# install_from_conda FOLDER PACKAGE...
install_from_conda() {
    [[ ! -e $1/.complete ]] || return 0
    say "installing $2 from conda-forge in $1"
    rm -rf "$1"
    quietly micromamba create -y -r "$CACHE/micromamba" -p "$1" --override-channels -c conda-forge "${@:2}" &&
        touch "$1/.complete"
}

# Mirrors the server in a folder of links. Its programs find libraries and extensions relative to their own real path,
# so those that look for them are copied.
mirror_server() {
    local tree=$1 bindir folder
    bindir=$(pg_config --bindir)
    for folder in "$bindir" "$(pg_config --pkglibdir)" "$(pg_config --sharedir)"; do
        mkdir -p "$tree$folder" && cp -RsT "$folder" "$tree$folder" || return
    done
    find "$tree" -type l \( -name 'trickle.*' -o -name 'trickle--*' -o -name 'trickle_*' \) -delete
    cp --remove-destination "$bindir"/{postgres,initdb,pg_ctl} "$tree$bindir"
}

build_into() {
    local folder=$1 tree=$2
    rm -rf "$folder/stage"
    # Debugging information takes a quarter of the time, and CI has no debugger.
    [[ ${CI:-} != true ]] || local -x COPT=-g0
    make -s -j "$JOBS" -C "$folder" -f "$ROOT/Makefile" PG_CONFIG=pg_config all &&
        make -s -C "$folder" -f "$ROOT/Makefile" PG_CONFIG=pg_config DESTDIR="$folder/stage" install &&
        cp -RT --remove-destination "$folder/stage" "$tree"
}

# prepare_server VERSION: builds and installs the extension, and exports the folders that test/support runs it from.
prepare_server() {
    local version=$1 tree=$SCRATCH/pg$1
    version_is_available "$version" || die "PostgreSQL $version comes from conda-forge, which needs micromamba"
    [[ $version == 15 ]] || locked "$CACHE" install_from_conda "$CONDA_PREFIX_18" "${CONDA_PACKAGES[@]}" || return

    TRICKLE_BINDIR=$(bindir_of "$version")
    local PATH=$TRICKLE_BINDIR:$PATH
    TRICKLE_PKGLIBDIR=$tree$(pg_config --pkglibdir)
    TRICKLE_SHAREDIR=$tree$(pg_config --sharedir)
    export TRICKLE_BINDIR TRICKLE_PKGLIBDIR TRICKLE_SHAREDIR

    # conda-forge's programs ignore their own path when moved, but 18 has settings that say where extensions are.
    if [[ $version == 15 ]]; then
        [[ -d $tree ]] || mirror_server "$tree" || return
        TRICKLE_BINDIR=$tree$TRICKLE_BINDIR
    fi

    say "building for $(pg_config --version)"
    # pgTAP is plain SQL, so Debian's copy serves every version.
    locked "$BUILD/pg$version" build_into "$BUILD/pg$version" "$tree" &&
        find /usr/share/postgresql/15/extension -name 'pgtap*' -exec ln -sft "$TRICKLE_SHAREDIR/extension" {} +
}

# After prepare_server: exports the destinations that it has built and that have a server to run against. The compiler
# for 18 does not see Debian's libraries, which leaves postgres; the others use nothing of PostgreSQL's.
prepare_destinations() {
    local module
    export TRICKLE_DESTINATIONS=""
    for module in "$TRICKLE_PKGLIBDIR"/trickle_{postgres,redis,nats,opensearch}.so; do
        [[ -e $module ]] || continue
        if [[ $module == *_opensearch.so ]]; then
            is_in_conda "$TRICKLE_OPENSEARCH" || continue
            locked "$CACHE" install_from_conda "$TRICKLE_OPENSEARCH" opensearch=3 || return
        fi
        TRICKLE_DESTINATIONS+=" $(basename "${module##*_}" .so)"
    done
}

# prepare_old_server VERSION: the same, for the server that an upgrade starts from. Call prepare_server afterwards.
prepare_old_server() {
    prepare_server "$1" || return
    export TRICKLE_OLD_BINDIR=$TRICKLE_BINDIR TRICKLE_OLD_PKGLIBDIR=$TRICKLE_PKGLIBDIR
    export TRICKLE_OLD_SHAREDIR=$TRICKLE_SHAREDIR
}
