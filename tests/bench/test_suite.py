import copy
import importlib.metadata
import itertools
import json
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest

import nnlab
from nnlab.bench import Case, suite, timing, workloads
from nnlab.bench.cases import default_cases
from nnlab.cli import main
from nnlab.compilation import cache
from nnlab.studies import library

SMALL = {"width": 8, "batch": 4, "depth": 1}
CASES = [
    *(Case(work=work, **SMALL) for work in ("forward", "backprop", "autodiff", "step", "fit")),
    *(Case(work=work, **SMALL) for work in ("scan", "norms")),
    *(Case(model, length=3, **SMALL) for model in ("transformer", "lstm")),
    Case("attention", length=130, **SMALL),  # which is long enough for a loop over blocks
    Case("resnet", width=2, depth=1, batch=4),
    Case(mode="eager", **SMALL),
    Case("autoencoder", "fit", "vmap", members=2, sweep="members", **SMALL),
    Case("conv", mode="vmap", members=3, sweep="members", **SMALL),
    Case(precision="bfloat16", **SMALL),
    Case("pca", "fit", **SMALL),
    Case(width=1 << 20),
]


@pytest.fixture(scope="module")
def results():
    resnet = nnlab.bench.cases._resnet(2, 1)
    one_block = nnlab.Network([*resnet.layers[:5], *resnet.layers[-2:]], resnet.input_shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nnlab.bench.cases, "_resnet", lambda *_: one_block)  # quicker to compile
        patch.setattr(timing, "memory_limit", lambda: 1 << 24)  # which keeps the ceilings small
        return json.loads(json.dumps(nnlab.bench.run(quick=True, cases=CASES), allow_nan=False))


def test_rows_are_measured_and_checked(results, tmp_path, capsys):
    *timed, too_large = results["rows"]
    assert (too_large["status"], too_large["seconds"]) == ("out of memory", None)
    for row in timed:
        assert row["status"] == "ok"
        assert row["seconds"] > 0
        if row["work"] == "forward" or row["model"] == "pca":
            assert row["gradient_error"] is None
        else:
            low, high = (1e-4, 0.05) if row["precision"] == "bfloat16" else (1e-9, 3e-5)
            assert low < row["gradient_error"] < high
    step, fit = (row["peak_bytes"] for row in timed[3:5])
    assert fit > step > 6 * 4 * (8 * 9 + 10 * 9)  # fit holds the data too
    assert timed[0]["flops"] == 2 * 4 * (8 * 8 + 8 * 10)
    for row in timed:
        tokens = 4 * row["length"] / row["seconds"] if row["length"] > 1 else None
        assert row["tokens_per_second"] == pytest.approx(tokens)
    assert "out of memory" in nnlab.bench.table(results)
    roofline, members = nnlab.plot.benchmark(results).axes
    *_, pca, roof = roofline.lines
    expected = timed[-1]["flops"] / timed[-1]["bytes"], timed[-1]["flops_per_second"]
    assert (pca.get_label(), tuple(*pca.get_xydata())) == ("pca", expected)
    ceilings, (intensity, rate) = results["ceilings"], roof.get_xydata().T
    limits = ceilings["flops_per_second"]["float32"], ceilings["bytes_per_second"] * intensity
    np.testing.assert_allclose(rate, np.minimum(*limits))
    swept = [[[r["members"], r["examples_per_second"]]] for r in timed if r["sweep"] == "members"]
    assert [line.get_xydata().tolist() for line in members.lines] == swept
    plt.close("all")

    other = copy.deepcopy(results)
    other["rows"][0]["seconds"] *= 1000
    for name, run in (("a", results), ("b", other)):
        (tmp_path / name).write_text(json.dumps(run))
    assert main(["bench", "compare", str(tmp_path / "a"), str(tmp_path / "b"), "--json"]) == 0
    slower, same, *_, absent = json.loads(capsys.readouterr().out)["rows"]
    assert (slower["speedup"], slower["within_noise"]) == (pytest.approx(0.001), False)
    assert (same["speedup"], same["within_noise"], absent["speedup"]) == (1, True, None)
    assert "b is slower" in nnlab.bench.table(nnlab.bench.compare(results, other))


def test_rates_follow_from_the_clock_and_the_mathematics(monkeypatch):
    """4 rows through 8-8-10 are 576 multiply-adds, and the middle timing is 2 ms."""
    monkeypatch.setattr(timing, "time_repeatedly", lambda *_: np.array([1, 1, 2, 4, 90]) / 1e3)
    ceilings = {"flops_per_second": {"float32": 1e6}, "bytes_per_second": 1e12}
    row = suite._measure(Case(work="forward", **SMALL), ceilings, 0)
    expected = {"seconds": 0.002, "spread": 0.003, "examples_per_second": 2000}
    expected |= {"flops_per_second": 576_000, "roofline_share": 0.576, "peak_share": 0.576}
    assert {name: row[name] for name in expected} == pytest.approx(expected)


