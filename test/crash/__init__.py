"""The parts of test_crashes.py."""
