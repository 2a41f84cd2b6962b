"""The structural causal model's tuned numbers. It saves them, and is built from them again."""

from dataclasses import dataclass

_LONG_TABLE = 10_000  # rows


@dataclass(frozen=True)
class Settings:
    hidden: int = 48
    joint_units: int = 20  # of those, which read all the parents
    knot_slope: float = 2.5  # at first, of the others; their bends cover this many standard deviations:
    knot_span: float = 4.5
    replicas: int = 32  # bootstrap copies of the mechanisms
    quantiles: int = 512  # of each noise, for sampling
    most_rows: int = 32768
    # Adam finds each mechanism's basin, and Gauss–Newton its bottom. If one has too many weights for that, Adam takes
    # the second number of steps, and Gauss–Newton fits only its last layer.
    steps: tuple[int, int] = (120, 1500)
    batch_size: int = 128
    learning_rate: float = 0.05
    most_weights: int = 800
    # Gauss–Newton ends after the first number of iterations once one gains less than `fair_gain`, and at any time
    # below `least_gain`.
    iterations: tuple[int, int] = (21, 60)
    fair_gain: float = 6.0  # nats
    least_gain: float = 0.3
    # The decays are chosen at each of the first number of iterations, and then at intervals of the second.
    reweighing: tuple[int, int] = (4, 3)
    rows_for_each_weight: int = 5  # in the curvature's estimate
    decay_prior: float = 0.3  # how many weights the hyperprior on each decay is worth
    least_variance: float = 1e-5  # of a standardised value's noise
    least_spread: float = 0.05  # a smaller one is only the error of reading a concept
    # The nats that a varying spread must gain: in all, and for each row, since a curve that fits badly gains some too.
    spread_evidence: tuple[float, float] = (5.0, 0.015)

    @classmethod
    def for_rows(cls, rows: int) -> "Settings":
        """A long table can tell more weights apart, and repays a closer fit."""
        if rows < _LONG_TABLE:
            return cls()
        return cls(
            hidden=96,
            joint_units=48,
            most_weights=1200,
            iterations=(30, 60),
            reweighing=(1, 1),
            least_gain=2,
            rows_for_each_weight=12,
        )
