"""Our Trainer under torchrun, beside the stock trainers in one process on the same global batches."""

import json

import filelock
import pytest
import torch
from jobs import shared_folder
from processes import ON_CPUS, PROGRAMS, python, succeeded, torchrun

pytest.importorskip("trl")
transformers = pytest.importorskip("transformers")
families = pytest.importorskip("families")
safetensors = pytest.importorskip("safetensors.torch")
LOGGED = "loss", "grad_norm", "learning_rate", "eval_loss", "eval_mean_logit"
OF_TRL = "entropy", "mean_token_accuracy", "num_tokens", "aux_loss", "rewards/margins", "logps/chosen"
LOGGED += (*OF_TRL, *(f"eval_{name}" for name in OF_TRL))
RANKS = dict(ours=4, again=2)  # "again" resumes a checkpoint of "ours".
OTHER_CASES = [
    "replicated_and_recomputed",
    "bf16",
    "best_adapter",
    "classifier",
    "sft",
    "dpo",
    "adafactor",
    "routers_loss",
    "stream",
    "sft_with_routers_loss",
    "dpo_with_its_own_reference",
]
SHARDED_CASES = [
    *(
        f"{host}-{case}"
        for host in ("fsdp", "zero2")
        for case in ("full", "bf16", "sft", "packed_base", "dpo_with_its_own_reference", "replicated_and_recomputed")
    ),
    "fsdp-best_adapter",
    "fsdp-own_optimizer_after_evaluating",
    "fsdp_recomputing-sft",
    "fsdp-reward",
    "zero1-full",
    "zero2-best_adapter",
    "zero2_with_its_optimizer-full",
]
RESUMED_CASES = ["full", "sft", "adafactor", "fsdp-full", "fsdp-sft", "zero2-full", "zero2-sft"]
RESUMED_CASES += ["zero2_with_its_optimizer-full"]
CHECKS = ["accelerates_own_state", "frozen_packed_experts", "logs_of_the_load", "refusals", "saving_an_adapter_alone"]
CHECKS += ["padding_gets_no_expert"]


def weights(folder):
    if (folder / "adapter_config.json").exists():
        return safetensors.load_file(folder / "adapter_model.safetensors")
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    return kind.from_pretrained(folder).state_dict()


def logged(folder):
    entries = json.loads((folder / "log.json").read_text())
    return {(entry["step"], key): entry[key] for entry in entries for key in LOGGED if key in entry}


class Runs:
    """The results of `trainer_cases.py`, in a folder that all of xdist's workers share.

    Processes take longer to start than to train. So the first test that needs a way runs, in one set of processes, all
    that the selected tests need of that way.
    """

    def __init__(self, folder, selected, ranks=RANKS, variables=ON_CPUS):
        self.folder = folder
        self.selected = selected
        self.ranks = ranks
        self.variables = variables

    def get(self, way, case):
        for earlier in needs(way, case):
            self.get(*earlier)
        with filelock.FileLock(self.folder / "lock"):
            while not self.has_run(way, case):
                self.run(way)
        failure = self.folder / way / f"{case}.failed"
        assert not failure.exists(), failure.read_text()
        return self.folder / way / case

    def has_run(self, way, case):
        return any((self.folder / way / f"{case}.{end}").exists() for end in ("passed", "failed"))

    def run(self, way):
        """A failure is charged to the case that was running, and a later call runs the cases after it."""
        if not (self.folder / "classifier").exists():
            publish_models(self.folder)
        for earlier_way in {need for run in self.selected if run[0] == way for need, _ in needs(*run)}:
            while self.waiting(earlier_way):
                self.run(earlier_way)
        cases = self.waiting(way)
        program = PROGRAMS / "trainer_cases.py", self.folder, way, *cases
        options = dict(timeout=1500, **self.variables)
        result = python(*program, **options) if way == "plain" else torchrun(self.ranks[way], *program, **options)
        if result.returncode:
            culprit = (self.waiting(way) or cases[-1:])[0]
            (self.folder / way).mkdir(exist_ok=True)
            (self.folder / way / f"{culprit}.failed").write_text(result.stdout[-3000:] + result.stderr[-5000:])

    def waiting(self, way):
        return sorted(case for other, case in self.selected if other == way and not self.has_run(way, case))


