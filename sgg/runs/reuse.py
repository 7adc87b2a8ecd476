"""The differences between a stored and a requested configuration that cannot change the weights."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from msgspec.structs import replace

from sgg.config.settings import Settings
from sgg.runs.metadata import RunConfig, RunInfo, normalise_code

FP32_DEFAULT_RELEASES = ("0.1.", "0.2.", "0.3.")  # they stored fp32 where the default is auto


def _align_precision(stored: Settings, requested: Settings) -> Settings:
    is_default = (stored.get("precision"), requested.get("precision")) == ("fp32", "auto")
    return stored | {"precision": "auto"} if is_default else stored


@dataclass(frozen=True)
class ReusePolicy:
    defaults: Settings  # a stored run behaves as if it had these, for the settings that it lacks
    detector_defaults: Settings = field(default_factory=dict)
    inference_settings: Collection[str] = ()
    compute_source_digest: Callable[[], str] | None = None  # `RunConfig.code` in release 0.3.0

    def align_run(self, info: RunInfo, requested: RunConfig) -> RunInfo:
        """Return `info`, with the values of `requested` wherever the weights are unaffected."""
        if (stored := info.config).model != requested.model:
            return info
        inference = {name: requested.settings[name] for name in self.inference_settings}
        settings = self.defaults | stored.settings | inference
        aligned = replace(stored, code=normalise_code(stored.code), settings=settings)
        if stored.detector_settings is not None and stored.detector == requested.detector:
            aligned.detector_settings = self.detector_defaults | stored.detector_settings
        if info.versions.get("sgg-suite", "").startswith(FP32_DEFAULT_RELEASES):
            aligned.settings = _align_precision(aligned.settings, requested.settings)
            if aligned.detector_settings and requested.detector_settings:
                pair = aligned.detector_settings, requested.detector_settings
                aligned.detector_settings = _align_precision(*pair)
        differs = aligned.code != requested.code
        if differs and self.compute_source_digest and stored.code == self.compute_source_digest():
            aligned.code = requested.code
        if aligned == stored:
            return info
        return replace(info, config=aligned, trained_config=info.trained_config or stored)
