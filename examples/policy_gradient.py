"""Teaches a model to write digits, by policy gradient, while its rollout engine is being killed.

    python examples/policy_gradient.py --steps 10

transformers trains, and Bulkhead samples. Every step ends with a weight update. In every third step
the executor gets SIGKILL in mid-rollout, and the loop has no code to deal with that.
"""

import argparse
import os
import signal
import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bulkhead import Engine

PROMPT = "The answer is"
SAMPLING = {"temperature": 1.0, "max_new_tokens": 8, "ignore_eos": True}


def reward(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(len(text), 1)


def kill_executor(engine: Engine) -> None:
    [executor] = [actor for actor in engine.status()["actors"] if actor["role"] == "executor"]
    os.kill(executor["pid"], signal.SIGKILL)


def roll_out(engine: Engine, prompt: list[int], count: int, seed: int, kill: bool) -> list[dict]:
    results, sampling = {}, SAMPLING | {"n": count, "sampling_seed": seed}
    for event in engine.generate(input_ids=prompt, sampling_params=sampling, stream=True):
        if kill and not results:
            kill_executor(engine)
        results[event["index"]] = event
    return list(results.values())


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rollouts", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    args = parser.parse_args(arguments)

    policy = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    optimizer = torch.optim.Adam(policy.parameters(), lr=args.learning_rate)
    prompt = AutoTokenizer.from_pretrained(args.model).encode(PROMPT)
    flags = {"dtype": "float32", "context_length": 64, "max_total_tokens": 4096}

    with Engine(args.model, **flags) as engine, tempfile.TemporaryDirectory() as folder:
        for step in range(args.steps):
            rollouts = roll_out(engine, prompt, args.rollouts, step, kill := step % 3 == 1)
            rewards = torch.tensor([reward(rollout["text"]) for rollout in rollouts])
            version = rollouts[0]["meta_info"]["weight_version"]
            note = ", executor killed" if kill else ""
            print(f"step {step}: weights {version}, reward {rewards.mean():.3f}{note}", flush=True)

            ids = torch.tensor([prompt + rollout["output_ids"] for rollout in rollouts])
            logprobs = policy(ids).logits[:, len(prompt) - 1 : -1].log_softmax(-1)
            sampled = logprobs.gather(-1, ids[:, len(prompt) :, None]).sum((1, 2))
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            (-advantages * sampled).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

            # Two folders take turns, so that a failed update can go back to the one that serves.
            checkpoint = os.path.join(folder, str(step % 2))
            policy.save_pretrained(checkpoint)
            engine.update_weights_from_disk(checkpoint, weight_version=f"step-{step}")


if __name__ == "__main__":
    main()
