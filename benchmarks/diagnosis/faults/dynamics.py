"""Training that is numerically sound, but does not improve or gets worse."""

import random
from typing import Any

import torch

from benchmarks.diagnosis.corpus import VOCABULARY
from benchmarks.diagnosis.faults.fault import LATER, Site, fault
from benchmarks.diagnosis.workload import HELD_OUT_ROWS


@fault("lr-too-high", kind="sft")
def adam_rate_too_high(site: Site) -> None:
    site.run.rate = 0.3


@fault("lr-too-high", steps=22, rate=0.3, arguments={"optim": "sgd", "max_grad_norm": 0})
def sgd_rate_too_high(site: Site) -> None:
    site.run.rate = 15


@fault("lr-too-low", steps=42, arguments={"lr_scheduler_type": "constant"})
def rate_too_low(site: Site) -> None:
    site.run.rate = 2e-5


@fault("lr-too-low", kind="loop", steps=22)
def rate_far_too_low(site: Site) -> None:
    site.run.rate = 1e-7


@fault("plateau", steps=90)
def labels_are_noise(site: Site) -> None:
    generator = random.Random(site.run.seed)
    for row in site.run.rows:
        row["labels"] = [generator.randrange(VOCABULARY) for _ in row["labels"]]


@fault("getting-worse", onset=50, steps=80, arguments={"lr_scheduler_type": "constant"})
def labels_drift_into_noise(site: Site) -> None:
    def corrupt(_: Any, args: Any, batch: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        labels, share = batch["labels"], min((site.run.step - 50) / 20, 1)
        noise = torch.randint_like(labels, VOCABULARY)
        wrong = (torch.rand_like(labels, dtype=torch.float) < share) & (labels >= 0)
        return args, batch | {"labels": noise.where(wrong, labels)}

    site.run.model.register_forward_pre_hook(corrupt, with_kwargs=True)


@fault("saddle", kind="loop", steps=24, lens={"enable_3d": True})
def gate_and_head_start_near_zero(site: Site) -> None:
    model = site.run.model
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(1e-6 * torch.randn_like(head.weight))
    gate = model.gate = torch.nn.Parameter(head.weight.new_tensor(1e-6))
    head.register_forward_pre_hook(lambda _, inputs: (gate * inputs[0],))
    for parameter in model.parameters():
        parameter.requires_grad = parameter is gate or parameter is head.weight
    site.run.parts["optimizers"] = torch.optim.SGD([gate, head.weight], 0.05), None


_EVALUATED = {
    "eval_strategy": "steps",
    "eval_steps": 10,
    "save_strategy": "steps",
    "save_steps": 20,
}


@fault("overfitting", steps=80, rate=1e-2, arguments=_EVALUATED)
def too_little_data(site: Site) -> None:
    site.run.rows = site.run.rows[:8] + site.run.rows[-HELD_OUT_ROWS:]


def _two_terms(weight: float, shift: int) -> dict[str, Any]:
    def loss_of(model: Any, batch: Any) -> dict[str, Any]:
        outputs = model(**batch)
        other = torch.nn.functional.cross_entropy(
            outputs.logits[:, :-shift].mT, batch["labels"][:, shift:]
        )
        return {"next_token": outputs.loss, "other": weight * other}

    return {"loss_of": loss_of}


@fault("objective-conflict", kind="loop", methods=_two_terms(0.3, 2))
def term_with_the_wrong_sign(site: Site) -> None:
    site.run.methods = _two_terms(-0.9, 1)


@fault("objective-conflict", kind="loop")
def term_swamps_the_task(site: Site) -> None:
    site.run.methods = _two_terms(500, 2)


@fault("expert-collapse", onset=LATER, place="block")
def router_collapses(site: Site) -> None:
    router = site.block.mlp.gate

    def collapse() -> None:
        if site.run.step >= LATER:
            router.weight.detach().zero_()

    site.run.each_step.append(collapse)
