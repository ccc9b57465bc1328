"""Running a pytest test on simulated ranks."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ep_moe.config import require_positive
from ep_moe.simulation import simulate

Test = Callable[..., Any]


def on_ranks(*world_sizes: int) -> Callable[[Test], Test]:
    """Make a test of each world size, whose body runs on every simulated rank with its `group` argument set.

    Its other arguments are fixtures or parameters as usual, which the ranks share.
    """
    import pytest

    for world_size in world_sizes or (0,):
        require_positive(world_size=world_size)

    def decorate(test: Test) -> Test:
        parameters = dict(inspect.signature(test).parameters)
        if parameters.pop("group", None) is None:
            raise TypeError(f"{test.__name__} needs an argument named group")
        asks_for_size = "world_size" in parameters

        @functools.wraps(test)
        def run(*args: Any, world_size: int, **fixtures: Any) -> None:
            fixtures |= {"world_size": world_size} if asks_for_size else {}
            simulate(lambda group: test(*args, group=group, **fixtures), world_size)

        parameters.setdefault("world_size", inspect.Parameter("world_size", inspect.Parameter.KEYWORD_ONLY))
        vars(run)["__signature__"] = inspect.Signature(list(parameters.values()))
        return pytest.mark.parametrize("world_size", world_sizes, ids="{} ranks".format)(run)

    return decorate
