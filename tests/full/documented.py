"""The permissions as the manual gives them, so that they are what gets tested."""

from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs/permissions.md").read_text()


def block_under(heading):
    return PAGE.split(f"# {heading}\n")[1].split("```")[1].partition("\n")[2]
