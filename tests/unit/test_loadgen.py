from collections import Counter

import pytest

from hostler.loadgen import workloads
from hostler.loadgen.spread import Spread, spread
from hostler.proto.problems import UserError

DAY_S = 86400
FACEBOOK = workloads.load("facebook").services


def test_each_service_retrains_at_its_cadence():
    counts = Counter(arrival.name for arrival in workloads.generate(FACEBOOK, 1, 28 * DAY_S))
    expected = {
        "news-feed": 28,
        "facer": 1344,
        "lumos": 1,
        "search": 672,
        "translation": 4,
        "sigma": 112,
        "speech": 4,
    }
    assert counts == {name: pytest.approx(count, rel=0.02, abs=1) for name, count in expected.items()}


@pytest.mark.parametrize("seed", range(10))
def test_a_short_run_has_the_whole_mix_in_time_order(seed):
    arrivals = workloads.generate(FACEBOOK, seed, DAY_S, jobs=16)
    assert (len(arrivals), {arrival.name for arrival in arrivals}) == (16, set(FACEBOOK))
    assert arrivals == sorted(arrivals, key=lambda arrival: arrival.at_s)


def test_one_seed_gives_one_workload():
    assert workloads.generate(FACEBOOK, 1, DAY_S) == workloads.generate(FACEBOOK, 1, DAY_S)
    assert workloads.generate(FACEBOOK, 1, DAY_S) != workloads.generate(FACEBOOK, 2, DAY_S)


def test_a_run_is_bounded():
    with pytest.raises(UserError, match="limit of 100,000 jobs"):
        workloads.generate(FACEBOOK, 1, 3650 * DAY_S)


def test_percentiles():
    assert spread(range(200, 0, -1)) == Spread(mean=100.5, p50=100, p99=198, max=200)
