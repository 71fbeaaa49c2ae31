"""Makes Hugging Face's Trainer save when it is stopped, resume by itself, and report its saves."""

import functools
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from tidelane.torch import _resume, saved
from tidelane.torch._resume import Training, replaced

_SETTINGS = ("learning_rate", "seed", "max_steps", "num_train_epochs", "weight_decay")


def install(module: Any) -> None:
    train, save_checkpoint = module.Trainer.train, module.Trainer._save_checkpoint
    if not hasattr(module.Trainer, "get_batch_samples"):
        raise RuntimeError("it needs Transformers 4.46 or later")

    @functools.wraps(train)
    def resuming_train(
        trainer: Any, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **more: Any
    ) -> Any:
        if trial is not None or not _resume.is_wanted(trainer.args.world_size):
            return train(trainer, resume_from_checkpoint, trial, *args, **more)
        training, completed = _training_of(trainer), False
        latest = training.latest(_own_choice(module, trainer, resume_from_checkpoint))
        training.begin()
        try:
            with _hooked(trainer, training):
                start = latest.path if latest else resume_from_checkpoint
                output = train(trainer, start, trial, *args, **more)
            completed = True
        finally:
            training.end(completed)
        return output

    @functools.wraps(save_checkpoint)
    def reporting_save(trainer: Any, *args: Any, **more: Any) -> Any:
        result = save_checkpoint(trainer, *args, **more)
        if not trainer.args.save_only_model:
            if _resume.current:
                trainer.accelerator.wait_for_everyone()  # Each rank writes a part.
                _resume.current.note(*_newest(trainer, Path(trainer.args.output_dir)))
            saved()
        return result

    module.Trainer.train, module.Trainer._save_checkpoint = resuming_train, reporting_save


def _own_choice(module: Any, trainer: Any, choice: Any) -> Path | None:
    """The file that a Trainer writes last, of the checkpoint that the script asks for."""
    if choice is True:
        output = trainer.args.output_dir
        choice = Path(output).is_dir() and module.get_last_checkpoint(output)
    return Path(choice, module.TRAINER_STATE_NAME) if choice else None


def _training_of(trainer: Any) -> Training:
    def save(folder: Path) -> tuple[int, Path]:
        private = {"save_only_model": False, "push_to_hub": False, "save_total_limit": None}
        with replaced(trainer.args, output_dir=str(folder), **private):
            trainer._save_checkpoint(trainer.model_wrapped, None)
        return _newest(trainer, folder)

    shapes = [(name, tuple(weight.shape)) for name, weight in trainer.model.named_parameters()]
    settings = [getattr(trainer.args, name) for name in _SETTINGS], shapes
    args = trainer.args
    return Training(settings, args.output_dir, args.world_size, args.device, save)


def _newest(trainer: Any, folder: Path) -> tuple[int, Path]:
    step = trainer.state.global_step
    return step, folder / f"checkpoint-{step}"


def _hooked(trainer: Any, training: Training) -> AbstractContextManager[None]:
    end_step, get_batches = trainer._maybe_log_save_evaluate, trainer.get_batch_samples

    # A callback would run before the step's own evaluation and checkpoint, and so lose them.
    def end_step_or_leave(*args: Any, **more: Any) -> Any:
        result = end_step(*args, **more)
        if training.must_leave():
            training.leave()
        return result

    # Resumed at its last step, a Trainer would take one more before it looked at the count.
    def get_batches_until_done(*args: Any, **more: Any) -> Any:
        if trainer.state.global_step < trainer.state.max_steps:
            return get_batches(*args, **more)
        trainer.control.should_training_stop = True
        return [], None

    return replaced(
        trainer,
        _maybe_log_save_evaluate=end_step_or_leave,
        get_batch_samples=get_batches_until_done,
    )
