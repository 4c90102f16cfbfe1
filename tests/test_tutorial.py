"""The tutorial, followed step by step, prints what it shows."""

import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[1] / "docs/tutorial.md"
RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")


def pattern_of(shown):
    """Returns a pattern for the lines as shown, in which ... stands for any lines and a run's id for any."""
    lines = RUN_ID.sub("RUN", shown).splitlines()
    return "".join(r"(.*\n)*?" if line == "..." else re.escape(line) + r"\n" for line in lines)


def edited(text, diff):
    old, new = (
        "".join(line[1:] for line in diff.splitlines(True) if line[0] in kept) for kept in (" -", " +")
    )
    assert text.count(old) == 1
    return text.replace(old, new)


@pytest.mark.slow
def test_each_command_prints_what_the_tutorial_shows(project):
    model, commands = project.path / "model.py", 0
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", PAGE.read_text(), re.M | re.S):
        if language == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
                printed = project.run("bash", "-c", command, code=int("\nFAILED" in shown)).out
                assert re.fullmatch(pattern_of(shown), RUN_ID.sub("RUN", printed)), f"{command}\n{printed}"
                commands += 1
        else:
            model.write_text(block if language == "python" else edited(model.read_text(), block))
    assert commands == 6
