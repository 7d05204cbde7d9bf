"""Each alert fires on its condition, once that has lasted, and no other alert fires with it."""

import subprocess

import pytest
import yaml

from tests.monitoring.prometheus import ALERTS, BIN, SHIPPED

OURS = {"job": "j", "instance": "i"}


def series(name, values, **labels):
    written = ", ".join(f'{label}="{value}"' for label, value in (OURS | labels).items())
    return {f"{name}{{{written}}}": values}


def rising(name, per_minute, **labels):
    return series(f"mmhandoff_{name}", f"0+{per_minute}x40", **labels)


def calls(code, per_minute, method="Encode"):
    return rising("calls_total", per_minute, method=method, code=code)


def first_tokens(percent_slow):
    name, fast = "time_to_first_token_seconds_bucket", 100 - percent_slow
    return (
        rising(name, fast, le="10.0") | rising(name, 100, le="15.0") | rising(name, 100, le="+Inf")
    )


# Just short of every threshold, among faults that are not ours.
HEALTHY = (
    series("up", "1x40")
    | series("up", "0x40", job="someone-else")
    | series("mmhandoff_build_info", "1x40", role="serve")
    | calls("OK", 52)
    | calls("INTERNAL", 4)
    | calls("RESOURCE_EXHAUSTED", 4)
    | calls("INVALID_ARGUMENT", 20)
    | calls("CANCELLED", 20)
    | calls("UNAVAILABLE", 50, method="health")
    | rising("refusals_total", 0, rule="model.mismatch")
    | rising("refusals_total", 20, rule="request.invalid")
    | rising("tower_busy_seconds_total", 51)
    | rising("tower_batch_size_count", 100)
    | rising("tower_busy_seconds_total", 0, job="idle")
    | rising("tower_batch_size_count", 0, job="idle")
    | first_tokens(4)
)
# What differs from that, the last minute at which it is quiet, and the alert's labels and summary.
FAULTS = {
    "MmhandoffDown": (
        series("up", "1 0x39") | series("mmhandoff_build_info", "1 stale", role="serve"),
        5,
        OURS,
        "i of j cannot be scraped.",
    ),
    "MmhandoffRequestsFailing": (
        calls("OK", 50) | calls("UNAVAILABLE", 2),
        5,
        {"job": "j", "method": "Encode"},
        "6% of Encode calls to j fail.",
    ),
    "MmhandoffModelMismatch": (
        rising("refusals_total", 1, rule="model.mismatch"),
        1,
        {"job": "j"},
        "j is given handoffs from an encoder with another model or dtype.",
    ),
    "MmhandoffTowerStuck": (
        rising("tower_busy_seconds_total", 60, instance="hung")
        | rising("tower_batch_size_count", 0, instance="hung")
        | rising("tower_busy_seconds_total", 30),
        5,
        {"job": "j", "instance": "hung"},
        "The vision tower of hung has been in one batch for over 5 minutes.",
    ),
    "MmhandoffOverloaded": (
        calls("OK", 50) | calls("RESOURCE_EXHAUSTED", 6),
        10,
        {"job": "j", "method": "Encode"},
        "j turns away 6% of Encode calls.",
    ),
    "MmhandoffTowersSaturated": (
        rising("tower_busy_seconds_total", 57),
        19,
        {"job": "j"},
        "The vision towers of j are 95% busy.",
    ),
    "MmhandoffSlowFirstToken": (
        first_tokens(6),
        10,
        {"job": "j", "role": "serve"},
        "In serve of j, 5% of first tokens take over 10 s.",
    ),
}


def promtool(*arguments):
    done = subprocess.run([BIN / "promtool", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def expect(folder, inputs, firing_by_minute):
    cases = [
        {"eval_time": f"{minute}m", "alertname": name, "exp_alerts": firing.get(name, [])}
        for minute, firing in firing_by_minute.items()
        for name in ALERTS
    ]
    given = [{"series": name, "values": values} for name, values in inputs.items()]
    test = {"interval": "1m", "input_series": given, "alert_rule_test": cases}
    suite = {"rule_files": [str(SHIPPED / "alerts.yaml")], "tests": [test]}
    (file := folder / "suite.yaml").write_text(yaml.safe_dump(suite))
    promtool("test", "rules", file)


def test_the_configuration_and_its_rules_are_valid():
    promtool("check", "config", SHIPPED / "prometheus.yaml")


def test_nothing_fires_short_of_the_thresholds(tmp_path):
    expect(tmp_path, HEALTHY, {minute: {} for minute in range(0, 40, 3)})


@pytest.mark.parametrize("name", ALERTS)
def test_a_fault_fires_its_own_alert_once_it_has_lasted(tmp_path, name):
    fault, quiet_until, labels, summary = FAULTS[name]
    alert = {"exp_labels": labels | ALERTS[name]["labels"], "exp_annotations": {"summary": summary}}
    firing = {name: [alert]}
    expect(tmp_path, HEALTHY | fault, {quiet_until: {}, quiet_until + 1: firing, 35: firing})
