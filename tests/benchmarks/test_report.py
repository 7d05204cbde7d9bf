import pytest

from tests.benchmarks import report


def run(zmq, network=200):
    times = {"network": network, "zmq": zmq, "zmq_x8": 2736, "raw_tcp": 200, "raw_tcp_x8": 1600}
    return {"median_ms": times}


def test_a_slow_baseline_is_flagged_and_cannot_meet_a_target(capsys):
    results = report.summarise([run(822)])
    assert results["strays"] == [{"zmq": pytest.approx(822 / 342)}]
    assert results["targets"][0]["ratios"] == [200 / 342]
    assert results["trusted_ms"]["zmq"] == 342
    report.show(results)
    printed = capsys.readouterr().out
    assert "STRAYED: in run 1, zmq took 2.40 times" in printed
    assert printed.count("MISSED") == 1


def test_figures_are_medians_and_ratios_stay_within_their_run():
    results = report.summarise([run(330, 165), run(400, 300), run(300, 180)])
    assert (results["median_ms"]["network"], results["median_ms"]["zmq"]) == (180, 330)
    assert results["targets"][0]["ratios"] == [0.5, 0.75, 0.6]
    assert results["strays"] == [{}] * 3
