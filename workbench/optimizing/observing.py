"""Finds a model's regions: it rewrites each `forward`, runs a step, and traces the chain at each site."""

import contextlib
import re
import types
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from workbench.optimizing import layouts, regions, tracing
from workbench.optimizing.consumers import Consumers
from workbench.optimizing.regions import Region
from workbench.optimizing.rewriting import Chain, Forward
from workbench.optimizing.runtime.patching import SIMPLE, Patches, digest, fingerprint, forward_of, rewritten, role_of
from workbench.optimizing.steps import ModelStep
from workbench.optimizing.survey import ForwardSurvey
from workbench.optimizing.tracing import Trace, Untraceable

_NORMS = {"layer_norm", "rms_norm"}


@dataclass
class _SeenUse:
    region: Region
    spec: dict[str, Any]
    fingerprints: list[str] = field(default_factory=list)


@dataclass
class _RewrittenClass:
    """A class whose forward has chains."""

    function: Any
    forward: Forward
    source: str
    uses: dict[int, dict[str, _SeenUse]] = field(default_factory=lambda: defaultdict(dict))
    """The ways in which each chain was called."""


class Observation:
    """What one step showed of a model. The model is left as it was."""

    def __init__(self, step: ModelStep, survey: ForwardSurvey) -> None:
        self._rounded: dict[Hashable, torch.dtype] = {}
        self._observe(step, survey)
        if rounded := self._consumers.rounded:
            self._rounded = rounded
            self._observe(step, survey)
        for head in survey.heads:
            region = self._heads[head.module] = self._shared(regions.of_a_head(head.weight, head.dtype))
            x = torch.empty(head.rows, head.weight.shape[1], device="meta", requires_grad=True)
            with torch.enable_grad():
                region.note([x, head.weight, torch.empty(head.rows, device="meta")], head.module)

    def _observe(self, step: ModelStep, survey: ForwardSurvey) -> None:
        self.left_out: dict[str, str] = {}
        """Why a place has no region, although it has operators that could be fused."""
        self._regions: dict[str, Region] = {}
        self._hosts: dict[type, _RewrittenClass] = {}
        self._heads: dict[str, Region] = {}
        self._refused: dict[str, str] = {}
        self._is_within, self._consumers = False, Consumers()
        with contextlib.ExitStack() as stack:
            stack.callback((patches := Patches()).remove)
            for path, module in step.model.named_modules():
                try:
                    self._watch(module, role_of(path), survey, patches)
                except LookupError as error:
                    self.left_out[type(module).__qualname__] = str(error)
            with step.leaving_no_trace(), self._consumers:
                self._consumers.note(step.run())

    @property
    def regions(self) -> list[Region]:
        return list(self._regions.values())

    def _watch(self, module: torch.nn.Module, role: str, survey: ForwardSurvey, patches: Patches) -> None:
        function = forward_of(module)
        expressions = survey.expressions.get(getattr(function, "__code__", None))  # type: ignore[arg-type]
        if not expressions or all(each.nature != "fusable" for each in expressions.values()):
            return
        if type(module) not in self._hosts:
            forward = Forward(function.__code__, expressions)
            self._hosts[type(module)] = _RewrittenClass(function, forward, forward.source())
        host = self._hosts[type(module)]
        sites = [self._observer(module, role, host, number) for number in range(len(host.forward.chains))]
        if sites:
            patches.put(module, rewritten(module, host.source, f"<{type(module).__qualname__}>", sites))

    def _observer(self, module: torch.nn.Module, role: str, host: _RewrittenClass, number: int) -> Any:
        chain, mark = host.forward.chains[number], fingerprint(module, host.forward.chains[number].attributes)
        (code,) = (
            each for each in compile(chain.function, "<chain>", "exec").co_consts if type(each) is types.CodeType
        )
        statements = types.FunctionType(code, forward_of(module).__globals__)
        origins: list[Any] = [(type(module), role, number, place) for place in range(len(chain.outputs))]
        dtypes = [self._rounded.get(each) for each in origins]
        autocast = next(filter(None, dtypes), None)
        mark = f"{role}:{mark}" if autocast else mark

        def function(*values: Any) -> tuple:
            return tuple(
                each.to(dtype) if dtype else each for each, dtype in zip(statements(*values), dtypes, strict=True)
            )

        place = f"{type(module).__qualname__} ({Path(host.forward.code.co_filename).name}:{chain.line})"

        def observe(*values: Any) -> tuple | None:
            if self._is_within:
                return None
            self._is_within = True
            try:
                if (use := self._use(module, chain, function, values, autocast, host.uses[number])) is None:
                    return None
                use.fingerprints += [mark] * (mark not in use.fingerprints)
                use.region.note(layouts.use_of(use.region, use.spec).arguments(values)[0], place)
                for each, origin in zip(results := function(*values), origins, strict=True):
                    self._consumers.follow(each, origin)
                return results
            except Untraceable as error:
                self.left_out[place] = str(error)
                return None
            finally:
                self._is_within = False

        return observe

    def _use(
        self,
        module: torch.nn.Module,
        chain: Chain,
        function: Any,
        values: tuple,
        autocast: torch.dtype | None,
        uses: dict,
    ) -> _SeenUse | None:
        """Returns how this call uses a region, or None for a single operator, which PyTorch does as well."""
        trace = tracing.trace(function, values)
        if len(trace.operators) < 2 and not _NORMS.intersection(trace.operators):
            return None
        settings = _settings(module, chain, values, trace) | {
            "autocast": autocast and str(autocast).removeprefix("torch.")
        }
        forms = [
            (each.value, each.path, each.tensor.shape, each.tensor.stride(), each.tensor.dtype)
            for each in trace.sources
        ]
        key = repr((trace.lines, trace.numbers, trace.results, forms, settings))
        if key not in uses and key not in self._refused:
            try:
                region, spec = layouts.generalised(trace, function, values, chain.inputs)
                if reason := layouts.use_of(region, spec).arguments(values)[2]:
                    raise Untraceable(reason)
                new = _SeenUse(self._shared(region), spec | settings)
                uses[key] = next(
                    (each for each in uses.values() if (each.region, each.spec) == (new.region, new.spec)), new
                )
            except Untraceable as error:
                self._refused[key] = str(error)
        if key in self._refused:
            raise Untraceable(self._refused[key])
        return uses[key]

    def _shared(self, region: Region) -> Region:
        if region.key not in self._regions:
            alike = sum(re.sub(r"_\d+$", "", each.name) == region.name for each in self.regions)
            region.name += f"_{alike + 1}" * bool(alike)
        return self._regions.setdefault(region.key, region)

    def patches(self, chosen: list[Region]) -> tuple[dict[str, Any], dict[str, str]]:
        """Returns the runtime's spec for these regions, and the text of each rewritten forward by its file's name."""
        hosts, forwards = [], dict[str, str]()
        for kind, host in self._hosts.items():
            sites, used = [], set()
            for number, chain in enumerate(host.forward.chains):
                distinct = {id(each): each for each in host.uses[number].values() if each.region in chosen}.values()
                uses = [
                    {"region": each.region.name, "fingerprints": each.fingerprints} | each.spec for each in distinct
                ]
                uses.sort(key=lambda each: not each["autocast"])
                sites.append({"attributes": chain.attributes, "uses": uses})
                used |= {number} if uses else set()
            if used:
                stem = re.sub(r"\W", "_", kind.__name__, flags=re.ASCII)
                file = f"{stem}_{len(forwards)}.py" if f"{stem}.py" in forwards else f"{stem}.py"
                forwards[file] = host.forward.source(used)
                mark = digest(host.function, is_host=True)
                hosts.append({"class": kind.__qualname__, "digest": mark, "file": file, "sites": sites})
        heads = [{"module": path, "region": each.name} for path, each in self._heads.items() if each in chosen]
        return {"heads": heads, "hosts": hosts}, forwards


def _settings(module: torch.nn.Module, chain: Chain, values: tuple, trace: Trace) -> dict[str, Any]:
    """Returns what a site must check besides its tensors: its plain values, and the modules that it would skip."""
    constants, modules = list[list](), list[list]()
    for place, value in enumerate(values):
        if value is module:
            for path in chain.attributes:
                with contextlib.suppress(AttributeError):
                    inner = module.get_submodule(path).named_modules(prefix=path)
                    modules += [[place, name.split(".")] for name, _ in inner]
        elif isinstance(value, SIMPLE) or (
            torch.is_tensor(value) and all(each.value != place for each in trace.sources)
        ):
            value = value.dtype if torch.is_tensor(value) else value
            is_dtype = isinstance(value, torch.dtype)
            constants.append([place, {"dtype": str(value).removeprefix("torch.")} if is_dtype else value])
        elif isinstance(value, tuple) and all(type(each) is int for each in value):
            constants.append([place, list(value)])
        elif not torch.is_tensor(value) and not (isinstance(value, tuple | list) and all(map(torch.is_tensor, value))):
            raise Untraceable(f"it depends on `{chain.inputs[place]}`, a {type(value).__name__}")
    return {"constants": constants, "modules": modules}
