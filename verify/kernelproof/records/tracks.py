"""A track is a kind of machine. Scores are ranked, and reruns count, only within one."""

import re
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Track:
    name: str  # in paths and records
    label: str = field(compare=False)  # as `gpu` in a result
    title: str = field(compare=False)  # in a sentence
    peaks: tuple[float, float] | None = None  # the data sheet's bytes and dense BF16 FLOPs in a nanosecond
    rerun_tolerance: float = 0.05  # two H200 machines differ by about 4%
    baseline_drift: float = 0  # by how much the machine's own pace may change during a run

    def floor_ns(self, byte_count: float, flops: float) -> float | None:
        """None where the peak rates are not known, or there is no work."""
        return (max(byte_count / self.peaks[0], flops / self.peaks[1]) or None) if self.peaks else None


H200 = Track("h200", "H200", "an H200", peaks=(4800, 989_000))
# A laptop's clock follows its temperature and its battery, and other programs share its cores.
CPU = Track("cpu", "CPU", "a CPU", rerun_tolerance=0.25, baseline_drift=1)
TRACKS: dict[str | None, Track] = {"NVIDIA H200": H200, None: CPU}  # by the name that CUDA gives the GPU


def track_named(name: str, label: str) -> Track:
    return next((track for track in TRACKS.values() if track.name == name), Track(name, label, f"the {label}"))


def track_of(gpu: str | None) -> Track:
    """Any other GPU has a track of its own, named after it."""
    if gpu is None or gpu in TRACKS:
        return TRACKS[gpu]
    name = "-".join(re.findall("[a-z0-9]+", gpu.lower().removeprefix("nvidia ")))[:64]
    is_taken = not name or any(track.name == name for track in TRACKS.values())
    return track_named(f"gpu-{name}" if is_taken else name, gpu)
