"""Every private name of Ray that we use. Each import and each patch fails by name if it is missing."""

import contextlib
from collections.abc import Iterator
from unittest import mock

from ray.experimental.internal_kv import _internal_kv_del as delete_value
from ray.experimental.internal_kv import _internal_kv_get as get_value
from ray.experimental.internal_kv import _internal_kv_list as list_keys
from ray.experimental.internal_kv import _internal_kv_put as put_value

__all__ = ["bind_grpc_to", "delete_value", "get_value", "list_keys", "on_loopback", "put_value", "start_deleting"]


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """A Ray that starts within this reaches no other machine. It has no options for that.

    It has read its variable for loopback already. Its dashboard asks the clouds' metadata services where it is, even
    when told to report nothing, and its autoscaler listens on every interface.
    """
    with (
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.services.start_api_server", return_value=("", None)),
        mock.patch("ray._private.node.Node.start_monitor"),
    ):
        yield


def bind_grpc_to(host: str) -> None:
    """Ray would open a replica's gRPC port on every interface."""
    from ray.serve._private import replica  # Ray Serve takes seconds to import, and batches need none of it.

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", host))


def start_deleting(application: str) -> None:
    """Ray would wait for one minute, whatever the replicas are allowed."""
    from ray import serve

    serve.delete(application, _blocking=False)
