"""The Lens tab of TensorBoard.

An entry point that fails to import takes all of TensorBoard down, and an error in `load` only this
tab. So everything but the loader is imported there.
"""

from argparse import ArgumentParser

from tensorboard.plugins import base_plugin

__all__ = ["LensLoader"]


class LensLoader(base_plugin.TBLoader):  # type: ignore[misc]
    def define_flags(self, parser: ArgumentParser) -> None:
        parser.add_argument_group("trl-lens").add_argument(
            "--trl_lens_allow_control",
            action="store_true",
            help="Let anybody who can open the Lens tab steer the runs that allow it.",
        )

    def load(self, context: base_plugin.TBContext) -> base_plugin.TBPlugin:
        from tb_plugin.plugin import LensPlugin
        from tb_plugin.run_catalog import RunCatalog, folders_in

        flags = context.flags
        catalog = RunCatalog(folders_in(flags.logdir, flags.logdir_spec))
        return LensPlugin(catalog, allow_control=flags.trl_lens_allow_control)
