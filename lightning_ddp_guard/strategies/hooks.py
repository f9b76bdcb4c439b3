"""``attach``: puts an adapter on a strategy instance, and the hooks through which Lightning reaches it.

The hooks sit between Lightning's class and any subclass of the user's. So code that a subclass runs before
``super().setup_distributed()``, such as setting the master's address, comes before the start-up checks too.
"""

import abc
import contextlib
import copy
import functools
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.compat.lightning import strategy as private
from lightning_ddp_guard.compat.lightning.trees import GUARDED, stock_class_of
from lightning_ddp_guard.compat.torch.groups import STOCK_TIMEOUT
from lightning_ddp_guard.reporting import sentry
from lightning_ddp_guard.strategies.adapter import Adapter
from lightning_ddp_guard.strategies.call import calls
from lightning_ddp_guard.strategies.tensor_order import check_tensor_order

if TYPE_CHECKING:
    import lightning.pytorch as pl
    from lightning.pytorch.strategies import DDPStrategy as _Base
else:
    _Base = abc.ABC  # as Lightning's strategies are: `__class__` can be set only between classes of one layout


def attach(strategy: Any, settings: Settings) -> None:
    """Guard ``strategy``, which may be one of Lightning's own or of a subclass, from its next Trainer call on."""
    if not isinstance(strategy, Hooks):
        strategy.__class__ = _with_hooks(strategy.__class__)
    strategy._guard_adapter = Adapter(strategy, settings)


def can_attach(strategy: Any) -> bool:
    return stock_class_of(type(strategy)).__name__ in GUARDED


@contextlib.contextmanager
def attached(strategy: Any, settings: Settings, default_limit: float) -> Iterator[None]:
    """Guard ``strategy`` in the block, and leave it as it was. What it has been given itself goes before these."""
    cls, timeout, adapter = strategy.__class__, private.timeout_of(strategy), vars(strategy).get("_guard_adapter")
    own_limit = timedelta(seconds=adapter.default_limit) if adapter else timeout
    Adapter.give_back(strategy.launcher)
    private.set_timeout(strategy, timedelta(seconds=default_limit) if own_limit == STOCK_TIMEOUT else own_limit)
    attach(strategy, adapter.settings.falling_back_on(settings) if adapter else settings)
    private.set_timeout(strategy, max(timeout, private.timeout_of(strategy)))  # the backend counts suspended time
    try:
        yield
    finally:
        Adapter.give_back(strategy.launcher)
        private.set_timeout(strategy, timeout)
        del strategy._guard_adapter
        strategy.__class__ = cls
        if adapter:
            strategy._guard_adapter = adapter


class Hooks(_Base):
    """Each does what stock does, and tells the adapter. With no adapter, as under DDP_GUARD_DISABLE, it is stock."""

    _guard_adapter: Adapter | None = None

    @property
    def _guarded(self) -> bool:
        return self._guard_adapter is not None

    @property
    def parallel_devices(self) -> Any:
        """Lightning reads this before it rejects missing GPUs, and calls no hook until after."""
        if self._guard_adapter is not None and self._guard_adapter.awaits_trainer:
            self._guard_adapter.look_for_trainer()
        return super().parallel_devices

    @parallel_devices.setter
    def parallel_devices(self, devices: Any) -> None:
        inherited: Any = super(Hooks, type(self)).parallel_devices
        inherited.fset(self, devices)

    @property
    def launcher(self) -> Any:
        if self._guard_adapter is None:
            return super().launcher
        launcher = super().launcher or private.NoLauncher()
        self._guard_adapter.take_over(launcher)
        return launcher

    def connect(self, model: Any) -> None:
        super().connect(model)
        if self._guard_adapter is not None:
            self._guard_adapter.connected()

    def setup_environment(self) -> None:
        if self._guard_adapter is None:
            return super().setup_environment()
        with self._guard_adapter.setting_up_device():
            if hasattr(super(), "setup_distributed"):
                return super().setup_environment()
            with self._guard_adapter.making_process_group():  # FSDP and ModelParallel make theirs here
                return super().setup_environment()

    def setup_distributed(self) -> None:
        if self._guard_adapter is None:
            return super().setup_distributed()
        with self._guard_adapter.making_process_group():
            return super().setup_distributed()

    def setup(self, trainer: "pl.Trainer") -> None:
        if (call := calls.get(id(self))) and call.is_ddp:
            check_tensor_order(trainer)
        super().setup(trainer)

    def pre_backward(self, closure_loss: Any) -> None:
        super().pre_backward(closure_loss)
        if (call := calls.get(id(self))) and call.gradients:
            call.gradients.start_backward(closure_loss)

    def post_backward(self, closure_loss: Any) -> None:
        super().post_backward(closure_loss)
        if (call := calls.get(id(self))) and call.gradients:
            call.gradients.end_backward()

    def on_exception(self, exception: BaseException) -> None:
        if self._guard_adapter is not None and sentry.is_echo(exception):
            sentry.mute_echoes()
        super().on_exception(exception)

    def teardown(self) -> None:
        if (call := calls.get(id(self))) and call.tracker:
            call.tracker.start_teardown()
        super().teardown()

    def __copy__(self) -> Any:
        """Even a shallow copy needs an adapter of its own."""
        twin = object.__new__(type(self))
        adapter = copy.deepcopy(self._guard_adapter, {id(self): twin})
        twin.__setstate__({**self.__getstate__(), "_guard_adapter": adapter})
        return twin


@functools.cache
def _with_hooks(cls: type) -> type:
    """A twin of ``cls`` that has the hooks. pickle cannot find it by name, so it says how it is made."""

    def reduce(strategy: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (cls,), strategy.__getstate__()

    stock = stock_class_of(cls)
    hooked = type(stock.__name__, (Hooks, stock), {"__reduce_ex__": reduce})
    return hooked if cls is stock else type(cls.__name__, (cls, hooked), {})


def _blank(cls: type) -> object:
    return object.__new__(_with_hooks(cls))
