"""Gluon is Triton's explicit dialect: a kernel chooses its own layouts, shared memory, barriers and partitions."""

from typing import Any

from workbench.languages.language import Language, Purpose


class Gluon(Language):
    title = "Gluon"
    markers = frozenset({"gluon"})
    vendors = ("nvidia",)
    extends = "triton"
    is_written_by_inductor = True
    export_tests = ("conftest.py",)

    def warm_up(self) -> None:
        import triton.experimental.gluon.language.nvidia.hopper  # noqa: F401

        from workbench.languages.gluon import launch  # noqa: F401

    def intercept(self, on_launch: Any, pause: Any, gpu: Any, purpose: Purpose) -> None:
        from workbench.languages.gluon import launch
        from workbench.languages.triton import hooks

        hooks.listeners["ttgir"] = lambda each: on_launch(launch.GluonLaunch(each))


LANGUAGE = Gluon()
