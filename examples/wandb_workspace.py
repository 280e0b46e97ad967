"""Adds a view to a W&B project, with the lens's panels in order and the verdict first.

pip install wandb-workspaces
python examples/wandb_workspace.py ENTITY PROJECT
"""

import argparse
from typing import Any

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

STEP = "train/global_step"
SCALARS = ("loss", "grad_norm", "update_ratio")
FIGURES = ("progress/loss", "gradients/map", "surface/3d", "updates/ratio")


def workspace_for(entity: str, project: str) -> Any:
    sections = {
        "Diagnosis": [
            panels.MediaBrowser(title="Verdict", media_keys=["lens/diagnosis"]),
            panels.WeavePanelSummaryTable(table_name="lens/findings"),
        ],
        "Each step, and the maximum since the last row": [
            panels.LinePlot(title=name, x=STEP, y=[f"lens/{name}", f"lens/{name}_max"])
            for name in SCALARS
        ],
        "By layer": [
            panels.LinePlot(title=name, x=STEP, metric_regex=f"^lens/layers/{name}/", log_y=True)
            for name in ("grad_norm", "grad_norm_max", "update_ratio")
        ],
        "Figures": [panels.MediaBrowser(media_keys=[f"lens/{name}"]) for name in FIGURES],
        "Report": [
            panels.MediaBrowser(media_keys=["lens/report"]),
            panels.WeavePanelSummaryTable(table_name="lens/not_measured"),
        ],
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="trl-lens",
        sections=[
            workspaces.Section(name=name, panels=own, is_open=True)
            for name, own in sections.items()
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entity")
    parser.add_argument("project")
    arguments = parser.parse_args()
    print(workspace_for(arguments.entity, arguments.project).save().url)


if __name__ == "__main__":
    main()
