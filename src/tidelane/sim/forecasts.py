"""The forecasts that a server would make, from the demand that has been seen so far."""

from collections.abc import Callable

from tidelane.core.engine import Engine
from tidelane.core.queries import scaling_of
from tidelane.forecast.forecaster import Forecaster
from tidelane.model.events import Event
from tidelane.model.specs.simulation import SimulationSpec
from tidelane.model.units import NEVER
from tidelane.sim.serving import Serving


class Forecasts:
    def __init__(self, settings: SimulationSpec, post: Callable[[Event], None]) -> None:
        self._epoch_ns = settings.epoch_ns
        self._post = post
        self._by_service: dict[str, Forecaster] = {}
        self.due_ns = NEVER

    def add(self, serving: Serving) -> None:
        forecaster = self._by_service[serving.service.id] = Forecaster(self._epoch_ns)
        serving.observe, self.due_ns = forecaster.observe, 0

    def renew(self, now_ns: int, engine: Engine) -> None:
        state = engine.state
        self._by_service = {id_: f for id_, f in self._by_service.items() if id_ in state.services}
        for id_, forecaster in self._by_service.items():
            if forecaster.due_ns <= now_ns:
                scaling = scaling_of(engine, service := state.workloads[id_])
                self._post(forecaster.forecast(now_ns, service, scaling.wake_ns, scaling.start_ns))
        self.due_ns = min((f.due_ns for f in self._by_service.values()), default=NEVER)
