import pytest

from autodeploy.kernels import native


@pytest.fixture(params=native.supported_isas())
def isa(request, monkeypatch, recwarn):
    monkeypatch.setenv("AUTODEPLOY_CPU_ISA", request.param)
    return request.param
