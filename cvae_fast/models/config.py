"""Every tuned number that shapes a model. A run saves them all, and is built from them again."""

from dataclasses import dataclass, is_dataclass
from typing import Any, Literal, get_origin, get_type_hints

from cvae_fast.causal.discovery.regression import Mechanism
from cvae_fast.causal.settings import Settings
from cvae_fast.nets.settings import Networks

Pictured = Literal["auto", "scene", "natural"]


@dataclass(frozen=True)
class Budget:
    batch_size: int = 32
    # Three epochs within these bounds; for few pictures, a hundred epochs within the first and the second.
    steps: tuple[int, int, int] = (600, 3000, 3600)
    warm_up: float = 0.015  # fractions of the steps
    decay: float = 0.7
    betas: tuple[float, float] = (0.9, 0.99)
    fine_detail: int = 5  # pixels; the error in smaller features has half the say in when training stops
    # The round without extra latents. Errors are fractions of the pictures' variance.
    first_steps: int = 1200
    first_share: tuple[float, float] = (0.4, 0.7)  # of steps that the user gives: at least, and at most
    second_share: float = 0.6  # of the usual steps
    first_betas: tuple[float, float] = (0.8, 0.95)
    neighbours_error: float = 0.15  # between pictures with the nearest labels; below this, the round is worth trying
    enough_error: float = 0.006  # on held-back pictures; below this, training ends with it
    second_ramps: tuple[float, float] = (0.05, 1.0)

    def steps_for(self, rows: int) -> int:
        fewest, usual, most = self.steps
        return max(fewest, min(usual, 100 * rows // self.batch_size), min(most, 3 * rows // self.batch_size))


@dataclass(frozen=True)
class Objective:
    """Terms that are not listed weigh 1. Times are fractions of training."""

    leakage: float = 20.0
    consistency: float = 0.15
    consistency_starts: float = 0.15
    consistency_one_in: int = 4
    label_smoothing: float = 0.01  # for each level
    # The extra latents start dear, and are sometimes withheld, so that they hold only what the concepts do not.
    first_kl_weight: float = 100.0
    kl_falls_until: float = 0.4
    extra_dropout: float = 0.25
    dropout_ends: float = 0.5
    exact_noise: float = 0.03  # an effect with a smaller fraction of its variance from noise is exact
    little_noise: float = 0.02
    least_redundancy: float = 0.03


@dataclass(frozen=True)
class Sweep:
    """One edit by the denoiser, through falling levels of noise."""

    noise_levels: tuple[float, float]
    iterations: int
    step_size: float
    most_guidance: float  # for a binary concept, times the root of the degree that it is set to, up to 1
    most_holding: float  # for one that should stay
    redraws: int = 0  # the first iterations, which keep nothing of the given picture's detail


@dataclass(frozen=True)
class Editing:
    # A binary concept is set to the first quantile of its level's degrees. If the encoder is seldom sure of that
    # level, it goes on towards the second, which is kept within `least_degree`.
    degree_quantiles: tuple[float, float] = (0.6, 0.95)
    least_degree: tuple[float, float] = (0.3, 0.85)
    sure_degree: float = 0.5  # one that is already further is left as it is
    # A concept is subtle if its change is small beside what the decoder misses there, or is too often not read back.
    # So is a discrete one whose edit keeps too little of the fine detail.
    subtle_residue: float = 0.05
    subtle_miss: float = 0.5
    subtle_failures: float = 0.1
    subtle_sharpness: float = 0.68
    # An effect shows in a cell where its noise changes more than the first fraction of what the decoder misses there,
    # or the second of its largest such ratio.
    least_shown: tuple[float, float] = (0.1, 0.01)
    most_stray: float = 0.25  # of an edit's squared size
    corrections: int = 2
    correction_gain: float = 0.7
    corrected_miss: float = 0.075  # of the change that was asked for
    # With fewer pictures or steps, corrections and the denoiser would do harm, so they must be asked for.
    fewest_rows: int = 500
    fewest_steps: int = 1000
    # The denoiser's training.
    denoiser_steps: tuple[float, float] = (1.4, 0.9)  # times the model's: for small pictures, and for others
    small_picture: int = 32 * 32
    log_noise: tuple[float, float] = (1.3, 1.1)  # mean and standard deviation
    levelling: tuple[float, float] = (0.4, 0.6)  # see ConceptLatents.on_levels
    level_noise: float = 0.3  # on the binary concepts' levels
    focus: float = 0.7  # of its loss, on where the concepts show
    # Its use.
    gentle: Sweep = Sweep((6.0, 1.4), 6, 0.85, 6.0, 3.0)
    bold: Sweep = Sweep((60.0, 0.7), 14, 0.6, 5.5, 1.0, redraws=7)  # where the encoder does not see the gentle one
    bold_margin: float = 0.25  # the degree by which the gentle one must miss, and the bold one do better
    bold_change: float = 0.06  # and the decoder's mean change in the pixels; redrawing would blur a smaller one
    guidance: float = 0.8
    feedback: tuple[float, float] = (1.5, 3.0)  # for a concept that is set, and for one that should stay
    held_within: float = 0.7  # beyond this degree, a concept that should stay may drift
    colour_guided: float = 0.3  # of the guidance's hue; in full it leaves coloured blots
    largest_push: float = 1.0  # that guidance gives a pixel, in the pictures' standard deviations
    # A pixel that has moved by the first amount loses this fraction of its old detail, and by the second all of it.
    dropped_at: tuple[float, float] = (0.1, 0.35)
    residue_dropped: float = 0.32
    reach: float = 0.22  # of the decoder's largest change; pixels with less stay as they are


@dataclass(frozen=True)
class Config:
    patches: list[int]  # those that vary
    d: int  # latents for each continuous or binary concept
    extra: int  # latents for what the labels do not describe
    mechanism: Mechanism
    pictured: Pictured
    networks: Networks
    denoiser: bool = True  # until training shows that none is needed
    mechanisms: Settings = Settings()
    objective: Objective = Objective()
    editing: Editing = Editing()
    budget: Budget = Budget()


def from_record[T](kind: type[T], record: dict[str, Any]) -> T:
    """The inverse of `asdict` and JSON."""
    types = get_type_hints(kind)

    def field(own: Any, value: Any) -> Any:
        return from_record(own, value) if is_dataclass(own) else tuple(value) if get_origin(own) is tuple else value  # type: ignore[arg-type]

    return kind(**{name: field(types[name], value) for name, value in record.items()})
