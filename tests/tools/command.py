"""The command in this process, which saves each test the start of an interpreter."""

import json
from dataclasses import dataclass

from typer.testing import CliRunner

from mmhandoff.cli.main import app


@dataclass
class Done:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda name: 1 / 0)

    @property
    def words(self):
        """All the output, however it was wrapped."""
        return " ".join(f"{self.out} {self.err}".split())


def mmhandoff(*words, stdin=None, columns=80):
    done = CliRunner().invoke(
        app, list(map(str, words)), stdin, {"COLUMNS": str(columns)}, catch_exceptions=False
    )
    return Done(done.exit_code, done.stdout, done.stderr)


def addresses(services):
    return [f"--{name}={address}" for name, address in services.items()]
