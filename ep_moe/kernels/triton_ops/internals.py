"""All that we rely on of Triton's private names and behaviour, which is what makes a launch cheap.

    How Triton specialises a kernel for its arguments. `specialize` repeats those rules.
    `JITFunction.run`, `.fn` and `.params`; a compiled kernel's `.run`, `.function` and `.packed_metadata`.
    The `.launch` and the scratch sizes of NVIDIA's launcher. A release that changes them loses only a shortcut.
    The wrapper in that `.launch` which expands descriptors by `make_tensordesc_arg`. It too is only a shortcut.
    The knobs for interpreting, debugging, instrumenting and profiling, and the driver's `get_current_stream`.
    That a `TensorDescriptor` checks its arguments in `__post_init__`.

`tests/kernels/test_launch_cache.py` compares these with the installed Triton. The names of Gluon that differ between
releases are in `hopper_ops.compat`, because plain Triton must work without Gluon.
"""

import copy
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ep_moe.kernels.triton_ops.tensor_maps import Described, Expander, with_descriptors

INTERPRETED: bool = triton.knobs.runtime.interpret
_runtime_knobs = triton.knobs.runtime
_compilation_knobs = triton.knobs.compilation
_launch_hooks = triton.knobs.runtime.launch_enter_hook

# For the arguments of one launch, this gives all that Triton compiles for, and the values for the launcher.
Specializer = Callable[..., tuple[tuple[object, ...], list[Any]]]
_specializers: dict[tuple[object, ...], Specializer] = {}


class Launcher(NamedTuple):
    """Launch by `run(x, y, z, stream, *fixed, *arguments)`. If `packs_arguments`, those go in as one tuple.

    The arguments must first pass through `expand_descriptors` if it has `expanders`, or else `with_descriptors` if it
    `takes_descriptors`.
    """

    run: Callable[..., None]
    fixed: tuple[object, ...]
    packs_arguments: bool
    current_stream: Callable[[int], int]
    compiled: object  # The function's handle is valid only while this lives.
    takes_descriptors: bool
    expanders: tuple[tuple[int, Expander], ...] = ()  # Each has its descriptor's position, and the last comes first.


class SkipChecks:
    """A first base for a subclass of `TensorDescriptor`, whose slow checks our callers have made already."""

    def __post_init__(self) -> None:
        pass


def specialize(kernel: triton.JITFunction, args: tuple[Any, ...]) -> tuple[tuple[object, ...], list[Any]]:
    """All that Triton compiles `kernel` for, and `args` with an address in place of each tensor."""
    key = (kernel.fn, *map(type, args))
    specializer = _specializers.get(key)
    if specializer is None:
        specializer = _specializers[key] = _write_specializer(kernel, args)
    return specializer(*args)


def _write_specializer(kernel: triton.JITFunction, args: tuple[Any, ...]) -> Specializer:
    """A function for arguments of these types. A loop over them would cost more than the launch itself.

    Whether a profiler listens is among the traits, so that no remembered launcher can match while one does.
    """
    names = [f"arg{position}" for position in range(len(args))]
    traits = ["identity", "runtime.debug", "compilation.instrumentation_mode", "not hooks.calls"]
    values = []
    for name, parameter, arg in zip(names, kernel.params, args, strict=False):
        value = name
        if parameter.is_constexpr:
            traits.append(name)
        elif isinstance(arg, Tensor):
            value = f"{name}_address"
            traits += f"{name}.dtype", f"({value} := {name}.data_ptr()) % 16 == 0"
        elif isinstance(arg, Described):
            traits += f"{name}.base.dtype", f"{name}.geometry.traits"
        elif arg is not None:
            traits += f"-(2**31) <= {name} < 2**31", f"{name} < 2**63"
            if not parameter.do_not_specialize:
                traits += f"{name} == 1", f"{name} % 16 == 0"
        values.append(value)
    if torch.version.hip:
        traits.append(f"*amd_traits(({', '.join(names)},))")
    source = f"lambda {', '.join(names)}: (({', '.join(traits)}), [{', '.join(values)}])"
    outer = dict(runtime=_runtime_knobs, compilation=_compilation_knobs, hooks=_launch_hooks, amd_traits=_amd_traits)
    return eval(source, outer | dict(identity=object()))


def _amd_traits(args: tuple[Any, ...]) -> list[str]:
    """Triton's AMD backend has rules of its own, such as 32-bit offsets into a storage of under 2 GiB."""
    from triton.backends.amd.compiler import HIPBackend

    return [HIPBackend.get_tensor_specialization(arg, align=True) for arg in args if isinstance(arg, Tensor)]


def dispatch(kernel: triton.JITFunction, grid: tuple[int, ...], args: tuple[object, ...], options: dict) -> Any:
    """Launch by Triton's own way, which compiles if it must. Returns the compiled kernel."""
    return kernel.run(*with_descriptors(args), grid=grid, warmup=False, **options)


