"""What services need, now and ahead."""

from tidelane.core.capacity.demand import Demands
from tidelane.core.state.state import State
from tidelane.model.records import Workload
from tidelane.model.units import WHOLE_GPU


def demand_replicas(state: State, service: Workload) -> float:
    return state.part(Demands).requests(service.id) / service.service.concurrency


def gpus_per_replica(service: Workload) -> float:
    return service.shape.gpus * (service.shape.milli or WHOLE_GPU) / WHOLE_GPU
