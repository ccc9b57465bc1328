"""The hosts' private names that the integrations rely on, in one module for each host.

A host may rename any of them in any release. An override of ours would then silently never run, so each integration
checks its host's list when it is imported. These modules import no host themselves.
"""

import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple


class PrivateNames(NamedTuple):
    """One host's list.

    Attributes:
        library: The host's package.
        tested: The releases of it with which the integration has run.
        members: For each module, or class as "module:Class", its members that we call, read or override.
        attributes: For each module, the attributes that its code gives to objects, or looks for on ours. No class
            has these, so they are looked for in the module's source.
    """

    library: str
    tested: str
    members: Mapping[str, tuple[str, ...]]
    attributes: Mapping[str, tuple[str, ...]]

    def require(self) -> None:
        """Raise if the installed release lacks one of the names."""
        missing = list(self._missing())
        if missing:
            raise ImportError(
                f"ep_moe relies on {', '.join(missing)}, which this release of {self.library} lacks; "
                f"upgrade ep_moe, or install a release that it was tested with: {self.tested}"
            )

    def _missing(self) -> Iterator[str]:
        for place, names in self.members.items():
            try:
                owner = pkgutil.resolve_name(place if ":" in place else f"{place}:")
            except (ImportError, AttributeError) as error:
                yield f"{place} ({error})"
                continue
            yield from (f"{place}.{name}" for name in names if not hasattr(owner, name))
        for place, names in self.attributes.items():
            try:
                source = inspect.getsource(importlib.import_module(place))
            except ImportError as error:
                yield f"{place} ({error})"
                continue
            except OSError:  # The host was installed without its source.
                continue
            yield from (f"{name} in {place}" for name in names if not re.search(rf"[.'\"]{name}\b", source))
