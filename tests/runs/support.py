"""Commands in this process, and run files."""

import contextlib
import io
import json
import sys

import tomli_w

from p2pd.cli.main import app

SCRIPT = ("--script", f"{sys.executable} -m tests.scripted_learner --home .")


def command(home, *words):
    """What it prints. A failure is raised."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        app([*map(str, words), "--home", str(home)], standalone_mode=False)
    return out.getvalue()


def runs(home):
    return json.loads(command(home, "runs", "--json"))


def run_file(folder, name, **tables):
    file = folder / f"{name}.toml"
    file.write_text(tomli_w.dumps({"name": name, "rounds": {"window": "0.2s", "count": 2}} | tables))
    return file


def finished(node, number):
    return node.wait(lambda s: (s["run_number"], s["state"]) == (number, "finished"), f"run {number}'s end")


def warned(node, words):
    return node.wait(lambda status: any(words in each for each in status["warnings"]), words)