def needs(way, case):
    """The runs whose files this one reads, or that it is compared with."""
    if way == "plain":
        return []
    if case in CHECKS:
        return [("plain", "full")] if case == "refusals" else []
    plain = "plain", script_of(case)
    return [plain, ("ours", case)] if way == "again" else [plain]


def script_of(case):
    return case.rpartition("-")[2]


def publish_models(folder):
    torch.manual_seed(0)
    model = families.tiny_model("qwen3_moe", num_hidden_layers=2)
    tokenizer = families.word_tokenizer()
    tokenizer.eos_token = "w2"
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    families.tiny_model("qwen3_moe", num_hidden_layers=2, moe_intermediate_size=32).save_pretrained(folder / "wide")
    for name, labels in (("reward", 1), ("classifier", 2)):
        model.config.num_labels = labels
        transformers.AutoModelForSequenceClassification.from_config(model.config).save_pretrained(folder / name)


def selected_runs(request, fixture):
    """Each of xdist's workers collects all selected tests."""
    selected = set()
    for item in request.session.items:
        if item.path == request.path and fixture in item.fixturenames:
            run = item.callspec.params.get("way", "again"), item.callspec.params["case"]
            selected.update([run], needs(*run))
    return selected


@pytest.fixture(scope="module")
def runs(request):
    return Runs(shared_folder(request, "trainer_cases"), selected_runs(request, "runs"))


@pytest.fixture(scope="module")
def gpu_runs(request):
    """With one GPU, the two ranks share it."""
    return Runs(shared_folder(request, "gpu_trainer_cases"), selected_runs(request, "gpu_runs"), dict(ours=2), {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "case"),
    [
        *(("ours", case) for case in ("full", *OTHER_CASES, *SHARDED_CASES)),
        *(("again", case) for case in RESUMED_CASES),
    ],
)
def test_a_trainer_equals_one_process(way, case, runs):
    assert_equals_one_process(way, case, runs)


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["ours"])
@pytest.mark.parametrize("case", ["full", "sft", "fsdp-full", "fsdp-sft", "fsdp-bf16", "zero2-full", "zero2-bf16"])
def test_a_trainer_over_nccl_equals_one_process(way, case, gpu_runs):
    assert_equals_one_process(way, case, gpu_runs)


@pytest.mark.gpu
def test_batches_wait_for_the_gpu_only_with_a_collator_of_the_users_own(tmp_path):
    succeeded(python(PROGRAMS / "trainer_batches.py", tmp_path))


def assert_equals_one_process(way, case, runs):
    run = runs.get(way, case)
    plain = runs.get("plain", script_of(case))
    tolerance = 0.02 if script_of(case) == "bf16" else 1e-4
    expected = logged(plain)
    if (way, script_of(case)) == ("again", "sft"):  # TRL stores no count of tokens, so a resumed run counts from zero.
        for key in ("num_tokens", "eval_num_tokens"):
            expected[4, key] -= expected[3, "num_tokens"]
    found = logged(run)
    if "with_its_optimizer" in case:  # The engine then steps the scheduler, before transformers reads the rate.
        found |= {key: rate for key, rate in expected.items() if key[1] == "learning_rate"}
    assert found == pytest.approx(expected, rel=tolerance, abs=1e-5)
    rounding = 2**-8 if case == "zero2-bf16" else 0  # DeepSpeed's model itself is in bf16, and is saved so.
    torch.testing.assert_close(
        weights(run), weights(plain), rtol=rounding, atol=tolerance / 10, check_dtype=not rounding
    )
    assert transformers.AutoTokenizer.from_pretrained(run)("w5 w7").input_ids == [5, 7]


@pytest.mark.slow
@pytest.mark.parametrize("case", CHECKS)
def test_a_check_passes_on_every_rank(case, runs):
    assert runs.get("again", case).with_suffix(".passed").exists()
