"""Our Trainer under torchrun, beside the stock trainers in one process on the same global batches."""

import json

import pytest
import torch
from processes import ON_CPUS, PROGRAMS, python, succeeded, torchrun

pytest.importorskip("trl")
transformers = pytest.importorskip("transformers")
families = pytest.importorskip("families")
safetensors = pytest.importorskip("safetensors.torch")
LOGGED = "loss", "grad_norm", "learning_rate", "eval_loss", "eval_mean_logit"
OF_TRL = "entropy", "mean_token_accuracy", "num_tokens", "aux_loss", "rewards/margins", "logps/chosen"
LOGGED += (*OF_TRL, *(f"eval_{name}" for name in OF_TRL))


def weights(folder):
    if (folder / "adapter_config.json").exists():
        return safetensors.load_file(folder / "adapter_model.safetensors")
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    return kind.from_pretrained(folder).state_dict()


def logged(folder):
    entries = json.loads((folder / "log.json").read_text())
    return {(entry["step"], key): entry[key] for entry in entries for key in LOGGED if key in entry}


def test_trainers_equal_one_process(tmp_path):
    """In one test, since the processes take longer to start than to train."""
    model, tokenizer = families.tiny_model("qwen3_moe", num_hidden_layers=2), families.word_tokenizer()
    tokenizer.eos_token, tokenizer.model_input_names = "w2", ["input_ids", "attention_mask"]
    model.save_pretrained(tmp_path / "model"), tokenizer.save_pretrained(tmp_path / "model")
    transformers.AutoModelForSequenceClassification.from_config(model.config).save_pretrained(tmp_path / "classifier")
    program = PROGRAMS / "trainer_cases.py", tmp_path
    succeeded(python(*program, "plain", **ON_CPUS))
    succeeded(torchrun(4, *program, "ours", **ON_CPUS))
    succeeded(torchrun(2, *program, "again", **ON_CPUS))

    runs = [log.parent for way in ("ours", "again") for log in tmp_path.glob(f"{way}/*/log.json")]
    assert len(runs) == 12 + 3
    for run in runs:
        plain, tolerance = tmp_path / "plain" / run.name, 0.02 if run.name == "bf16" else 1e-4
        expected = logged(plain)
        if run == tmp_path / "again" / "sft":  # TRL stores no count of tokens, so a resumed run counts from zero.
            for key in ("num_tokens", "eval_num_tokens"):
                expected[4, key] -= expected[3, "num_tokens"]
        assert logged(run) == pytest.approx(expected, rel=tolerance, abs=1e-5), run
        torch.testing.assert_close(weights(run), weights(plain), rtol=0, atol=tolerance / 10, msg=f"{run}: {{}}".format)
        assert transformers.AutoTokenizer.from_pretrained(run)("w5 w7").input_ids == [5, 7]
    assert (tmp_path / "together" / "adapter_model.safetensors").exists()
    assert not (tmp_path / "alone").exists()
