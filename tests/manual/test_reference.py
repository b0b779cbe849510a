"""The manual against the code, and against itself."""

import re

import click
import pytest

from histvault import settings
from histvault.cli import main, options
from histvault.runtime import metrics
from tests.manual.pages import PAGES, ROOT, blocks, parse, prose

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def explained_in(name):
    """What the page's tables name in their first column, in rows that end with a meaning."""
    lines = prose(ROOT / "docs" / name).splitlines()
    rows = [line[1:-1].split("|") for line in lines if line.startswith("|")]
    return {word for row in rows if row[-1].strip() for word in re.findall(r"\w+", row[0])}


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    for path, _, anchor in (target.partition("#") for target in targets if "://" not in target):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    ("table", "page"),
    [
        (settings.Settings, "configuration.md"),
        (settings.RuleSettings, "configuration.md"),
        (settings.FieldSettings, "payload-fields.md"),
        (settings.TokenSettings, "serving.md"),
        (settings.RunLogSettings, "analytics.md"),
    ],
)
def test_every_setting_has_its_meaning(table, page):
    assert set(table.__struct_fields__) - explained_in(page) == set()


def test_the_metrics_that_are_explained_are_those_that_exist():
    exported = {each._name for each in vars(metrics).values() if hasattr(each, "_name")}
    explained = {name for name in explained_in("metrics.md") if name.startswith("archival_")}
    assert {name.removesuffix("_total") for name in explained} == exported


def test_every_command_and_exit_code_is_explained():
    codes = [str(code) for name, code in vars(options).items() if name.startswith("EXIT_")]
    assert {*codes, *main.list_commands(click.Context(main))} - explained_in("commands.md") == set()


@each_page
def test_every_relative_link_resolves(page):
    for path, anchor in links(page):
        assert path.exists(), path
        assert not anchor or anchor in anchors(path), path


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {readme, *(path for path, _ in links(readme))} == set()


def test_every_command_that_the_manual_shows_parses():
    shell = "".join(block for page in PAGES for block in blocks(page, "sh", "console"))
    shown = re.findall(
        r"(?:^|^\$ |\| )(histvault [a-z].*)", shell.replace("\\\n", ""), re.MULTILINE
    )
    assert shown
    for line in shown:
        parse(line)


def test_every_settings_file_that_the_manual_shows_loads(tmp_path):
    shown = [block for page in PAGES for block in blocks(page, "toml")]
    assert shown
    for text in shown:
        (tmp_path / "shown.toml").write_text(text)
        settings.load_settings(tmp_path / "shown.toml")
