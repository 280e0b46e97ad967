"""PPO with a value head, in a plain loop: teach a language model to use short words.

    python examples/ppo.py && tensorboard --logdir runs

The loss is returned as named terms, so the lens shows where the policy's and the value's gradients
pull against each other.
"""

import argparse
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

import trl_lens

PROMPT = "the story goes that"
ROLLOUTS, NEW_TOKENS, EPOCHS, CLIP = 4, 12, 2, 0.2


class ActorCritic(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.policy = AutoModelForCausalLM.from_pretrained(name)
        self.value_head = nn.Linear(self.policy.config.hidden_size, 1)
        nn.init.zeros_(self.value_head.weight)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each generated token's log-probability, and the value of the state before it."""
        output = self.policy(tokens, output_hidden_states=True, use_cache=False)
        before = slice(-NEW_TOKENS - 1, -1)
        choices = torch.distributions.Categorical(logits=output.logits[:, before])
        values = self.value_head(output.hidden_states[-1][:, before]).squeeze(-1)
        return choices.log_prob(tokens[:, -NEW_TOKENS:]), values


@dataclass(frozen=True)
class Rollout:
    tokens: Tensor
    log_probabilities: Tensor
    returns: Tensor
    advantages: Tensor


def losses_of(model: ActorCritic, rollout: Rollout) -> dict[str, Tensor]:
    log_probabilities, values = model(rollout.tokens)
    ratio = (log_probabilities - rollout.log_probabilities).exp()
    clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
    return {
        "policy": -torch.min(ratio * rollout.advantages, clipped * rollout.advantages).mean(),
        "value": 0.5 * (values - rollout.returns).square().mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = ActorCritic(arguments.model).eval()  # Dropout would make the first ratio differ from 1.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    prompts = tokenizer([PROMPT] * ROLLOUTS, return_tensors="pt")
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}

    @torch.no_grad()
    def roll_out() -> Rollout:
        tokens = model.policy.generate(
            **prompts, **lengths, do_sample=True, pad_token_id=tokenizer.eos_token_id
        )
        words = [tokenizer.convert_ids_to_tokens(row[-NEW_TOKENS:]) for row in tokens.tolist()]
        rewards = torch.tensor([[-len(word) / 20 for word in row] for row in words])
        print(f"reward {rewards.sum(dim=1).mean():.2f}")
        returns = rewards.flip(1).cumsum(1).flip(1)
        log_probabilities, values = model(tokens)
        advantages = returns - values
        return Rollout(tokens, log_probabilities, returns, advantages - advantages.mean(dim=0))

    with trl_lens.Lens(model, optimizer, save_path="runs/ppo") as lens:
        for step in range(arguments.steps):
            if step % EPOCHS == 0:
                rollout = roll_out()
            losses = losses_of(model, rollout)
            (losses["policy"] + losses["value"]).backward()
            lens.after_backward(losses, replay=partial(losses_of, model, rollout))
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            lens.after_step()


if __name__ == "__main__":
    main()
