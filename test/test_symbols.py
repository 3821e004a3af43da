"""Every extension in a server shares one namespace of symbols, so ours exports only its C entry points."""

import re
import subprocess

# The standard library forces default visibility on its templates, whatever the compiler is told.
STANDARD_LIBRARY = re.compile(r"_Z(T[ISV]|GV)?Z?(N[KRO]*)?(S[tabsiod]|9__gnu_cxx)|_Z(nw|na|dl|da)")


def test_library_exports_no_cpp_symbol_of_ours(cluster):
    command = ["nm", "-D", "--defined-only", "--just-symbols", cluster.pkglibdir / "trickle.so"]
    symbols = subprocess.check_output(command, text=True).split()

    assert "Pg_magic_func" in symbols
    assert [name for name in symbols if name.startswith(("_Z", "XXH")) and not STANDARD_LIBRARY.match(name)] == []
