"""``attach`` on a real ``transformers.Trainer``, with LoRA."""

import runpy
import subprocess
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import labelnoise_torch as ln

from ..language import VOCABULARY, adapted_model, language_trace, language_trainer, logged, texts
from ..monitors.small import exact, rough
from ..reference import smoothing
from ..training import FLIP, same_state, trainer
from ..watching import TRACE, charts_of

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error:.*Monitor. ")
SMOOTHING = smoothing(0.2, VOCABULARY)


def trained(folder, noise=None, monitors=(), start=None, **options):
    runner = language_trainer(folder, **options)
    if noise or monitors:
        ln.attach(runner, noise, monitors=monitors)
    runner.train(resume_from_checkpoint=start)
    return runner


@pytest.mark.parametrize(
    ("noise", "own"),
    [(FLIP, 0), (None, 0.1), (FLIP, 0.1), pytest.param(None, 0, marks=pytest.mark.long)],
)
def test_it_logs_the_trained_loss_and_changes_nothing(tmp_path, noise, own):
    options = {"gradient_accumulation_steps": 2, "label_smoothing_factor": own}
    plain = trained(tmp_path, noise, **options)
    runner = trained(tmp_path, noise, [exact(3)], **options)
    assert same_state(plain.model, runner.model) and logged(plain, "loss") == logged(runner, "loss")
    total, found = 1 - (1 - own) * (1 - SMOOTHING * bool(noise)), logged(runner)
    assert list(found) == [0, 3, 4] and "train_loss" in runner.state.log_history[-1]
    assert found[0] == pytest.approx(language_trace(adapted_model(), total), rel=1e-3)
    assert found[4] == pytest.approx(language_trace(runner.model, total), rel=1e-3)


@pytest.mark.parametrize("own", [0, 0.1])
def test_the_noise_reaches_the_labels_and_nothing_else(tmp_path, own):
    options = {"label_smoothing_factor": own, "gradient_accumulation_steps": 2}
    bare, rare, noisy = (
        logged(trained(tmp_path, noise, **options), "loss")
        for noise in (None, ln.LabelNoise(flip=1e-9), ln.LabelNoise(flip=0.5))
    )
    assert rare == pytest.approx(bare, rel=1e-4) and noisy != pytest.approx(bare, rel=1e-2)


def test_it_resumes_exactly(tmp_path):
    options = {"max_steps": 9, "save_strategy": "steps", "save_steps": 3}
    whole = trained(tmp_path, FLIP, [rough(3)], **options)
    resumed = trained(tmp_path, FLIP, [rough(3)], str(tmp_path / "checkpoint-6"), **options)
    assert same_state(whole.model, resumed.model)
    steps = [row["step"] for row in resumed.state.log_history if TRACE in row]
    assert steps == [0, 3, 6, 9]


def test_the_dashboard_and_other_reporters_get_the_points(tmp_path):
    class Reporter(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            steps.extend([state.global_step] * (TRACE in logs))

    steps, monitors = [], [rough(3), ln.SpectrumMonitor(99, density=False)]
    trained(tmp_path, FLIP, monitors, keywords={"callbacks": [Reporter()]}, max_steps=5)
    (folder,) = tmp_path.glob("runs/*")
    events = EventAccumulator(str(folder)).Reload()
    assert [event.step for event in events.Scalars(TRACE)] == steps == [0, 3, 5]
    assert "Preconditioned top eigenvalue and its limit" in charts_of(events)
    # The schedule ends at a learning rate of zero, which has no limit.
    assert [event.step for event in events.Scalars("curvature/preconditioned_eigenvalue")] == [5]
    assert "curvature/preconditioned_limit" not in events.Tags()["scalars"]


def test_the_best_model_can_be_chosen_by_its_trace(tmp_path):
    runner = trained(
        tmp_path,
        monitors=[exact(99)],
        keywords={"eval_dataset": texts(2)},
        **{"max_steps": 12, "eval_strategy": "epoch", "save_strategy": "epoch"},
        **{"metric_for_best_model": TRACE, "greater_is_better": False},
        load_best_model_at_end=True,
        eval_on_start=True,
    )
    found = logged(runner)
    assert list(found) == [0, 4, 8, 12]
    assert runner.state.best_metric == min(found[step] for step in (4, 8, 12)) != found[12]
    assert runner.state.best_metric == pytest.approx(language_trace(runner.model, 0), rel=1e-3)


def test_a_subclass_with_its_own_loss_is_measured_and_one_with_its_own_step_is_refused(tmp_path):
    class Doubled(transformers.Trainer):
        calls = 0

        def compute_loss(self, *args, **kwargs):
            self.calls += 1
            return 2 * super().compute_loss(*args, **kwargs)

    class Adds(transformers.Trainer):
        def training_step(self, model, *args):
            (penalty := 9 * sum(p.square().sum() for p in model.parameters())).backward()
            return super().training_step(model, *args) + penalty.detach()

    runner = trained(tmp_path, monitors=[exact(99)], kind=Doubled)
    assert logged(runner)[4] == pytest.approx(2 * language_trace(runner.model, 0), rel=1e-3)
    assert runner.calls == 4
    with pytest.warns(UserWarning, match="real step"):
        assert not logged(trained(tmp_path, monitors=[exact(99)], kind=Adds))


def test_a_schedule_free_optimizer_is_still_switched():
    (sgd := torch.optim.SGD(torch.nn.Linear(1, 1).parameters())).eval = lambda: "averaged"
    optimizer = ln.NoisyOptimizer(sgd, None)
    assert optimizer.eval() == "averaged" and not hasattr(optimizer, "train")


def test_bad_input_is_refused_early(tmp_path):
    with pytest.raises(TypeError, match="In Lightning"):
        ln.attach(trainer())
    with pytest.raises(TypeError, match="noise"):
        ln.attach(runner := language_trainer(tmp_path), 0.1)
    ln.attach(runner, FLIP)
    with pytest.raises(RuntimeError, match="already"):
        ln.attach(runner, FLIP)


def test_attach_can_be_imported_without_transformers(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("transformers")]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.warns(RuntimeWarning, match="found in sys.modules"):
        attach = runpy.run_module(ln.attach.__module__)["attach"]
    with pytest.raises(TypeError, match="must be a transformers"):
        attach(object())


@pytest.mark.long
def test_transformers_is_not_imported_with_attach():
    code = "import sys, labelnoise_torch as ln; ln.attach; print('transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.filterwarnings("error:.*penalty")
@pytest.mark.parametrize(
    "options",
    [
        {"label_smoothing_factor": 0.1, "gradient_checkpointing": True},
        pytest.param({"bf16": True}, marks=pytest.mark.long),
        pytest.param({}, marks=pytest.mark.long),
    ],
)
def test_a_penalty_lowers_the_trace_and_resumes_exactly(tmp_path, options):
    def run(strength, start=None):
        saving = {"max_steps": 12, "save_strategy": "steps", "save_steps": 7}
        runner = language_trainer(tmp_path, gradient_accumulation_steps=2, **saving, **options)
        ln.attach(runner, penalty=ln.TracePenalty(strength, every=2), monitors=[rough(99)])
        runner.train(resume_from_checkpoint=start)
        return runner

    plain, whole = run(0), run(1)
    smoothing = options.get("label_smoothing_factor", 0)
    assert language_trace(whole.model, smoothing) < 0.5 * language_trace(plain.model, smoothing)
    assert list(logged(whole)) == [0, 12]
    assert same_state(whole.model, run(1, str(tmp_path / "checkpoint-7")).model)
