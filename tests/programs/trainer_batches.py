"""Our Trainer's batches on their way to a busy GPU. usage: trainer_batches.py FOLDER"""

import sys

import torch
import transformers

from ep_moe.integrations import transformers as ours
from ep_moe.integrations.transformers.loading.world import all_ranks

SAMPLES = 4
REUSED = torch.zeros(1, 1, dtype=torch.int64, pin_memory=True)


def into_the_same_memory(samples):
    return dict(input_ids=REUSED.copy_(samples[0]["input_ids"]))


def gpu_is_still_busy(model, collator):
    """After all batches have been fetched. They must have the samples' values."""
    settings = transformers.TrainingArguments(
        sys.argv[1], per_device_train_batch_size=1, train_sampling_strategy="sequential", report_to=[]
    )
    samples = [dict(input_ids=torch.tensor([number])) for number in range(SAMPLES)]
    loader = ours.Trainer(model, settings, collator, samples).get_train_dataloader()
    for _ in range(2):  # The first pass allocates memory, which may wait for the GPU.
        torch.cuda.synchronize()
        torch.cuda._sleep(2 * 10**9)
        batches = list(loader)
    is_busy = not torch.cuda.current_stream().query()
    assert [int(batch["input_ids"]) for batch in batches] == list(range(SAMPLES))
    return is_busy


def main():
    config = transformers.Qwen3MoeConfig(vocab_size=8, hidden_size=64, num_hidden_layers=1, moe_intermediate_size=32)
    model = transformers.Qwen3MoeForCausalLM(config).cuda()
    ours.parallelize(model, all_ranks())
    assert gpu_is_still_busy(model, None)
    assert not gpu_is_still_busy(model, into_the_same_memory)


main()
