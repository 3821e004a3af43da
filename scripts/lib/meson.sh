# shellcheck shell=bash
# Checks that meson.build and the Makefile make the same extension.

# describe_install FOLDER: its files, the checksums of all but the library, and the library's C symbols.
describe_install() (
    cd "$1" || exit
    find . -type f \( -name '*.so' -print -o -exec cksum {} + \) | sort
    find . -name '*.so' | sort | xargs nm -D --defined-only --just-symbols | grep -v '^_Z'
)

meson_matches_make() {
    local folder=$BUILD/meson/build reconfigure=()
    PATH=$(prefix_of 15)/bin:$PATH
    # Sources are found by wildcard when meson configures, so it has to configure every time.
    [[ ! -e $folder/build.ninja ]] || reconfigure=(--reconfigure)
    # What it builds is not run, so it is not optimized. Unlike make, it compiles each file alone.
    quietly meson setup "${reconfigure[@]}" -Doptimization=0 -Ddebug=false "$folder" "$ROOT" &&
        quietly meson compile -C "$folder" -j "$JOBS" &&
        quietly meson install -C "$folder" --destdir "$SCRATCH/meson" &&
        diff <(for list in SOURCES ALL_ADDON_SOURCES; do "$ROOT/scripts/make-variable" $list; done |
            tr ' ' '\n' | sort) \
            <(cd "$folder" && sed -n 's/^ *"file": "\([^"]*\)".*/\1/p' compile_commands.json | grep '[.]cpp$' |
                xargs realpath | sort -u) &&
        diff <(locked "$BUILD/pg15" describe_install "$BUILD/pg15/stage") <(describe_install "$SCRATCH/meson")
}
