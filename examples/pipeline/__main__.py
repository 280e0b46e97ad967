"""RLHF under the lens: SFT, a reward model, and GRPO against that reward model.

    python -m examples.pipeline examples/pipeline/config.json && tensorboard --logdir runs
    TRL_CONFIG_PATH=examples/pipeline/config.json accelerate launch -m examples.pipeline

Each stage is a run. If it is killed and started again, it resumes from its last checkpoint.
"""

import argparse
import json
import os
from pathlib import Path

from examples.pipeline.config import Config, read_config
from examples.pipeline.environments import preferences


def main() -> None:
    parser = argparse.ArgumentParser("pipeline", description=__doc__)
    parser.add_argument("config", nargs="?", default=os.environ.get("TRL_CONFIG_PATH"))
    parser.add_argument("--output", type=Path, default=Path("runs/pipeline"))
    arguments = parser.parse_args()
    if not arguments.config:
        parser.error("Name a JSON file of settings, as the argument or in TRL_CONFIG_PATH.")
    path = Path(arguments.config).expanduser()
    try:
        config = read_config(path)
        rows = preferences(config.environment, path.parent)
        _claim(arguments.output, config)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{path}: {error}\n")

    from examples.pipeline.stages import Pipeline  # After the checks, as it takes seconds.

    Pipeline(config, rows, arguments.output.resolve()).run()


def _claim(output: Path, config: Config) -> None:
    """Refuse a folder whose checkpoints come from other settings."""
    record = output / "pipeline.json"
    earlier = json.loads(record.read_bytes()) if record.exists() else vars(config)
    changed = [name for name, value in vars(config).items() if earlier[name] != value]
    if changed and any(output.glob("*/checkpoint-*")):
        raise ValueError(f"{output} was trained with another {changed[0]}. Choose a new --output.")
    output.mkdir(parents=True, exist_ok=True)
    draft = record.with_suffix(f".{os.getpid()}")
    draft.write_text(config.model_dump_json(indent=2))
    draft.replace(record)


if __name__ == "__main__":
    main()
