"""The fields that say how a service's update is rolled out."""

from typing import Annotated

from pydantic import BeforeValidator, Field, field_validator

from tidelane.model.specs.fields import Nanoseconds, Section
from tidelane.model.specs.scaling import parse_share
from tidelane.model.units import MINUTE

Share = Annotated[float, BeforeValidator(parse_share)]


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


class RolloutStrategy(Section):
    """How new replicas take the place of old ones, and when that is given up."""

    canary: Annotated[tuple[Share, ...], BeforeValidator(_listed), Field(max_length=20)] = ()
    """The shares of requests that the new revision gets in turn, before all: `[10%, 50%]`."""
    pause: Nanoseconds = 5 * MINUTE
    """How long each canary step lasts, and how long the revision is watched after the last."""
    progress_deadline: Annotated[Nanoseconds, Field(gt=0)] | None = None
    """How long it may go without another replica starting or ready. Default: start_timeout."""
    max_error_increase: Annotated[Share, Field(ge=0, le=1)] = 0.1
    """By how much the share of failed requests may rise above the old revision's."""
    auto_rollback: bool = True
    """False leaves a failed rollout as it is, for `rollout undo`."""

    @field_validator("canary")
    @classmethod
    def _rises(cls, shares: tuple[float, ...]) -> tuple[float, ...]:
        if not all(0.01 <= share <= 0.99 for share in shares) or list(shares) != sorted(shares):
            raise ValueError('its shares must rise, from 1% to 99%. Write "canary: [10%, 50%]".')
        return shares
