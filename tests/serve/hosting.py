"""An app on a thread of this process, whose engine a test can hold up or break."""

import contextlib
import pickle
import socket
import threading
from types import SimpleNamespace

from autodeploy.serve import create_app
from autodeploy.serve.process import Server, bind
from autodeploy.serve.remote.client import RemoteClient
from autodeploy.serve.remote.host import Host
from autodeploy.serve.remote.messages import Channel
from benchmarks.lib.served import Endpoint
from tests.models import engine_of

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "user", "content": "Hello é"}]


@contextlib.contextmanager
def hosted(llm, drain_seconds=60, tls=None, **options):
    with running(Server(create_app(llm, **options), drain_seconds, llm.shutdown, **tls or {})) as endpoint:
        yield endpoint


@contextlib.contextmanager
def running(server):
    with bind("127.0.0.1", 0) as bound:
        bound.listen()
        endpoint = Endpoint(bound.getsockname()[1])
        endpoint.server, endpoint.thread = server, threading.Thread(target=server.run, args=([bound],))
        endpoint.thread.start()
        try:
            yield endpoint
        finally:
            server.should_exit = True
            endpoint.thread.join()


@contextlib.contextmanager
def connected(llm):
    ours, theirs = map(Channel, socket.socketpair())
    host = Host(llm.engine_client, theirs)

    def serve():
        with contextlib.closing(theirs), llm:
            host.serve()

    threading.Thread(target=serve).start()
    client = RemoteClient(ours, pickle.loads(pickle.dumps(llm.engine_client.input_processor)), lambda: "it has ended")
    try:
        yield SimpleNamespace(llm=llm, host=host, client=client)
    finally:
        client.shutdown()
        ours.close()


@contextlib.contextmanager
def held(llm):
    """Steps wait until this ends. A test may put an error in what it yields, which they then raise."""
    engine, released, errors = engine_of(llm), threading.Event(), []
    step = engine.runner.execute

    def waiting(*args):
        released.wait()
        if errors:
            raise errors[0]
        return step(*args)

    engine.runner.execute = waiting
    try:
        yield errors
    finally:
        released.set()
        if not errors:
            engine.runner.execute = step
