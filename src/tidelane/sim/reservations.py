"""A scenario's reservations, put on the simulation's clock."""

from tidelane.model.calendar import is_moment
from tidelane.model.errors import Problem, Refused
from tidelane.model.hardware import Hardware
from tidelane.model.specs.base import Spec
from tidelane.model.specs.node_choice import satisfies
from tidelane.model.specs.parsing import revised
from tidelane.model.specs.reservation import ReservationSpec
from tidelane.model.specs.simulation import SimulationSpec
from tidelane.model.units import format_duration


def as_simulated(
    spec: ReservationSpec, settings: SimulationSpec, nodes: dict[str, Hardware]
) -> Spec:
    """The core's time begins at 0, so a date becomes a delay from the simulation's `begins`."""
    _check_has_nodes(spec, nodes)
    if not is_moment(spec.from_):
        return spec
    if (delay_ns := spec.start_ns(0) - settings.epoch_ns) < 0:
        message = f'the simulation begins later, at {settings.begins}. Change this or its "begins".'
        raise Refused(Problem(message, "from"))
    return revised(spec, **{"from": format_duration(delay_ns)})


def _check_has_nodes(spec: ReservationSpec, nodes: dict[str, Hardware]) -> None:
    labelled = ({"node": name, **dict(hardware.labels)} for name, hardware in nodes.items())
    matches = any(all(satisfies(labels, *term) for term in spec.terms) for labels in labelled)
    if spec.terms and not matches and "pool" not in dict(spec.terms):
        message = "no node of the scenario matches it. Name or label one."
        raise Refused(Problem(message, "node_list" if spec.node_list else "selector"))
