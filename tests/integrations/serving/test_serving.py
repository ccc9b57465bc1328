"""Models as users get them: one that ep_moe has tuned, and Granite behind `vllm serve`."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import openai
import pytest
import torch
import transformers
from engines import assert_generates_as, is_ours, layers_of, on_ranks, start_engine, write_model

from ep_moe.cli import main
from ep_moe.cli.run import DEFAULT_MODEL

QUESTION = [dict(role="system", content="Be brief."), dict(role="user", content="What is the capital of France?")]
TOKENS = 6


def test_a_model_that_we_tuned_and_exported(tmp_path):
    before = write_model(tmp_path / "base", "granitemoe")
    (tmp_path / "book.txt").write_text("w5 w17 w9 w3 w42 w11 w12\n" * 20)
    command = f"train {tmp_path}/base --text {tmp_path}/book.txt --steps 3 --length 8 --lr 0.01 --device cpu --ranks 2"
    assert main([*command.split(), "--dtype", "fp32", "--export", f"{tmp_path}/tuned"]) == 0
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned", experts_implementation="eager")
    for name, weight in tuned.named_parameters():
        assert not torch.equal(weight, before.get_parameter(name)), name

    def on_rank(_):
        engine = start_engine(tmp_path / "tuned")
        assert all(map(is_ours, layers_of(engine)))
        assert_generates_as(engine, tuned)

    on_ranks(1, on_rank)


@contextlib.contextmanager
def serving(model, log):
    """Runs `vllm serve` on loopback, and yields a client once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--host=127.0.0.1", f"--port={port}"]
    command += ["--max-model-len=128", "--max-num-seqs=4", "--gpu-memory-utilization=0.3"]
    environment = {name: value for name, value in os.environ.items() if name != "VLLM_ENABLE_V1_MULTIPROCESSING"}
    with log.open("w") as output:
        server = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        while not is_healthy(port):
            assert server.poll() is None, log.read_text()[-10000:]
            time.sleep(0.5)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def is_healthy(port):
    try:
        urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
    except OSError:
        return False
    return True


@pytest.mark.download
def test_granite_streams_a_chat_to_the_openai_client(tmp_path):
    with serving(DEFAULT_MODEL, tmp_path / "log") as client:
        stream = client.chat.completions.create(
            model=DEFAULT_MODEL, messages=QUESTION, temperature=0, max_tokens=TOKENS, logprobs=True, stream=True
        )
        choices = [chunk.choices[0] for chunk in stream if chunk.choices[0].logprobs]
    log = (tmp_path / "log").read_text()
    assert "runs the unquantized experts" in log
    assert "to vLLM's kernels" not in log

    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    plain = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, experts_implementation="eager")
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    text = "".join(choice.delta.content or "" for choice in choices)
    answer = tokenizer.encode(text, add_special_tokens=False)
    with torch.no_grad():
        want = plain(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :].float().log_softmax(-1)
    got = torch.tensor([token.logprob for choice in choices for token in choice.logprobs.content])
    assert len(choices) > 1
    assert want.argmax(1).tolist() == answer
    torch.testing.assert_close(got, want.amax(1), rtol=0, atol=0.1)  # Both run in bf16.
