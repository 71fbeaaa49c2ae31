"""Makes Lightning's Trainer save when it is stopped, resume by itself, and report its saves.

Lightning's checkpoint has neither the random generators nor the position of an ordinary loader, so
each rank saves those beside it.
"""

import functools
import importlib
import inspect
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tidelane.torch import _resume, saved
from tidelane.torch._resume import Training


class _Position(NamedTuple):
    """The batches that a rank has had in this epoch, and its random state at three moments."""

    batches: int
    at_iter: Any
    at_first_batch: Any
    at_stop: Any


class _Fit:
    """One call of `fit`, on one rank."""

    def __init__(self, trainer: Any, package: str) -> None:
        self.trainer, self.in_epoch = trainer, False
        self._seed = importlib.import_module(f"{package}.utilities.seed")
        self._exit = importlib.import_module(f"{package}.utilities.exceptions").SIGTERMException
        model = trainer.lightning_module
        numbers = {k: v for k, v in model.hparams.items() if isinstance(v, int | float)}
        shapes = [name for name, _ in model.named_parameters()]
        settings = type(model).__name__, numbers, shapes, trainer.max_steps, trainer.max_epochs
        device = trainer.strategy.root_device
        savers = [each for each in trainer.checkpoint_callbacks if hasattr(each, "dirpath")]
        output = [trainer.default_root_dir, *(each.dirpath for each in savers)]
        self.training = Training(settings, output, trainer.world_size, device, self._save)
        self._resume_at: _Position | None = None
        self._at_iter = self._at_first_batch = None

    def checkpoint_to_resume(self, own: Any) -> str | None:
        if not (latest := self.training.latest(Path(own) if own else None)):
            return None
        if (position := self._position_file(Path(latest.path).parent)).exists():
            self._resume_at = pickle.loads(position.read_bytes())
        return latest.path

    def after_reset(self, loop: Any) -> None:
        """With `max_steps`, Lightning would take an epoch that has ended for one under way."""
        if self._resume_at and not self._resume_at.batches:
            loop.on_iteration_done()
            loop.epoch_loop.restarting = False

    def before_iter(self) -> None:
        self._at_iter = self._seed._collect_rng_states()

    def before_first_batch(self, fetcher: Any) -> None:
        position, self._resume_at = self._resume_at, None
        loaders = self.trainer.fit_loop._combined_loader.flattened
        if position is None:
            self._at_first_batch = self._seed._collect_rng_states()
        elif any(hasattr(loader, "load_state_dict") for loader in loaders):
            self._seed._set_rng_states(position.at_stop)
        else:
            self._replay(fetcher, position)

    def leave_if_told(self) -> None:
        if self.training.must_leave():
            self.trainer._signal_connector.received_sigterm = True
            self.training.leave(self._exit)

    def _replay(self, fetcher: Any, position: _Position) -> None:
        """Shuffle as the stopped run did, and pass over the batches that it has had."""
        self._seed._set_rng_states(position.at_iter if position.batches else position.at_stop)
        iter(fetcher)
        if position.batches:
            self._seed._set_rng_states(position.at_first_batch)
        self._at_first_batch = self._seed._collect_rng_states()
        for _ in range(position.batches):
            next(fetcher, None)
        if position.batches:
            self._seed._set_rng_states(position.at_stop)

    def _save(self, folder: Path) -> tuple[int, Path]:
        progress = self.trainer.fit_loop.epoch_loop.batch_progress
        batches = progress.current.completed if self.in_epoch else 0
        now = self._seed._collect_rng_states()
        position = _Position(batches, self._at_iter, self._at_first_batch, now)
        self._position_file(folder).write_bytes(pickle.dumps(position))
        self.trainer.save_checkpoint(path := folder / "last.ckpt", weights_only=False)
        self.trainer.strategy.checkpoint_io.teardown()  # Waits for one that saves in a thread.
        return self.trainer.global_step, path

    def _position_file(self, folder: Path) -> Path:
        return folder / f"position-{self.trainer.global_rank}-of-{self.trainer.world_size}.pickle"


_fit: _Fit | None = None


