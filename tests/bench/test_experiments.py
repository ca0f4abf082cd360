"""Every accuracy experiment, at a tiny size, prints what can be worked out without it.

A network of one epoch has no known score, so its score is found again from `Model.predict`.
"""

import json
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from statistics import NormalDist
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import ctfast
from bench.accuracy import variants
from bench.accuracy.__main__ import EXPERIMENTS, main
from bench.accuracy.effects import small_study
from bench.accuracy.icu import ROLES
from bench.accuracy.runs import show
from bench.accuracy.simulators.delayed import SYSTEMS as DELAYED
from bench.accuracy.simulators.feedback import PLANS, SYSTEMS
from bench.accuracy.simulators.semisynthetic import semisynthetic_task
from bench.accuracy.simulators.tumour import draw_patients, simulate

SEED = 0  # of an experiment's first job
TREATMENTS = ["none", "chemo", "radio", "both"]
SLIDING = np.vstack([np.eye(5, dtype=int), 2 * np.eye(5, dtype=int)])  # one dose in five days
EFFECT = np.array([0.8, 0.2, -0.8, -1.79, -2.628])  # in the linear system, from its equations
METHODS = {"defaults": "iterated", variants.PAPER: "paper", "g-computation": "g-computation"}


def stays(seed):
    """Made up, with the columns of the real ones."""
    rng, (stay, hour) = np.random.default_rng(seed), np.indices((12, 48)).reshape(2, -1)
    columns = {name: rng.normal(80, 9, len(stay)) for name in ("dbp", *ROLES["covariates"])}
    columns |= dict.fromkeys(ROLES["static"], stay % 3) | {"vent": rng.integers(0, 2, len(stay))}
    return pd.DataFrame({"stay_id": stay, "hour": hour} | columns)


@dataclass(frozen=True)
class Run:
    """What an experiment left behind. Each list is in the order of its making."""

    printed: str
    jobs: pd.DataFrame
    models: list[ctfast.Model]
    trained_on: list[pd.DataFrame]

    def cells(self, table, row, *columns):
        """The means in one printed table, in the row that starts with `row`."""
        head, _, *lines = self.printed.split("\n\n")[2 * table + 1].splitlines()
        (line,) = (x for x in lines if x.startswith(f"| {row}"))
        cells = dict(zip(head[2:-2].split(" | "), line[2:-2].split(" | "), strict=True))
        return [float(cells[name]) for name in columns]


def rounded(*values):
    """To the three decimals that are printed."""
    return pytest.approx(list(np.hstack(values)), rel=1e-4, abs=6e-4)


def rms(errors):
    return np.sqrt(np.nanmean(np.square(errors)))


def numbered(label, count=5):
    return [f"{label} {step + 1}" for step in range(count)]


