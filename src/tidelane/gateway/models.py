"""The models at `/v1`, as one caller may see them."""

from tidelane.gateway.directory import Caller, Directory
from tidelane.gateway.replies import Refusal, Reply, json_reply, key_needed
from tidelane.model.protocol import Route

PATH = "/v1/models"


def check_may_enter(directory: Directory, caller: Caller) -> None:
    """A caller without a key is refused before the body, unless some model is open to all."""
    if not caller.digest and all(route.auth for route in directory.by_model.values()):
        raise key_needed()


def route_of(directory: Directory, caller: Caller, model: str) -> Route:
    route = directory.by_model.get(model)
    if route and caller.may_call(route):
        return route
    if not caller.digest and (route or caller.lapsed):
        raise key_needed()
    # One answer for both, so that a key does not learn the names of others' models.
    message = (
        f"the model {model[:256]!r} does not exist, or you may not use it. "
        f"GET {PATH} lists those that you may."
    )
    raise Refusal(404, "model_not_found", message)


def describe(directory: Directory, caller: Caller, model: str) -> Reply:
    """One model or, for the empty name, the list."""
    if model:
        route_of(directory, caller, model)
        return json_reply(200, _view(model))
    if caller.lapsed:
        raise key_needed()
    names = sorted(name for name, route in directory.by_model.items() if caller.may_call(route))
    return json_reply(200, {"object": "list", "data": list(map(_view, names))})


def _view(name: str) -> dict[str, object]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "tidelane"}
