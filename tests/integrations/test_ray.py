"""What needs no running Ray. tests/cluster/test_ray.py has the rest."""

import pickle
import sys
from importlib import import_module

import pytest

from lightning_ddp_guard import GuardWarning


@pytest.fixture
def guarded():
    pytest.importorskip("ray.train", reason="Ray is not installed (nox -s cluster)")
    return import_module("lightning_ddp_guard.integrations.ray")


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "lightning_ddp_guard.integrations.ray", raising=False)
    with pytest.raises(ModuleNotFoundError, match=r"lightning-ddp-guard\[ray]"):
        import_module("lightning_ddp_guard.integrations.ray")


def test_the_config_is_checked_at_once_and_carries_the_drivers_variables_to_other_nodes(guarded, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="not a range of ports"):
        guarded.GuardedTorchConfig(port_range="20100-20000")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DDP_GUARD_PORT_RANGE", "20000-20100")
    shipped = pickle.dumps(guarded.GuardedTorchConfig(backend="gloo"))
    monkeypatch.delenv("DDP_GUARD_PORT_RANGE")
    config = pickle.loads(shipped)
    assert (config.backend, config.port_range, config.report_dir) == ("gloo", (20000, 20100), f"{tmp_path}/ddp_guard")


def test_disabled_the_config_is_rays_own(guarded, monkeypatch):
    assert guarded.GuardedTorchConfig().backend_cls is not guarded.TorchConfig().backend_cls
    monkeypatch.setenv("DDP_GUARD_DISABLE", "1")
    assert guarded.GuardedTorchConfig(port_range="nonsense").backend_cls is guarded.TorchConfig().backend_cls


def test_without_rays_private_functions_the_config_warns_and_is_rays_own(guarded, monkeypatch):
    monkeypatch.delattr("ray.train.torch.config.get_address_and_port")
    with pytest.warns(GuardWarning, match="get_address_and_port"):
        assert guarded.GuardedTorchConfig().backend_cls is guarded.TorchConfig().backend_cls


def test_the_strategy_checks_its_arguments(guarded):
    with pytest.raises(TypeError, match="Did you mean 'port_range'"):
        guarded.GuardedRayDDP(port_rang=(20000, 20100))
