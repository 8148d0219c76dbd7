"""What becomes of requests that come while the model loads."""

import asyncio
import json

import pytest
from starlette.middleware import Middleware

from autodeploy.serve.app import add_service, bare_app
from autodeploy.serve.config import ServerConfig
from autodeploy.serve.local import post
from autodeploy.serve.remote.lobby import Loading, Lobby
from autodeploy.serve.served_model import ServedModel
from autodeploy.serve.service import Service
from tests.serve.hosting import COMPLETE

BODY = json.dumps({"prompt": "x", "max_tokens": 2}).encode()


def loading_app(**options):
    config, loading = ServerConfig(**options), Loading()
    return bare_app(config, Middleware(Lobby, config=config, loading=loading)), loading, config


async def started(work):
    task = asyncio.create_task(work)
    await asyncio.sleep(0)
    return task


def test_the_queue_is_limited_and_a_client_that_leaves_frees_its_place(plain):
    async def statuses():
        app, loading, config = loading_app(max_queue=2)
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": BODY})
        scope = {"type": "http", "method": "POST", "path": COMPLETE, "headers": [], "query_string": b""}
        leaving = await started(app(scope, messages.get, None))
        first = await started(post(app, COMPLETE, BODY))
        refused = await post(app, COMPLETE, BODY)
        messages.put_nowait({"type": "http.disconnect"})
        await leaving
        second = await started(post(app, COMPLETE, BODY))
        assert not (first.done() or second.done())
        add_service(app, Service(plain.engine_client, ServedModel.of(plain), config))
        loading.end()
        return [reply.status for reply in (refused, await first, await second)]

    assert asyncio.run(statuses()) == [429, 200, 200]


def test_a_root_path_that_routes_start_with_hides_none_from_those_who_wait(plain):
    async def statuses():
        app, loading, config = loading_app(root_path="/v1")
        waiting = [await started(post(app, root + COMPLETE, BODY)) for root in ("", "/v1", "/other")]
        assert (await post(app, "/v1/health", b"")).status == 503
        add_service(app, Service(plain.engine_client, ServedModel.of(plain), config))
        loading.end()
        return [(await reply).status for reply in waiting]

    assert asyncio.run(statuses()) == [200, 200, 404]


@pytest.mark.parametrize(("options", "status"), [({"api_key": "a"}, 401), ({"max_body_bytes": 8}, 413)])
def test_what_will_be_refused_anyway_does_not_wait(options, status):
    assert asyncio.run(post(loading_app(**options)[0], COMPLETE, BODY)).status == status


def test_a_failed_load_ends_the_wait_in_each_apis_form():
    async def reply():
        app, loading, _ = loading_app()
        waiting = await started(post(app, "/v1/messages", BODY))
        loading.end("It has failed")
        return await waiting

    status, body, _ = asyncio.run(reply())
    assert (status, json.loads(body)["error"]) == (503, {"type": "api_error", "message": "It has failed"})
