# shellcheck shell=bash
# Builds the extension for one PostgreSQL version, and installs it where no server of the machine's own will see it.

# Root's home is closed to the user that its servers run as.
if ((EUID == 0)); then
    CACHE=${TRICKLE_CACHE:-/var/cache/trickle}
else
    CACHE=${TRICKLE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/trickle}
fi

# The server's headers need this sysroot, and its compiler flags this compiler.
CONDA_PACKAGES=(gcc_linux-64 gxx_linux-64 sysroot_linux-64=2.17 libboost-headers xxhash libsqlite libmicrohttpd)
export TRICKLE_OPENSEARCH=$CACHE/opensearch-3

# Debian has 15; the others come from conda-forge.
prefix_of() {
    if [[ $1 == 15 ]]; then
        echo /usr/lib/postgresql/15
    else
        echo "$CACHE/pg$1-$(cksum <<<"postgresql=$1 ${CONDA_PACKAGES[*]}" | cut -d ' ' -f 1)"
    fi
}

is_in_conda() {
    [[ -e $1/.complete ]] || command -v micromamba >/dev/null
}

version_is_available() {
    [[ $1 == 15 ]] || is_in_conda "$(prefix_of "$1")"
}

# install_from_conda FOLDER PACKAGE...
install_from_conda() {
    [[ ! -e $1/.complete ]] || return 0
    say "installing $2 from conda-forge in $1"
    rm -rf "$1"
    quietly micromamba create -y -r "$CACHE/micromamba" -p "$1" --override-channels -c conda-forge "${@:2}" &&
        touch "$1/.complete"
}

# lend_to_conda PREFIX: Debian's copies of two small C libraries that conda-forge lacks, and of one that is only headers.
lend_to_conda() {
    ln -sft "$1/include" /usr/include/{wslay,cjose,rapidjson} && ln -sft "$1/lib" /usr/lib/*/lib{wslay,cjose}.so*
}

remove_extension() {
    find "$@" ! -type d \( -name 'trickle.*' -o -name 'trickle--*' -o -name 'trickle_*' \) -delete
}

# Mirrors the server in a folder of links. Its programs find libraries and extensions relative to their own real path,
# so those that look for them are copied.
mirror_server() {
    local tree=$1 bindir folder
    bindir=$(pg_config --bindir)
    for folder in "$bindir" "$(pg_config --pkglibdir)" "$(pg_config --sharedir)"; do
        mkdir -p "$tree$folder" && cp -RsT "$folder" "$tree$folder" || return
    done
    remove_extension "$tree"
    cp --remove-destination "$bindir"/{postgres,initdb,pg_ctl} "$tree$bindir"
}

build_into() {
    local folder=$1 tree=$2
    rm -rf "$folder/stage"
    # Debugging information takes a quarter of the time, and CI has no debugger.
    [[ ${CI:-} != true ]] || local -x COPT="${COPT:-} -g0"
    make -s -j "$JOBS" -C "$folder" -f "$ROOT/Makefile" PG_CONFIG=pg_config all &&
        make -s -C "$folder" -f "$ROOT/Makefile" PG_CONFIG=pg_config DESTDIR="$folder/stage" install &&
        cp -RT --remove-destination "$folder/stage" "$tree"
}

# prepare_server VERSION: builds and installs the extension, and exports the folders that test/support runs it from.
prepare_server() {
    local version=$1 tree=$SCRATCH/pg$1 prefix turn
    prefix=$(prefix_of "$version")
    version_is_available "$version" || die "PostgreSQL $version comes from conda-forge, which needs micromamba"
    [[ $version == 15 ]] ||
        locked "$CACHE" install_from_conda "$prefix" "postgresql=$version" "${CONDA_PACKAGES[@]}" || return
    [[ $version == 15 ]] || lend_to_conda "$prefix" || return

    TRICKLE_BINDIR=$prefix/bin
    local PATH=$TRICKLE_BINDIR:$PATH
    # conda-forge's programs ignore their own path when moved. 18 has settings that say where extensions are. For 16 and
    # 17 the extension goes into the cached server itself, which one script has to itself until it ends.
    case $version in
    15)
        [[ -d $tree ]] || mirror_server "$tree" || return
        TRICKLE_BINDIR=$tree$TRICKLE_BINDIR
        ;;
    16 | 17)
        tree=/
        exec {turn}>"$prefix/.lock" && flock "$turn" || return
        remove_extension "$(pg_config --pkglibdir)" "$(pg_config --sharedir)"
        ;;
    esac
    TRICKLE_PKGLIBDIR=${tree%/}$(pg_config --pkglibdir)
    TRICKLE_SHAREDIR=${tree%/}$(pg_config --sharedir)
    export TRICKLE_BINDIR TRICKLE_PKGLIBDIR TRICKLE_SHAREDIR

    say "building for $(pg_config --version)"
    # pgTAP is plain SQL, so Debian's copy serves every version.
    locked "$BUILD/pg$version" build_into "$BUILD/pg$version" "$tree" &&
        find /usr/share/postgresql/15/extension -name 'pgtap*' -exec ln -sft "$TRICKLE_SHAREDIR/extension" {} +
}

# After prepare_server: exports the destinations that it has built and that have a server to run against. The compiler
# from conda-forge does not see Debian's libraries, which leaves postgres; the others use nothing of PostgreSQL's.
prepare_destinations() {
    local module
    export TRICKLE_DESTINATIONS=""
    for module in "$TRICKLE_PKGLIBDIR"/trickle_{postgres,redis,nats,opensearch,webhook,kafka}.so; do
        [[ -e $module ]] || continue
        if [[ $module == *_opensearch.so ]]; then
            is_in_conda "$TRICKLE_OPENSEARCH" || continue
            locked "$CACHE" install_from_conda "$TRICKLE_OPENSEARCH" opensearch=3 || return
        fi
        [[ $module != *_webhook.so ]] || require_webhook_verifier "$CACHE/standardwebhooks" || return
        TRICKLE_DESTINATIONS+=" $(basename "${module##*_}" .so)"
    done
}

# After prepare_server 18, which is what conda-forge builds it for.
prepare_pgvector() {
    locked "$CACHE" install_from_conda "$CACHE/pgvector-0.8.1" pgvector=0.8.1 --no-deps &&
        ln -sf "$CACHE/pgvector-0.8.1/lib/vector.so" "$TRICKLE_PKGLIBDIR" &&
        ln -sf "$CACHE/pgvector-0.8.1/share/extension"/vector* "$TRICKLE_SHAREDIR/extension"
}

# prepare_old_server VERSION: the same, for the server that an upgrade starts from. Call prepare_server afterwards.
prepare_old_server() {
    prepare_server "$1" || return
    export TRICKLE_OLD_BINDIR=$TRICKLE_BINDIR TRICKLE_OLD_PKGLIBDIR=$TRICKLE_PKGLIBDIR
    export TRICKLE_OLD_SHAREDIR=$TRICKLE_SHAREDIR
}
