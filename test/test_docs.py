"""The manual names the tests that hold its guarantees."""

import re

from support import ROOT


def test_every_test_that_the_manual_names_exists():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/guarantees.md").read_text("utf-8")))
    defined = {name for file in ROOT.glob("test/test_*.py") for name in re.findall(r"def (\w+)", file.read_text())}
    assert named and named - defined == set()
