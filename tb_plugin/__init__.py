"""The Lens tab of TensorBoard.

An entry point that fails to import takes all of TensorBoard down, and an error in `load` only this
tab. So everything but the loader is imported there.
"""

from tensorboard.plugins import base_plugin

__all__ = ["LensLoader"]


class LensLoader(base_plugin.TBLoader):  # type: ignore[misc]
    def load(self, context: base_plugin.TBContext) -> base_plugin.TBPlugin:
        from tb_plugin.library import Library, folders_in
        from tb_plugin.plugin import LensPlugin

        flags = context.flags
        return LensPlugin(Library(folders_in(flags.logdir, flags.logdir_spec)))
