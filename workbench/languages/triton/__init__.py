"""Triton kernels are compiled by the real compiler, and interpreted from its IR."""

from typing import Any

from workbench.languages.language import Language, Purpose


class Triton(Language):
    title = "Triton"
    is_written_by_inductor = True
    export_tests = ("conftest.py",)

    def warm_up(self) -> None:
        from workbench.languages.triton import hooks, launch  # noqa: F401

        hooks.warm_up()

    def intercept(self, on_launch: Any, pause: Any, gpu: Any, purpose: Purpose) -> None:
        from workbench.languages.triton import hooks, launch

        if purpose == "start":
            hooks.use_present()
        else:
            hooks.use_absent(gpu, builds_launchers=purpose == "compile ahead")
        hooks.listeners["ttir"] = lambda each: on_launch(launch.TritonLaunch(each))
        hooks.intercept(pause, front_end_only=purpose == "simulate")


LANGUAGE = Triton()
