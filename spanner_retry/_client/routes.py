"""The shortest way from a request to gRPC.

For every RPC, the generated client builds a retry, a timeout, headers and a logging interceptor.
We need only the headers, and the rest costs as much as all of our own work. So the first request
of each kind goes the long way, which shows us the headers and the stub, and later ones go direct.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

Metadata = Sequence[tuple[str, Any]]

_SERVICE = "google.cloud.spanner_v1.services.spanner"
_ROUTING = "x-goog-request-params"
_UNARY = {  # The names of the RPC and of its reply.
    "begin_transaction": ("BeginTransaction", "Transaction"),
    "commit": ("Commit", "CommitResponse"),
    "execute_batch_dml": ("ExecuteBatchDml", "ExecuteBatchDmlResponse"),
    "execute_sql": ("ExecuteSql", "ResultSet"),
}
_WIRE_LOGS = {  # By the module of each generated client.
    f"{_SERVICE}.client": logging.getLogger(f"{_SERVICE}.transports.grpc"),
    f"{_SERVICE}.async_client": logging.getLogger(f"{_SERVICE}.transports.grpc_asyncio"),
}


class _Route(NamedTuple):
    stub: Callable[..., Any]
    headers: Metadata


_routes: WeakKeyDictionary[Any, dict[str, _Route]] = WeakKeyDictionary()  # By client and method.


def send(api: Any, method: str, request: Any, metadata: Metadata, timeout: float) -> Any:
    """What `api`'s method returns, with none of its retries."""
    call = getattr(api, method)
    module = getattr(call, "__globals__", {}).get("__name__") if type(call) is MethodType else None
    wire_log = _WIRE_LOGS.get(module or "")
    if wire_log is None or type(request) is dict or wire_log.isEnabledFor(logging.DEBUG):
        # A user's wrapper must be called, and so must the interceptor if it has anything to log.
        return call(request=request, metadata=metadata, retry=None, timeout=timeout)
    client = call.__self__
    routes = _routes.get(client) or _routes.setdefault(client, {})
    if (route := routes.get(method)) is not None:
        routing = _routing_header(type(request).pb(request).session)
        return route.stub(request, timeout=timeout, metadata=(*route.headers, *metadata, routing))

    def learn(stub: Callable[..., Any], request: Any, **given: Any) -> Any:
        added = [each for each in given["metadata"] if each not in metadata and each[0] != _ROUTING]
        direct = _unary_stub(client, method, type(request)) if method in _UNARY else stub
        routes[method] = _Route(direct, added)
        return stub(request, **given, timeout=timeout)

    # api-core takes a decorator for a timeout, and gives it the stub.
    decorator = functools.partial(functools.partial, learn)
    return call(request=request, metadata=metadata, retry=None, timeout=decorator)


def _unary_stub(client: Any, method: str, request_type: Any) -> Any:
    import grpc
    from google.api_core import grpc_helpers, grpc_helpers_async
    from google.cloud.spanner_v1 import types

    name, reply = _UNARY[method]
    stub = client.transport.grpc_channel.unary_unary(
        f"/google.spanner.v1.Spanner/{name}",
        request_serializer=request_type.serialize,
        response_deserializer=getattr(types, reply).deserialize,
    )
    if not isinstance(stub, grpc.aio.UnaryUnaryMultiCallable):
        return grpc_helpers.wrap_errors(stub)
    # The async client puts its interceptor on the channel itself, where it costs a task per RPC.
    if interceptors := vars(stub).get("_interceptors"):
        others = [each for each in interceptors if not type(each).__module__.startswith(_SERVICE)]
        vars(stub)["_interceptors"] = others
    return grpc_helpers_async.wrap_errors(stub)


@functools.lru_cache(maxsize=1024)
def _routing_header(session: str) -> Any:
    from google.api_core.gapic_v1.routing_header import to_grpc_metadata

    return to_grpc_metadata([("session", session)])
