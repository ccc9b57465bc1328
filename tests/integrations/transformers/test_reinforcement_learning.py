"""transformers models: skipping padding, recording and replaying the routing, and streaming the weights."""

import copy

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from ep_moe import Placement, simulate
from ep_moe.testing import on_ranks
from ep_moe.training import LoadMeter

families = pytest.importorskip("families")
ours = pytest.importorskip("ep_moe.integrations.transformers")

TOKENS = torch.arange(18).view(2, 9) * 7 % 61 + 3
MASK = torch.tensor([[1] * 9, [0] * 4 + [1] * 5])


def model_of(family, **changes):
    model = families.tiny_model(family, num_hidden_layers=2, **changes)
    model.set_experts_implementation("ep_moe")
    return model


def recorded(model, **inputs):
    with ours.record_routing(model) as record:
        logits = model(TOKENS, **inputs).logits
    return logits, record.ids


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "granitemoe", "gemma4_text"])
def test_replay_steers_every_layer_and_its_own_choices_change_nothing(family):
    model = model_of(family)
    logits, ids = recorded(model)
    assert (*ids.shape[:2], ids.shape[3]) == (2, 9, 2)
    with ours.replay_routing(model, ids):
        assert torch.equal(model(TOKENS).logits, logits)
    with ours.replay_routing(model, others := (ids + 1) % 6):
        assert torch.equal(recorded(model)[1], others)
    assert torch.equal(model(TOKENS).logits, logits)


def test_replayed_weights_and_gradients_are_the_current_routers():
    """DeepSeek-V2 takes its weights from scores that are zero outside the groups that it would choose now."""
    model = model_of("deepseek_v2", n_group=3, topk_group=1, topk_method="group_limited_greedy")
    ids, twin = torch.tensor([0, 5]).expand(2, 9, 1, 2), copy.deepcopy(model)
    block = twin.model.layers[1].mlp

    def by_hand(_, args):
        scores = (args[0] @ block.gate.weight.T).softmax(-1)
        return args[0], ids.reshape(-1, 2), scores[:, [0, 5]] * twin.config.routed_scaling_factor

    block.experts.register_forward_pre_hook(by_hand)
    with ours.replay_routing(model, ids):
        losses = [m(TOKENS, labels=TOKENS).loss for m in (model, twin)]
    sum(losses).backward()
    torch.testing.assert_close([losses[0], gradients(model)], [losses[1], gradients(twin)])


@pytest.mark.parametrize("way", ["reentrant", "not reentrant", "wrapper"])
def test_a_recomputation_is_steered_as_its_own_forward_was(way):
    plain = model_of("qwen3_moe").train()
    model, (_, ids) = copy.deepcopy(plain), recorded(plain)
    if way == "wrapper":
        model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    else:
        model.gradient_checkpointing_enable(dict(use_reentrant=way == "reentrant"))
    for m in (model, plain):
        losses = [m(TOKENS, labels=TOKENS, use_cache=False).loss]
        for shift, mask in ((1, MASK), (2, MASK.flip(0))):
            with ours.replay_routing(m, (ids + shift) % 6), ours.skip_padding(m):
                losses.append(m(TOKENS, mask, labels=TOKENS, use_cache=False).loss)
        losses.pop().backward()
        with ours.replay_routing(m, (ids + 3) % 6):
            sum(losses).backward()
    torch.testing.assert_close(gradients(model), gradients(plain))


def test_what_cannot_be_steered_is_refused():
    model = model_of("mixtral")
    ids = recorded(model)[1]
    with ours.replay_routing(model, ids):
        for is_reentrant in (False, True):
            with pytest.raises(NotImplementedError, match="would recompute with other routing"):
                checkpoint(lambda _: model(TOKENS), torch.ones(1, requires_grad=True), use_reentrant=is_reentrant)
        for recomputes_nothing in (torch.no_grad(), torch.inference_mode(), torch.autograd.graph.save_on_cpu()):
            with recomputes_nothing:
                model(TOKENS)
        with pytest.raises(ValueError, match="the batch has 1 sequences, but the replayed ids have 2"):
            model(TOKENS[:1])
        with pytest.raises(NotImplementedError, match=r"call model\.generate instead"):
            ours.generate(model, [[3]])
    for wrong, message in ((ids[0], r"must be integers \[batch, positions, 2, K\]"), (ids + 6, "from -1 to 5")):
        with pytest.raises(ValueError, match=message):
            ours.replay_routing(model, wrong)
    phi = model_of("phimoe")
    with (
        ours.replay_routing(phi, (recorded(phi)[1] + 1) % 6),
        pytest.raises(NotImplementedError, match="no plain top-k"),
    ):
        phi(TOKENS)