def install(module: Any) -> None:
    """Classes are changed and not objects, since Lightning may pickle its Trainer."""
    package = module.__name__.removesuffix(".trainer.trainer")
    fetchers = importlib.import_module(f"{package}.loops.fetchers")
    hooks: list[tuple[type, str, Callable[..., Any]]] = [
        (module.Trainer, "_run", _run),
        (module.Trainer, "save_checkpoint", _save_checkpoint),
        (module._CheckpointConnector, "_restore_modules_and_callbacks", _restore),
        (module._SignalConnector, "register_signal_handlers", _register_signal_handlers),
        (fetchers._DataFetcher, "__iter__", _iter),
        (module._TrainingEpochLoop, "on_run_start", _start_epoch),
        (module._TrainingEpochLoop, "on_advance_end", _end_batch),
        (module._FitLoop, "reset", _reset),
        (module._FitLoop, "on_advance_end", _end_epoch),
    ]
    # All or none: a version that lacks one of the methods is left as it is.
    wrappers = [_wrap(getattr(owner, name), hook) for owner, name, hook in hooks]
    for (owner, name, _), wrapper in zip(hooks, wrappers, strict=True):
        setattr(owner, name, wrapper)


def _wrap(method: Any, hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(*args: Any, **more: Any) -> Any:
        return hook(method, *args, **more)

    return wrapper


def _fit_of(trainer: Any) -> _Fit | None:
    return _fit if _fit and _fit.trainer is trainer else None


def _run(run: Any, trainer: Any, *args: Any, **more: Any) -> Any:
    global _fit
    completed = False
    try:
        result = run(trainer, *args, **more)
        completed = True
    finally:
        if fit := _fit_of(trainer):
            _fit = None
            fit.training.end(completed)
    return result


def _restore(restore: Any, connector: Any, path: Any = None, *args: Any, **more: Any) -> Any:
    """The first moment at which the ranks can talk to each other."""
    global _fit
    trainer = connector.trainer
    # A tuner's trial runs count steps that are then thrown away.
    tuning = any(type(each).__name__.endswith("Finder") for each in trainer.callbacks)
    if trainer.state.fn == "fit" and not (_fit or tuning) and _resume.is_wanted(trainer.world_size):
        package = type(connector).__module__.partition(".trainer.")[0]
        _fit = _Fit(trainer, package)
        if latest := _fit.checkpoint_to_resume(path):
            # The job wrote this file itself, and it may hold the script's own classes.
            trusts = "weights_only" in inspect.signature(restore).parameters
            return restore(connector, latest, **({"weights_only": False} if trusts else {}))
    return restore(connector, path, *args, **more)


def _register_signal_handlers(register: Any, connector: Any) -> None:
    """Lightning's own handler starts a collective wherever a rank is, so ours takes its place."""
    register(connector)
    if fit := _fit_of(connector.trainer):
        fit.training.begin()


def _save_checkpoint(
    save: Any, trainer: Any, filepath: Any, weights_only: Any = None, *args: Any, **more: Any
) -> None:
    save(trainer, filepath, weights_only, *args, **more)
    if not weights_only:
        saved()
        if fit := _fit_of(trainer):
            fit.training.note(trainer.global_step, Path(filepath))


def _iter(begin: Any, fetcher: Any) -> Any:
    if _fit and fetcher is _fit.trainer.fit_loop._data_fetcher:
        _fit.before_iter()
    return begin(fetcher)


def _reset(reset: Any, loop: Any) -> None:
    reset(loop)
    if fit := _fit_of(loop.trainer):
        fit.after_reset(loop)


def _start_epoch(start: Any, loop: Any, fetcher: Any) -> None:
    start(loop, fetcher)
    if fit := _fit_of(loop.trainer):
        fit.in_epoch = True
        fit.before_first_batch(fetcher)


def _end_batch(end: Any, loop: Any, *args: Any) -> None:
    end(loop, *args)
    # Gradients are in no checkpoint, and the end of an epoch is a better place than its last batch.
    fit = _fit_of(loop.trainer)
    if fit and not (loop._should_accumulate() or loop._is_training_done):
        fit.leave_if_told()


def _end_epoch(end: Any, loop: Any) -> None:
    end(loop)
    if fit := _fit_of(loop.trainer):
        fit.in_epoch = False
        fit.leave_if_told()
