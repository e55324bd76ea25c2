"""Choosing a token from logits."""

import numpy as np

from mstrain import checks


class Sampler:
    """Takes the likeliest token at a temperature of 0. Otherwise it draws among the fewest that have `top_p` together."""

    def __init__(self, temperature: float, top_p: float, seed: int) -> None:
        self._temperature = checks.number("temperature", temperature, minimum=0)
        self._top_p = checks.number("top_p", top_p, minimum=0, maximum=1)
        self._rng = np.random.default_rng(checks.integer("seed", seed, minimum=0))

    def __call__(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise FloatingPointError(
                "generate: the logits are not finite. Training may have diverged, or the text is too long for the model."
            )
        if not self._temperature:
            return best
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits[best]) / self._temperature)
        if self._top_p < 1:
            falling = np.sort(weights)[::-1]
            sums = falling.cumsum()
            weights[weights < falling[sums.searchsorted(self._top_p * sums[-1])]] = 0
        sums = weights.cumsum()
        return int(sums.searchsorted(self._rng.random() * sums[-1], side="right"))