def test_a_rollouts_record_is_what_a_forward_chooses_though_the_ranks_end_apart():
    plain = model_of("qwen3_moe")

    def on_rank(group):
        model, new = ours.parallelize(copy.deepcopy(plain), group), 2 + 3 * group.rank()
        with ours.record_routing(model) as record:
            return model.generate(TOKENS, max_new_tokens=new, min_new_tokens=new, do_sample=False), record.ids

    for sequences, ids in simulate(on_rank, 2):
        with ours.record_routing(plain) as record:
            want = plain(sequences).logits
        assert torch.equal(ids, record.ids[:, :-1])  # the last token was never fed
        with ours.replay_routing(plain, ids):
            torch.testing.assert_close(plain(sequences).logits, want)


@on_ranks(2)
def test_skipped_padding_sends_nothing_and_changes_no_loss(group):
    torch.manual_seed(0)
    model = ours.parallelize(model_of("qwen3_moe"), group)
    twin, meter, labels = copy.deepcopy(model), LoadMeter(model), TOKENS.masked_fill(MASK.cumsum(1) < 2, -100)
    with ours.skip_padding(model):
        losses = [m(TOKENS, MASK, labels=labels).loss for m in (model, twin)]
    sum(losses).backward()
    torch.testing.assert_close([losses[0], gradients(model)], [losses[1], gradients(twin)])
    assert model.model.layers[0].mlp.experts.transport.traffic.assignments == 2 * MASK.sum()
    assert [load.sum() for load in meter.take(group).values()] == [2 * 2 * MASK.sum()] * 2


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "granitemoe", "deepseek_v3"])
def test_the_streamed_weights_are_those_of_a_plain_checkpoint(family, tmp_path):
    from safetensors.torch import load_file

    (plain := model_of(family)).save_pretrained(tmp_path)

    def on_rank(group):
        model = ours.parallelize(copy.deepcopy(plain), group, placement=Placement([[5, 0, 1], [], [2, 0, 4, 3]]))
        return dict(ours.whole_weights(model))

    for weights in simulate(on_rank, 3):
        torch.testing.assert_close(weights, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_an_open_slot_gets_the_routers_best_other_expert(family):
    model = model_of(family, num_experts_per_tok=3)
    own = recorded(model)[1]
    given = torch.rand(*own.shape[:3], 6).topk(3).indices.masked_fill(torch.rand(own.shape) < 0.5, -1)
    given[0] = torch.stack([own[0, ..., 1], *[torch.full_like(own[0, ..., 0], -1)] * 2], -1)
    with ours.replay_routing(model, given):
        taken = recorded(model)[1]
    assert torch.equal(taken.where(given >= 0, -1).long(), given)
    assert taken.sort().values.diff().all()
    assert torch.equal(taken[0].sort().values, own[0].sort().values)


@pytest.mark.parametrize("options", [{}, dict(num_return_sequences=3, eos_token_id=list(range(20, 40)))], ids=str)
def test_a_record_follows_a_beam_search(options):
    model = model_of("qwen3_moe")
    with ours.record_routing(model) as record:
        sequences = model.generate(TOKENS, num_beams=3, max_new_tokens=6, **options)
    result = model.generate(TOKENS, num_beams=3, max_new_tokens=6, return_dict_in_generate=True, **options)
    assert torch.equal(sequences, result.sequences)
    with ours.record_routing(model) as afresh:
        model(sequences[:, :-1])
    was_fed = torch.arange(sequences.shape[1] - 1) < 8 + (result.beam_indices >= 0).sum(1, keepdim=True)
    assert torch.equal(record.ids, afresh.ids.where(was_fed[..., None, None], -1))
