"""Rewards and preferences that teach nothing, or the wrong thing."""

import copy
from typing import Any

from benchmarks.diagnosis.faults.fault import LATER, Site, fault


@fault("rl-no-signal", kind="grpo")
def reward_ignores_the_completion(site: Site) -> None:
    def by_prompt(prompts: list[str], **_: Any) -> list[float]:
        return [float(sum(map(ord, prompt)) % 7) for prompt in prompts]

    site.run.parts["reward_funcs"] = by_prompt


@fault("rl-no-signal", onset=LATER, kind="rloo", arguments={"beta": 0.0}, rate=1e-3)
def grader_goes_down(site: Site) -> None:
    def graded(completions: list[str], **_: Any) -> list[float]:
        return [float(len(text) * (site.run.step < LATER)) for text in completions]

    site.run.parts["reward_funcs"] = graded


@fault("rl-no-signal", kind="grpo", steps=14)
def truncated_completions_masked(site: Site) -> None:
    site.run.arguments["mask_truncated_completions"] = True
    site.run.arguments["generation_kwargs"] = {"min_new_tokens": 5}


@fault("dpo-stuck", kind="dpo", rate=1e-4)
def reference_shares_the_weights(site: Site) -> None:
    model = site.run.model
    site.run.parts["ref_model"] = copy.deepcopy(model, {id(p): p for p in model.parameters()})


@fault("dpo-stuck", kind="dpo", rate=1e-4)
def beta_is_zero(site: Site) -> None:
    site.run.arguments["beta"] = 0.0


@fault("dpo-stuck", kind="dpo", rate=1e-4, lora=True)
def difference_truncated(site: Site) -> None:
    for row in site.run.rows:
        row["rejected"] = row["chosen"] + row["rejected"]
    site.run.arguments["max_length"] = 18


@fault("dpo-likelihood-falling", kind="dpo", primed=True, rate=2e-5, steps=30)
def similar_pairs_at_a_high_rate(site: Site) -> None:
    for row in site.run.rows:
        row["rejected"] = row["chosen"].replace(" so ", " so so ").replace("= ", "= 1")
    site.run.rate = 1e-2


_SUSTAINED = {"lr_scheduler_type": "constant", "per_device_train_batch_size": 16}


@fault("entropy-collapse", kind="grpo", steps=50, rate=5e-4, arguments=_SUSTAINED)
def policy_collapses(site: Site) -> None:
    def one_word(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [-float(sum(ids)) / len(ids) for ids in completion_ids]

    site.run.parts["reward_funcs"] = one_word
    site.run.rate = 2e-2


@fault("kl-runaway", kind="grpo", primed=True, steps=25, rate=1e-4, arguments={"beta": 0.02})
def policy_unleashed(site: Site) -> None:
    site.run.arguments["beta"] = 1e-6
    site.run.rate = 2.5e-2
