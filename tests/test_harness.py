from tests.harness import guard_lines


def test_the_guards_lines_are_told_from_a_path_through_its_clone():
    ours = ["ddp-guard: a stall", "/lightning-ddp-guard/a.py:1: GuardWarning: [ddp-guard:code] x", "ddp-guard cannot"]
    others = ["/src/lightning-ddp-guard/.nox/a.py:21: deprecated", "/src/ddp-guard/a.py:21: deprecated"]
    assert guard_lines("\n".join(others + ours)) == ours