def launcher_of(compiled: Any, args: tuple[object, ...]) -> Launcher | None:
    """What launches `compiled` again. None while a profiler listens, since only Triton's dispatch tells it."""
    if _launch_hooks.calls:
        return None
    fixed = compiled.function, compiled.packed_metadata, None, None, None
    takes_descriptors = any(isinstance(arg, Described) for arg in args)
    usual = Launcher(
        compiled.run, fixed, False, triton.runtime.driver.active.get_current_stream, compiled, takes_descriptors
    )
    shortcut = _shortcut(usual)
    if shortcut is None:
        return usual
    try:
        return _without_wrapper(shortcut, with_descriptors(args)) or shortcut
    except Exception:  # A release whose wrapper is built in another way may fail the probe in any way.
        return shortcut


def _shortcut(usual: Launcher) -> Launcher | None:
    """The function that Triton's launcher forwards to, if forwarding is all that it does for this kernel.

    Releases order that function's arguments differently. So a copy of the launcher is called with markers, twice, and
    what it forwards shows the order, and that all else is constant.
    """
    launcher: Any = usual.run
    scratch_sizes = [getattr(launcher, name, None) for name in ("global_scratch_size", "profile_scratch_size")]
    if scratch_sizes != [0, 0] or not hasattr(launcher, "launch") or _compilation_knobs.instrumentation_mode:
        return None
    grid_and_stream = object(), object(), object(), object()
    arguments = object(), object()
    forwarded: list[tuple[object, ...]] = []
    try:
        probe = copy.copy(launcher)
        probe.launch = lambda *args: forwarded.append(args)
        for _ in range(2):
            probe(*grid_and_stream, *usual.fixed, *arguments)
    except (AttributeError, TypeError):  # This launcher looks into its arguments, or cannot be copied.
        return None
    if len(forwarded) != 2 or forwarded[0] != forwarded[1] or forwarded[0][:4] != grid_and_stream:
        return None
    rest = forwarded[0][4:]
    if rest[-1:] == (arguments,):
        shortcut = usual._replace(run=launcher.launch, fixed=rest[:-1], packs_arguments=True)
    elif rest[-2:] == arguments:
        shortcut = usual._replace(run=launcher.launch, fixed=rest[:-2])
    else:
        return None
    return None if any(marker in shortcut.fixed for marker in grid_and_stream) else shortcut


def _without_wrapper(shortcut: Launcher, args: list[object]) -> Launcher | None:
    """The C function behind the wrapper that Triton gives a kernel with descriptors, if that only expands them.

    A copy of the wrapper is called with markers, and records both what it expands and what it forwards.
    """
    wrapper = shortcut.run
    if not isinstance(wrapper, types.FunctionType):
        return None
    names = wrapper.__globals__ | dict(inspect.getclosurevars(wrapper).nonlocals)
    make_arguments = names["make_tensordesc_arg"]
    # From 3.8 on it has a third parameter, which NVIDIA's backend ignores.
    if list(inspect.signature(make_arguments).parameters)[2:] not in ([], ["_"]):
        return None

    markers = tuple(object() for _ in args)
    expanders: dict[int, Expander] = {}
    forwarded: list[tuple[Any, ...]] = []

    def record_expansion(marker: object, metadata: object, *ignored: object) -> list[object]:
        expanders[markers.index(marker)] = lambda descriptor: make_arguments(descriptor, metadata, *ignored)
        return [(marker, "map"), (marker, "sizes")]

    probe = _rebound(wrapper, make_tensordesc_arg=record_expansion, launcher=lambda *args: forwarded.append(args))
    leading = (object(), object(), object(), object(), *shortcut.fixed)
    if shortcut.packs_arguments:
        probe(*leading, markers)
        forwarded = [(*call[:-1], *call[-1]) for call in forwarded]
    else:
        probe(*leading, *markers)

    expected = [*leading]
    for position, marker in enumerate(markers):
        expected += [(marker, "map"), (marker, "sizes")] if position in expanders else [marker]
    if forwarded != [tuple(expected)]:
        return None
    # Without TMA a descriptor expands into its tensor, which must not be remembered.
    if any(isinstance(value, Tensor) for i, expander in expanders.items() for value in expander(args[i])):
        return None
    return shortcut._replace(run=names["launcher"], expanders=tuple(sorted(expanders.items(), reverse=True)))


def _rebound(function: types.FunctionType, **values: object) -> types.FunctionType:
    """A copy of `function` that sees `values` in place of the outer variables with those names."""
    code = function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    for name in cells.keys() & values.keys():
        cells[name] = types.CellType(values[name])
    return types.FunctionType(code, function.__globals__ | values, closure=tuple(cells.values()))
