"""Autocast in an event loop, where the tasks share the thread's stack of traces.

A task that awaits inside a block leaves the block's interceptor on that stack. So the interceptor
asks at each op for the setting of the task that is running.
"""

import asyncio
from collections.abc import Sequence

import jax
from jax.extend.core import Jaxpr, Primitive, jaxprs_in_params

from gradbridge.adapters._contract import autocast
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._jax.autocast import Autocasting, CastOptions, is_decided, is_marked
from gradbridge.adapters._jax.interceptor import Params, Results, cached_per_jaxpr


def in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def setting_of_task() -> str:
    """The running task's value of `Settings.autocast`."""
    return autocast.current() or "suspended"


class AutocastingByTask(Autocasting):
    """Applies the running task's setting, whichever task has entered the block."""

    @property
    def options(self) -> CastOptions:
        return CastOptions(self._options.settings._replace(autocast=setting_of_task()))

    def is_bypassed(self) -> bool:
        return setting_of_task() == "suspended" or super().is_bypassed()

    def process_primitive(
        self, primitive: Primitive, args: Sequence[jax.Array], params: Params, /
    ) -> Results:
        """Refuse a traced function that may hold the setting of another task.

        JAX caches a trace under the thread's setting, and offers no key that follows the task.
        """
        is_other_task = not self.ended and setting_of_task() != self._options.settings.autocast
        if is_other_task and not is_decided() and any(map(_has_setting, jaxprs_in_params(params))):
            jax.clear_caches()  # this task may just have stored its own trace under that key
            raise BridgeRuntimeError(
                "Another asyncio task is waiting inside gb.amp.autocast, with another setting than "
                "this task's. JAX would share one trace between them of this function, which has "
                "a wrapped call or a block in it. Move the await out of the gb.amp.autocast block."
            )
        return super().process_primitive(primitive, args, params)


@cached_per_jaxpr
def _has_setting(jaxpr: Jaxpr) -> bool:
    """Whether a setting was applied while the jaxpr was traced, by a block or a wrapped call."""
    return any(
        eqn.primitive.name == "gradbridge"
        or is_marked(eqn)
        or any(map(_has_setting, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )
