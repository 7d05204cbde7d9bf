"""A real Prometheus with the shipped configuration and rules, and what is wrong with a query."""

import json
import re
import shutil
import subprocess
import time
from contextlib import contextmanager
from urllib.parse import urlencode

import yaml

from tests.support.services import ROOT, free_address, get

SHIPPED = ROOT / "docker/monitoring"
BIN = ROOT / "build/prometheus/usr/bin"
DASHBOARD = json.loads((SHIPPED / "dashboard.json").read_text())
[GROUP] = yaml.safe_load((SHIPPED / "alerts.yaml").read_text())["groups"]
ALERTS = {rule["alert"]: rule for rule in GROUP["rules"]}

_SCRAPE_SECONDS = 1  # and so its timeout
_SELECTOR = re.compile(r"\b(up\b|(?:mmhandoff|process)_\w+)(?:\{([^}]*)\})?")
_MATCHER = re.compile(r'(\w+)=~?"([^"]*)"')
_LABEL_LIST = re.compile(r"\b(?:by|on|group_left) \(([^)]*)\)")


def until(condition, seconds=60):
    """The bound is there to end a hang."""
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.1)


class Prometheus:
    def __init__(self, address, num_targets):
        self._address = address
        self._num_targets = num_targets

    def api(self, path, **arguments):
        status, text = get(self._address, f"/api/v1/{path}?{urlencode(arguments)}")
        assert status == 200, text
        return json.loads(text)["data"]

    def is_ready(self):
        try:
            return get(self._address, "/-/ready")[0] == 200
        except ConnectionError:
            return False

    def query(self, expression, at=None):
        """Pairs of labels and a value. Grafana's variables are given as it would give them."""
        expression = expression.replace("$__rate_interval", "5m").replace("$job", ".+")
        found = self.api("query", query=expression, time=at or time.time())["result"]
        return [(each["metric"], float(each["value"][1])) for each in found]

    def scraped_again(self):
        """A moment by which every target has been scraped since this call, and none was down."""
        since, moments = time.time(), []

        def is_fresh():
            moments.append(time.time() - _SCRAPE_SECONDS)  # no scrape from before is still running
            fresh = f"count(timestamp(mmhandoff_build_info) > {since}) == {self._num_targets}"
            return self.query(fresh, moments[-1])

        until(is_fresh)
        return moments[-1]

    def raised(self):
        return {alert["labels"]["alertname"] for alert in self.api("alerts")["alerts"]}

    def unknown_names(self, expression, legend, at):
        """A query can give data, or rightly none, in spite of a name that matches nothing."""
        unknown, labels = [], set()
        for name, matchers in _SELECTOR.findall(expression):
            if not (series := [each for each, _ in self.query(name, at)]):
                unknown.append(name)
                continue
            labels.update(*series)
            for label, values in _MATCHER.findall(matchers):
                known = {each[label] for each in series if label in each}
                if not known:
                    unknown.append(label)
                elif values != "$job":
                    unknown += [value for value in values.split("|") if value not in known]
        named = re.findall(r"\w+", " ".join(_LABEL_LIST.findall(expression)))
        named += re.findall(r"\{\{ ?(?:\$labels\.)?(\w+) ?\}\}", legend)
        return unknown or [label for label in named if label not in labels]


@contextmanager
def running(folder, targets):
    """`targets` are lists of addresses, by role."""
    config = yaml.safe_load((SHIPPED / "prometheus.yaml").read_text())
    config["global"] = dict.fromkeys(config["global"], f"{_SCRAPE_SECONDS}s")
    for job in config["scrape_configs"]:
        job["static_configs"] = [{"targets": targets[job["job_name"].removeprefix("mmhandoff-")]}]
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    shutil.copy(SHIPPED / "alerts.yaml", folder)
    flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data", "--log.level=warn"]
    flags.append(f"--web.listen-address={(address := free_address())}")
    with subprocess.Popen([BIN / "prometheus", *flags], cwd=folder) as process:
        try:
            prometheus = Prometheus(address, sum(map(len, targets.values())))
            until(prometheus.is_ready)
            yield prometheus
        finally:
            process.kill()
