"""Runs the manual's Python, and keeps its list of settings whole."""

import re
import shlex
from pathlib import Path

import pytest

from rllib_ordinal.agent.settings import SETTINGS
from rllib_ordinal.cli.main import main

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["extending", "quantiles", "risk", "deploy"])
def test_the_code_on_a_page_runs_and_its_assertions_hold(page, cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.S))
    assert "assert " in code
    exec(compile(code, f"{page}.md", "exec"), {"__name__": "__main__"})


def test_the_tutorial_can_be_followed(cluster, importable, capsys):
    text = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    program = {"__name__": "__main__"}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.S):
        if file := re.match(r"# (\S+)\n", block):
            Path(file[1]).write_text(block)
        elif language == "sh":
            assert main(shlex.split(block)[1:]) == 0, block
        elif language == "python":
            exec(compile(block, "tutorial.md", "exec"), program)
    assert "The asked quantile is met: 'on time'" in capsys.readouterr().out
    assert Path("report/2-episode-tiers.png").exists() and program["result"]["episodes"] == 1000


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
    defaults = [settings.defaults() for settings in SETTINGS.values()]
    keys = {key for each in defaults for key in (*each, *each.get("model_config", ()))}
    assert {key for key in keys if not re.search(rf"[`.]{key}[`.]", page)} == set()


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
