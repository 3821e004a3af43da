"""Prints how many tests passed and how many failed in a JUnit report, as pytest and GoogleTest write them."""

import sys
from xml.etree import ElementTree

outcomes = [{child.tag for child in case} for case in ElementTree.parse(sys.argv[1]).iter("testcase")]
passed = sum(not tags & {"failure", "error", "skipped"} for tags in outcomes)
failed = sum(bool(tags & {"failure", "error"}) for tags in outcomes)
print(passed, failed)