def test_a_fast_wrong_gradient_shows(monkeypatch):
    monkeypatch.setattr(nnlab.Tanh, "derivative", lambda self, s, x: 2 * (1 - x * x))
    ceilings = {"flops_per_second": {"float32": 1e9}, "bytes_per_second": 1e9}
    row = suite._measure(Case(work="step", **SMALL), ceilings, 0)
    assert row["gradient_error"] == pytest.approx(1, abs=1e-3)


def test_sizes_grow_with_the_device():
    def largest(peak):
        return max(case.cost()[1] for case in default_cases(peak, quick=False))

    assert largest(2e11) < 1e9
    assert largest(5e13) > 3e10


def test_the_headline_models_have_their_known_size_and_work():
    gpt2, resnet, *others = default_cases(5e13, quick=True)
    assert len(others) <= 32
    assert gpt2.objective().net.size == 124_439_808
    # Six operations for each weight and token, and causal attention over half of the context.
    by_token = 6 * (12 * 12 * 768**2 + 50_257 * 768) + 12 * 12 * 768 * 1025 / 2
    assert gpt2.cost()[0] == pytest.approx(8 * 1024 * by_token, rel=1e-3)
    assert resnet.objective().net.size == 11_173_962 + 9600  # with the running statistics


def test_a_fit_row_times_the_compiled_calls_alone(monkeypatch):
    """By this clock each compiled call takes a second, and the host's work takes none."""
    workload = workloads.build(CASES[4], 1e3)  # which is one epoch, so one call
    monkeypatch.setattr(cache, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    assert workload.clock(workload.call) == 1


def test_an_unfinished_file_is_continued(results, tmp_path, monkeypatch):
    def measure(case, ceilings, budget):
        tried.append(case)
        if case in crashing:
            raise KeyboardInterrupt
        return {"status": "ok"}

    def saved():
        return [row["work"] for row in json.loads(path.read_text())["rows"]]

    path, cases, tried, crashing = tmp_path / "run.json", CASES[:3], [], CASES[1:2]
    monkeypatch.setattr(timing, "ceilings", lambda budget: results["ceilings"])
    monkeypatch.setattr(suite, "_measure", measure)
    monkeypatch.setattr(importlib.metadata, "version", None)  # nnlab need not be installed
    for expected in (["forward"], ["forward", "autodiff"]):
        with pytest.raises(KeyboardInterrupt):
            nnlab.bench.run(cases=cases, record=path)
        assert saved() == expected
    with pytest.raises(ValueError, match="unfinished run with other cases"):
        nnlab.bench.run(cases=CASES, record=path)
    with pytest.raises(ValueError, match="unfinished run with quick False"):
        nnlab.bench.run(True, cases, record=path)
    crashing, tried = [], []
    assert nnlab.bench.run(cases=cases, record=path) == json.loads(path.read_text())
    assert (saved(), tried) == (["forward", "backprop", "autodiff"], cases[1:2])
    nnlab.bench.run(cases=cases, record=path)  # a finished file is replaced
    assert tried[1:] == cases


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize("peak", [1e8, 5e13])
def test_any_device_gets_sequences_by_both_methods_and_fit_beside_a_scan(peak, quick):
    listed = {(case.model, case.work) for case in default_cases(peak, quick)}
    models, methods = ("transformer", "lstm", "attention"), ("backprop", "autodiff")
    assert listed >= {("mlp", "fit"), ("mlp", "scan"), *itertools.product(models, methods)}


def test_one_file_records_the_check_and_the_suite(results, tmp_path, monkeypatch, capsys):
    def out_of_memory():
        raise ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")

    monkeypatch.setattr(timing, "ceilings", lambda budget: results["ceilings"])
    monkeypatch.setattr(
        workloads, "build", lambda *_: workloads.Workload(out_of_memory, 1, 0, None)
    )
    monkeypatch.setattr(suite, "default_cases", lambda *_: CASES[:2])
    monkeypatch.setattr(library, "_parts", list)
    path = tmp_path / "gpu.json"
    assert main(["bench", "--record", str(path)]) == 0
    assert "nnlab check: pass" in capsys.readouterr().out
    record = json.loads(path.read_text())
    assert [row["status"] for row in record["rows"]] == ["out of memory"] * 2
    assert [row["name"] for row in record["check"]["rows"]] == ["float32 gradient"]
    for row in record["rows"]:  # as 0.1.0 saved them
        del row["length"]
    assert len(nnlab.bench.compare(record, results)["rows"]) == len(CASES)
