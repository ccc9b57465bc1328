"""Random problems, and comparing their outputs and gradients with the oracle's."""

import torch

from ep_moe import AllToAll, SwiGLU, expert_parallel, fused_experts, reference, simulate

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
HALF = torch.bfloat16 if GPU else torch.float16  # the interpreter cannot do bf16
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}
GPT_OSS = SwiGLU(1.702, 7.0, 1.0)
PER_TOKEN = ("x", "ids", "weights", "grad")
FORMS = {
    "stacked": {},
    "paired": dict(paired=True),
    "transposed": dict(transposed=True),
    "paired-transposed": dict(paired=True, transposed=True),
    "biased": dict(biased=True),
    "interleaved": dict(interleaved=True),
    "gpt-oss": dict(interleaved=True, transposed=True, biased=True, activation=GPT_OSS),
}


class Problem:
    """Tensors by argument name, with `grad` for the output's gradient, and the other arguments in `options`."""

    def __init__(self, T, H, I, E, K, dtype=torch.float32, *, paired=False, transposed=False, biased=False, **options):
        def random(*shape, scale=1.0):
            return (torch.randn(*shape, device=DEVICE) * scale).to(dtype)

        def matrices(rows, columns):
            return (
                random(E, columns, rows, scale=columns**-0.5).mT
                if transposed
                else random(E, rows, columns, scale=columns**-0.5)
            )

        scores, ids = torch.rand(T, E, device=DEVICE, dtype=torch.promote_types(dtype, torch.float32)).topk(K)
        self.tensors = dict(x=random(T, H), ids=ids, weights=scores, grad=random(T, H), w2=matrices(H, I))
        width = getattr(options.get("activation"), "parts", 2) * I
        self.tensors |= dict(gate=matrices(I, H), up=matrices(I, H)) if paired else dict(w13=matrices(width, H))
        if biased:
            self.tensors |= dict(b13=random(E, width, scale=0.5), b2=random(E, H, scale=0.5))
        self.options, self.dtype, self.num_experts = options, dtype, E

    def __getitem__(self, name):
        return self.tensors[name]

    def __setitem__(self, name, tensor):
        self.tensors[name] = tensor.to(DEVICE)

    def arguments(self, tensors):
        pair = dict(w13=(tensors["gate"], tensors["up"])) if "gate" in tensors else {}
        return {name: t for name, t in tensors.items() if name not in ("gate", "up", "grad")} | pair | self.options

    def solve(self, function, tensors=None, frozen=(), **extra):
        """The output and every gradient."""
        tensors = {name: t.detach() for name, t in (tensors or self.tensors).items()}
        grad = tensors.pop("grad")
        leaves = {
            name: t.requires_grad_() for name, t in tensors.items() if t.is_floating_point() and name not in frozen
        }
        out = function(**self.arguments(tensors), **extra)
        out.backward(grad.to(out.dtype))
        return {"out": out.detach()} | {name: leaf.grad for name, leaf in leaves.items()}

    def exact(self, oracle=reference.experts, **extra):
        doubled = {name: t.double() if t.is_floating_point() else t for name, t in self.tensors.items()}
        return self.solve(oracle, doubled, **extra)

    def check(self, backend, **extra):
        got = self.solve(fused_experts, backend=backend, **extra)
        assert got["out"].dtype == self.dtype
        want = self.exact(**extra)
        assert_close(got, want, self.dtype)
        with torch.no_grad():  # inference has kernels of its own
            out = fused_experts(**self.arguments(self.tensors), backend=backend)
        assert_close(dict(out=out), dict(out=want["out"]), self.dtype)
        return got

    def share(self, group, tokens_per_rank, kind=AllToAll):
        """One rank's tensors, and its transport."""
        transport = kind(self.num_experts, group)
        mine = transport.local_experts
        return {
            name: t.split(tokens_per_rank)[group.rank()] if name in PER_TOKEN else t[mine]
            for name, t in self.tensors.items()
        }, transport

    def solve_on_ranks(self, tokens_per_rank, backend, kind=AllToAll, **extra):
        """The ranks' results put together. An expert's replicas must agree to the bit."""

        def on_rank(group):
            tensors, transport = self.share(group, tokens_per_rank, kind)
            return self.solve(expert_parallel, tensors, transport=transport, backend=backend, **extra), transport

        results, transports = zip(*simulate(on_rank, len(tokens_per_rank)), strict=True)
        held = [expert for transport in transports for expert in transport.local_experts]
        whole = {name: torch.cat([result[name] for result in results]) for name in results[0]}
        for name in whole.keys() - {"out", *PER_TOKEN}:
            slots, whole[name] = whole[name], whole[name][[held.index(e) for e in range(self.num_experts)]]
            assert torch.equal(slots.nan_to_num(), whole[name][held].nan_to_num())
        return whole


def assert_close(got, want, dtype):
    assert got.keys() == want.keys()
    errors = {name: reference.relative_error(got[name], want[name]) for name in want}
    assert max(errors.values()) <= TOLERANCE[dtype], errors
