"""Checks that a folder of src/ includes only itself and the layers before it, and src/core no server header.

Usage: check_layers.py SRC SERVER_INCLUDE_FOLDER LAYER...
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)')
# These are modules of their own, which know trickle only by include/.
DESTINATIONS = "destinations"


def problems(file: Path, src: Path, server: Path, layers: list[str]) -> Iterator[str]:
    layer = file.relative_to(src).parts[0]
    if layer not in [*layers, DESTINATIONS]:
        yield f'{file}: folder "{layer}" is not in the Makefile\'s LAYERS'
        return
    allowed = [layer] if layer == DESTINATIONS else layers[: layers.index(layer) + 1]
    for number, line in enumerate(file.read_text("utf-8").splitlines(), start=1):
        if not (match := INCLUDE.match(line)):
            continue
        name = match[1]
        header = next((path.resolve() for path in (file.parent / name, src / name) if path.is_file()), None)
        if header is None:
            if layer == "core" and (server / name).is_file():
                yield f"{file}:{number}: core includes the server's header {name}"
        elif header.is_relative_to(src) and header.relative_to(src).parts[0] not in allowed:
            yield f"{file}:{number}: {layer} includes {name}, which is not in an earlier layer"


def main() -> int:
    src, server, layers = Path(sys.argv[1]).resolve(), Path(sys.argv[2]), sys.argv[3:]
    files = sorted(file for file in src.glob("*/**/*") if file.suffix in (".cpp", ".h", ".hpp"))
    found = [problem for file in files for problem in problems(file, src, server, layers)]
    for problem in found:
        print(problem)
    return 1 if found else 0


sys.exit(main())
