"""What the packages rely on. `make check-install` builds and installs them."""

import json
import re
import subprocess

from support import ROOT


def test_every_file_names_the_same_version(session):
    version = session.value("SELECT extversion FROM pg_extension WHERE extname = 'trickle'")
    meta = json.loads((ROOT / "META.json").read_text())
    assert meta["version"] == meta["provides"]["trickle"]["version"] == version
    assert (ROOT / meta["provides"]["trickle"]["file"]).exists()
    assert (ROOT / "debian/changelog").read_text().startswith(f"trickle ({version})")


def test_the_core_links_no_connectors_library(cluster):
    headers = subprocess.check_output(["readelf", "--dynamic", cluster.pkglibdir / "trickle.so"], text=True)
    needed = set(re.findall(r"NEEDED.*\[(lib.*?)\.so", headers))
    assert "libc" in needed and needed <= {"libc", "libm", "libstdc++", "libgcc_s"}


def test_every_add_on_has_a_debian_package():
    add_ons = subprocess.check_output([ROOT / "scripts/make-variable", "ALL_ADDONS"], text=True).split()
    assert re.findall(r"^Package: .*-trickle-(\w+)", (ROOT / "debian/control.in").read_text(), re.M) == add_ons