def tumour_terms(volume, drug, treatment):
    """What the paper multiplies a patient's three rates by, and the drug's new level."""
    drug, dose = drug / 2 + 5 * (treatment % 2), 2 * (treatment // 2)
    growth = np.log(np.pi / 6 * 30**3 / np.maximum(abs(volume), 1e-300))
    return np.stack(np.broadcast_arrays(growth, -drug, -dose - dose**2 / 10), -1), drug


def rates_of(patients):
    return np.stack([patients.growth, patients.chemo_sensitivity, patients.radio_sensitivity], -1)


def grown(cohort, day, plans, rates=None):
    """The volumes, [step, plan, patient], under plans of that shape. Given rates have no noise."""
    noise = cohort.patients.noise * (rates is None)
    rates = rates_of(cohort.patients) if rates is None else rates
    volume, drug, volumes = cohort.volume[:, day], cohort.drug[:, day], []
    for step, treatment in enumerate(plans):
        terms, drug = tumour_terms(volume, drug, treatment)
        volumes.append(volume := volume * (1 + (terms * rates).sum(-1) + noise[:, day + step]))
    return np.array(volumes)


@cache
def rates_by_type():
    everyone = draw_patients(100_000, np.random.default_rng(0))
    alike = [rates_of(everyone)[everyone.kind == kind] for kind in (1, 2, 3)]
    return np.array([x.mean(0) for x in alike]), np.array([np.cov(x.T) for x in alike])


def filtered(cohort):
    """Each day's belief about the rates, by a Kalman filter from those of the patient's type."""
    mean, covariance = (x[cohort.patients.kind - 1] for x in rates_by_type())
    beliefs, volume = [], np.maximum(cohort.volume, 1e-300)
    for day in range(59):
        beliefs.append(mean)
        x, _ = tumour_terms(volume[:, day], cohort.drug[:, day], cohort.treatment[:, day])
        along = (covariance @ x[..., None])[..., 0]
        gain = along / ((x * along).sum(1, keepdims=True) + 0.01**2)
        surprise = volume[:, day + 1] / volume[:, day] - 1 - (x * mean).sum(1)
        mean = mean + gain * surprise[:, None]
        covariance = covariance - gain[:, :, None] * along[:, None]
    return beliefs


def patients(gamma, unrelated=True):
    return simulate(10, confounding=gamma, seed=2 * SEED + 1, unrelated=unrelated)


def tumour_error(cohort, answer, horizon=1, first=0):
    """Of `answer(day, plans)`, in % of a sphere 13 cm across. For one step the plans are the four
    treatments, and for six they are the one given and then a sliding dose."""
    errors = []
    for day in range(first, 59):
        sliding = [cohort.treatment[None, :, day].repeat(10, 0), *SLIDING.T[..., None]]
        plans = sliding if horizon == 6 else [np.arange(4)[:, None]]
        truth = grown(cohort, day, plans)
        scored = (day < cohort.last_day) & (truth[:-1] >= 0).all(0)
        errors.append(np.where(scored, answer(day, plans) - truth[-1], np.nan))
    return 100 * rms(errors) / (np.pi / 6 * 13**3)


def oracle_errors(cohort):
    beliefs = filtered(cohort)

    def answer(day, plans):
        return grown(cohort, day, plans, beliefs[day])[-1]

    return [tumour_error(cohort, answer, horizon) for horizon in (1, 6)]


def named(courses):
    return {str(k): {"treatment": [TREATMENTS[x] for x in c]} for k, c in enumerate(courses)}


def model_error(model, cohort, horizon=1):
    later = SLIDING if horizon == 6 else [[]]
    plans = named([first, *rest] for first in range(4) for rest in later)
    found = model.predict(cohort.table(), plans, horizon, origins="all").query("step == @horizon")
    volumes = np.full((len(plans), 10, 60), np.nan)
    volumes[found["plan"].astype(int), found["patient"], found["origin"]] = found["volume"]

    def answer(day, plans):
        return volumes[plans[0] * len(later) + np.arange(len(later))[:, None], range(10), day]

    return tumour_error(cohort, answer, horizon)


def floor(run):
    for protocol, gamma in product(["authors", "plain"], [0, 4]):
        want = oracle_errors(patients(gamma, protocol == "authors"))
        assert run.cells(0, f"{protocol} | {gamma}", "step 1", "sliding 6") == rounded(want)


def beside_bounds(run, method):
    cohort, columns = patients(0), ["step 1", "sliding 6", "later step 1", "later sliding 6"]
    carried = [
        tumour_error(cohort, lambda day, _: cohort.volume[:, day], horizon, first)
        for first, horizon in product([0, 1], [1, 6])
    ]
    ours, best = [model_error(run.models[0], cohort, k) for k in (1, 6)], oracle_errors(cohort)
    assert run.cells(0, "0 | carry forward", *columns) == rounded(carried)
    assert run.cells(0, "0 | oracle", *columns[:2]) == rounded(best)
    assert run.cells(0, f"0 | {method}", *columns[:2]) == rounded(ours)
    assert run.cells(2, "0", *columns[:2]) == rounded(np.divide(ours, best))


def paper(run):
    beside_bounds(run, "paper")
    assert run.models[0].settings["preset"] == "paper"
    assert run.trained_on[0]["patient"].nunique() == 100  # without the 10 for validation


def tumour(run):
    beside_bounds(run, "defaults")
    assert run.trained_on[0].equals(simulate(110, confounding=0, seed=2 * SEED).table())


def chosen_by_validation(run, column):
    for method in ("RMSN", "CRN", "G-Net", "EDCT"):
        first, second = run.jobs[run.jobs["method"] == method].to_dict("records")[:2]
        best = first if first["validation"] < second["validation"] else second
        row = f"{method} ({best['choice.encoding']}, {best['choice.hidden']:.0f})"
        assert run.cells(0, row, column) == rounded(best[column])


def baselines(run):
    for method, model in zip(["defaults", "iterated"], run.models, strict=True):
        assert run.cells(0, method, "step 1") == rounded(model_error(model, patients(4)))
    assert [model.settings["method"] for model in run.models] == ["paper", "iterated"]
    chosen_by_validation(run, "sliding 6")


def semisynthetic_error(task, answer):
    """Of `answer(treatments)`, [test rows, outcomes], one step ahead in standard deviations."""
    asked, errors = task.questions["random"], []
    for given in product([0, 1], repeat=3):
        answers = np.reshape(answer(given), (-1, 48, 1, 2))[:, :-1]
        errors += list((answers - asked.truth[..., 0, :])[(asked.plans[..., 0, :] == given).all(3)])
    return rms(errors / task.training[["y1", "y2"]].std().to_numpy())


def semisynthetic_model_error(model, task):
    def answer(given):
        plan = dict(zip(["a1", "a2", "a3"], given, strict=True))
        return model.predict(task.test, {"p": plan}, 1, origins="all")[["y1", "y2"]].to_numpy()

    return semisynthetic_error(task, answer)


def semisynthetic(run):
    task = semisynthetic_task(stays(0), "stay_id", "hour", SEED, 20)
    for method, model in zip(METHODS, run.models, strict=True):
        assert run.cells(0, method, "random 1") == rounded(semisynthetic_model_error(model, task))
        assert model.settings["method"] == METHODS[method]

    x = task.training.assign(unit=1).drop(columns="time")  # the 1 is the intercept
    y = task.training.groupby("unit")[["y1", "y2"]].shift(-1).dropna()
    weights = np.linalg.lstsq(x.loc[y.index], y)[0]
    naive = semisynthetic_error(
        task,
        lambda a: task.test.assign(unit=1, a1=a[0], a2=a[1], a3=a[2])[list(x)].to_numpy() @ weights,
    )
    assert run.cells(0, "naive regression", "random 1") == rounded(naive)
    chosen_by_validation(run, "random 10")


def ablations(run):
    task = semisynthetic_task(stays(0), "stay_id", "hour", SEED, 20)
    for k, method in enumerate(["no EMA", "no cross-attention"]):
        tumours = model_error(run.models[k], patients(4))
        simulated = semisynthetic_model_error(run.models[k + 2], task)
        assert run.cells(0, method, "step 1", "random 1") == rounded(tumours, simulated)
    assert run.jobs["step 1"].nunique() == run.jobs["random 1"].nunique() == 2


def icu(run):
    table = stays(1)
    dbp, vent = (table[name].to_numpy().reshape(12, 48) for name in ("dbp", "vent"))
    methods = {"defaults": (1, None), "g-computation": (4, 39)}
    for (method, (every, draws)), model in zip(methods.items(), run.models, strict=True):
        hours, plans = np.arange(5, 43, every), {"off": {"vent": 0}, "on": {"vent": 1}}
        found = model.predict(table, plans, 1, origins=list(hours), interval=0.9, draws=draws)
        columns = ["dbp", "dbp_low", "dbp_high"]
        off, on = (found.loc[found["plan"] == x, columns].to_numpy().T for x in plans)
        mean, low, high = np.where(vent[:, hours].ravel(), on, off)
        truth = dbp[:, hours + 1].ravel()
        error, covered = rms(mean - truth), np.mean((low <= truth) & (truth <= high))
        assert run.cells(1, method, "covered 1") == rounded(covered)
        carried = [rms(dbp[:, hours + k] - dbp[:, hours]) for k in (1, 5)]
        assert run.cells(0, method, "error 1", "carried 1", "carried 5") == rounded(error, carried)
    pd.testing.assert_frame_equal(run.trained_on[0], stays(0))


def mean_effect(model, history, horizon):
    means = model.predict(history, PLANS, horizon).groupby(["plan", "step"])["y"].mean()
    return (means["always"] - means["never"]).to_numpy()


def balancing(run):
    """In one step y = 2a + 3z + noise, with a ~ σ(2.5z). Each bound is four standard errors."""
    z, weights = np.polynomial.hermite_e.hermegauss(100)
    weights, treated = weights / weights.sum(), 1 / (1 + np.exp(-2.5 * z))
    known = {
        "naive": (2 + 3 * 2 * (weights * treated) @ z / 0.5, 0.28),
        "adjusted": (2, 0.15),
        "class shares": (0.5, 0.03),
        "fresh probe": (weights @ np.maximum(treated, 1 - treated), 0.025),  # the best possible
    }
    for ema, alpha, column in product([False, True], [0, 4], known):
        want, bound = known[column]
        assert run.cells(0, f"{ema} | {alpha}", column) == pytest.approx([want], abs=bound)

    new = SYSTEMS["linear"].table(50, 2 * SEED + 1, 4)
    bias = mean_effect(run.models[0], new.query("time == 0"), 3) - EFFECT[:3]
    share = new.query("time < 3")["a"].mean()
    entropy = -share * np.log(share) - (1 - share) * np.log(1 - share)
    columns = [*numbered("bias", 3), "class shares log_loss"]
    assert run.cells(1, "α = 1", *columns) == rounded(bias, entropy)
    assert run.cells(2, "α = 1", "step 1") == rounded(model_error(run.models[1], patients(4)))


def linear_coverage(model, history):
    """The chance of each step's interval. In the linear system the outcome is normal."""
    last = history.query("time == 10")[["x", "y"]].to_numpy()
    matrix, chances = np.array([[0.7, 0], [1, 0.5]]), np.zeros(5)
    for a, name in enumerate(["never", "always"]):
        found = model.predict(history, {name: PLANS[name]}, 5, interval=0.9)
        mean, covariance = last, np.zeros((2, 2))
        for step, rows in found.groupby("step"):
            mean = mean @ matrix.T + [-a, 0.8 * a]
            covariance = matrix @ covariance @ matrix.T + np.diag([0.7**2, 0.5**2])
            ends = (rows[["y_low", "y_high"]].to_numpy() - mean[:, 1:]) / covariance[1, 1] ** 0.5
            chances[step - 1] += np.diff(np.vectorize(NormalDist().cdf)(ends)).mean() / 2
    return chances


def feedback(run):
    table, history = run.trained_on[0], SYSTEMS["linear"].table(20, 2 * SEED + 1, 11)
    x, y, a = (table[name].to_numpy().reshape(100, 20) for name in "xya")
    effects = {"truth": EFFECT, "naive regression": []}
    for k in range(1, 6):
        inputs = [x[:, :-k] ** 0, x[:, :-k], y[:, :-k], *(a[:, i : i - k] for i in range(k))]
        weights = np.linalg.lstsq(np.reshape(inputs, (3 + k, -1)).T, y[:, k:].ravel())[0]
        effects["naive regression"].append(weights[3:].sum())
    for method, model in zip(
        ["defaults", "g-computation", variants.PAPER], run.models, strict=True
    ):
        assert model.settings["method"] == METHODS[method]
        effects[method] = mean_effect(model, history, 5)
        own = model.effect(history, PLANS, 5, baseline="never")["y"].to_numpy().reshape(20, 5)
        assert run.cells(0, f"linear | {method}", "units' error") == rounded(rms(own - EFFECT))
        # 400 draws of the noise leave a standard error of at most 0.025.
        covered = run.cells(1, f"linear | {method}", *numbered("covered"))
        assert covered == pytest.approx(linear_coverage(model, history), abs=0.08)
    for method, effect in effects.items():
        found = run.cells(0, f"linear | {method}", *numbered("effect"), "bias")
        assert found == rounded(effect, abs(effect - EFFECT).max() / 2.628)

    # 4,000 draws of noise of 0.5 leave a standard error of 0.008.
    ruled = history.query("time == 10").eval("0.5 * y + x + 0.8 * (y > 0)").mean()
    assert run.cells(2, "linear", "simulator 1") == pytest.approx([ruled], abs=0.03)
    found = run.models[1].predict(history, {"rule": {"a": "1 if y > 0 else 0"}}, 5)
    assert run.cells(3, "linear", *numbered("ctfast")) == rounded(found.groupby("step")["y"].mean())


def confidence(run):
    truths = {"linear": EFFECT[:3], "inert": 0}
    for system, model, table in zip(truths, run.models, run.trained_on, strict=True):
        options = {"baseline": "never", "origins": [4], "interval": 0.9, "draws": 20}
        low, high = model.average_effect(table, PLANS, 3, **options)[
            ["y_low", "y_high"]
        ].T.to_numpy()
        covered = (low <= truths[system]) & (truths[system] <= high)
        found = run.cells(0, system, *numbered("covered", 3), *numbered("width", 3))
        assert found == rounded(covered, high - low)


def search(run):
    cohort, costs = simulate(20, confounding=2, seed=2 * SEED + 1), [0, 1, 1, 2]
    who, rates = np.flatnonzero(cohort.last_day > 10), filtered(cohort)[10]
    plans = [x for x in product(range(4), repeat=6) if sum(costs[k] for k in x) <= 3]
    steps = np.transpose(plans)[..., None]
    true, believed = (grown(cohort, 10, steps, x)[-1][:, who].clip(0) for x in (None, rates))
    history = cohort.table().query("patient in @who and day <= 10")
    predicted = run.models[0].predict(history, named(plans), 6).query("step == 6")["volume"]
    predicted = predicted.to_numpy().reshape(len(who), -1).T
    single, best = true.mean(1).min(), true[believed.argmin(0), range(len(who))].mean()
    ours = true[predicted.argmin(0), range(len(who))].mean()
    found = run.cells(0, SEED, "best single plan", "oracle", "ctfast", "gap closed", "exhaustive")
    assert found == rounded(single, best, ours, (single - ours) / max(single - best, 1e-12), 1)


def cohort(run):
    table = run.trained_on[0]
    risks = run.models[0].predict(table, {"never": {"a": 0}}, 12, origins="first")
    risks = risks.groupby("step")["event"].mean()
    assert run.cells(0, "never | iterated", "4", "12") == rounded(risks[4], risks[12])
    untreated = table.query("t == 0 and a == 0 and lost == 0 and other == 0")
    assert run.cells(0, "never | Kaplan-Meier", "1") == rounded(untreated["event"].mean())
    assert run.cells(0, "never | truth", "1") == pytest.approx([0.067], abs=0.01)  # by quadrature


def natural(run):
    table = run.trained_on[0]
    assert table["x"].notna().all()
    assert run.trained_on[1]["x"].isna().sum() == table[["event", "other"]].sum().sum()
    observed = table["event"].sum() / table["id"].nunique()
    assert run.cells(0, "within-row | False", "observed") == rounded(observed)


def errors_of(run, column, truth, **job):
    jobs = run.jobs
    for name, value in job.items():
        jobs = jobs[jobs[name] == value]
    return np.array(list(jobs[column])) - truth


def coverage(run):
    """With no treatment before it, the first step's risks follow from the equations alone."""
    x, v = np.random.default_rng(0).normal(size=(2, 400_000))
    risks = [
        np.mean(expit(4 - 0.4 * x - 0.3 * a - 0.5 * v) * expit(-3 + 0.9 * x + 0.3 * a + 0.4 * v))
        for a in (0, 1)
    ]
    row = "cohort | 2 | 1"
    truth, bias, held = run.cells(0, row, "truth", "bias", "effect held")
    assert truth == pytest.approx(risks[1] - risks[0], abs=0.002)
    estimate, low, high = (
        errors_of(run, name, truth, case="cohort")[:, 0] for name in ("estimate", "low", "high")
    )
    assert bias == pytest.approx(estimate.mean(), abs=0.0011)
    assert held == np.mean((low <= 0) & (high >= 0))


FADING = np.array([1, 1.5, 1.75, 1.875, 1.9375])  # the effects in the system with a hidden cause


def robustness(run):
    errors = errors_of(run, "both", FADING)[:, 2]
    printed = run.cells(0, "fair overlap | both | 3", "bias", "its standard error")
    assert printed == rounded(errors.mean(), np.ptp(errors) / 2)


def sensitivity(run):
    for column in ("estimate", "adjusted"):
        bias = errors_of(run, column, FADING)[:, 4].mean()
        assert run.cells(0, f"{column} | 5", "bias") == rounded(bias)


def small(run):
    history = SYSTEMS["linear"].table(300, 2 * SEED + 1, 5)
    effects = run.models[0].effect(history, PLANS, 1, baseline="never")["y"]
    first = run.jobs.query(f"seed == {SEED}")
    assert first["ctfast"].item() == pytest.approx(rms(effects - EFFECT[0]) ** 2)
    ratio = (run.jobs["ctfast"].mean() / run.jobs["regression"].mean()) ** 0.5
    assert run.cells(0, "linear | 50", "ratio") == rounded(ratio)


def delayed(run):
    gut, blood, y, truth = 1, 0, 0, [0]  # the changes that one dose makes
    for _ in range(23):
        gut, blood, y = 0.88 * gut, 0.88 * blood + 0.12 * gut, 0.95 * y - 0.6 * blood
        truth.append(y)
    history = DELAYED["linear"].table(8, 600, 2 * SEED + 1)
    plans = {"one": {"a": [1] + [0] * 23}, "none": {"a": 0}}
    found = run.models[0].average_effect(history, plans, 24, baseline="none")["y"]
    bias = np.abs(found - truth).max() / np.abs(truth).max()
    assert run.cells(0, "linear | 24 | defaults", "bias") == rounded(bias)


CHECKS = {
    check.__name__: check
    for check in (
        *(floor, paper, tumour, baselines, semisynthetic, ablations),
        *(icu, balancing, feedback, confidence, search, cohort, natural),
        *(coverage, robustness, sensitivity, small, delayed),
    )
}


@pytest.mark.filterwarnings("ignore::UserWarning")  # the experiments ask unsupported questions
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_an_experiment_prints_the_right_numbers_and_is_not_run_twice(
    name, tmp_path, capsys, monkeypatch
):
    models, trained_on = [], []

    def remembered(fit, *arguments, **options):
        trained_on.append(arguments[-1])
        models.append(fit(*arguments, **options))
        return models[-1]

    monkeypatch.setattr(ctfast, "fit", partial(remembered, ctfast.fit))
    monkeypatch.setattr(variants, "fit_with", partial(remembered, variants.fit_with))
    arguments = [name, "--tiny", "--seeds=1", f"--results={tmp_path}"]
    for seed, option in enumerate(["table", "test-table"]):
        stays(seed).to_csv(tmp_path / f"{option}.csv", index=False)
        arguments.append(f"--{option}={tmp_path}/{option}.csv")
    main(arguments)
    first = capsys.readouterr()
    jobs = pd.json_normalize([json.loads(x.read_text()) for x in tmp_path.glob("*.json")])
    assert len(jobs) == first.err.count("done:") > 0
    assert "nan" not in first.out
    main(arguments)
    assert capsys.readouterr() == (first.out, "")
    CHECKS[name](Run(first.out, jobs, models, trained_on))


@pytest.mark.parametrize(("system", "truth"), [("linear", EFFECT[:3]), ("inert", np.zeros(3))])
def test_a_confidence_interval_counts_only_if_it_holds_the_true_effect(system, truth, monkeypatch):
    """One epoch's intervals are so wide that they hold almost anything, so these are made up."""
    low = truth + np.array([0.01, -0.03, -0.01])
    bounds = pd.DataFrame({"y_low": low, "y_high": low + 0.02})
    monkeypatch.setattr(
        ctfast, "fit", lambda *_, **__: Mock(average_effect=lambda *_, **__: bounds)
    )
    found = small_study(system, SEED, tiny=True)
    assert [found[name] for name in numbered("covered", 3)] == [0, 0, 1]


def test_a_table_has_the_mean_and_the_standard_deviation_over_seeds(capsys):
    jobs = {"method": [*"bbab"], "error": [1, 2, 5, 6], "seconds": [3, 4, None, 11]}
    show("Errors", pd.DataFrame(jobs), ["method"], ["error", "seconds"])
    assert capsys.readouterr().out.splitlines()[-2:] == [
        f"| b | 3.000 ± {7**0.5:.3f} | 6 |",
        "| a | 5.000 |  |",
    ]
