"""A log-density with no terms in more than two sites, found from few queries and then free to evaluate.

Spin glasses and Markov random fields are of this kind. So is a Gaussian likelihood behind a simulator
whose output is a sum of one term for each site, such as a blur of rock properties.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from zoapmc.formats.state import renamed_from, stored
from zoapmc.numerics.devices import compute_chunk_rows
from zoapmc.samplers.discrete.mcmc import draw_other_labels

Function = Callable[[Tensor], Tensor]
TOLERANCE = 0.02
"""In nats, or in standard deviations of the noise."""
TRIAL_COUNT = 2


@renamed_from("Pairwise")
@stored
class PairwiseModel:
    """constant + fields·u + ½ uᵀ couplings u, where u is the one-hot encoding without label 0."""

    categories: int
    constant: float
    fields: Tensor
    couplings: Tensor

    def __add__(self, other: "PairwiseModel") -> "PairwiseModel":
        fields, couplings = self.fields + other.fields, self.couplings + other.couplings
        return PairwiseModel(self.categories, self.constant + other.constant, fields, couplings)

    def _encode_features(self, x: Tensor) -> Tensor:
        return (x[..., None] == torch.arange(1, self.categories, device=x.device)).flatten(1).double()

    def __call__(self, x: Tensor) -> Tensor:
        features = self._encode_features(x)
        return self.constant + (features * torch.addmm(self.fields, features, self.couplings, alpha=0.5)).sum(
            1
        )

    def sweep(self, x: Tensor, beta: float, rng: torch.Generator) -> Tensor:
        """Return `x` after one sweep of Metropolis moves at inverse temperature `beta`.

        Each site moves alone, then with a partner, most often a strongly coupled one.
        """
        x, features, sites = x.clone(), self._encode_features(x), x.shape[1]
        site_features = torch.arange(features.shape[1], device=x.device).view(sites, -1)
        strength = (
            self.couplings.view(*site_features.shape, *site_features.shape).square().sum((1, 3)) + 1e-12
        )
        partners = torch.multinomial(strength.fill_diagonal_(0) if sites > 1 else strength, 1, generator=rng)
        for site, partner in enumerate(partners[:, 0].tolist()):
            for chosen in ([site], [site, partner])[:sites]:
                columns, old = site_features[chosen].flatten(), x[:, chosen]
                new, rows = draw_other_labels(old, self.categories, rng), self.couplings[columns]
                change = self._encode_features(new) - features[:, columns]
                local_field = torch.addmm(self.fields[columns], features, rows.T)
                log_ratio = (change * torch.addmm(local_field, change, rows[:, columns], alpha=0.5)).sum(
                    1, keepdim=True
                )
                # Barker's rule accepts a neutral move with probability ½, so the sweep cannot cycle.
                is_accepted = (
                    torch.rand(log_ratio.shape, generator=rng, device=x.device) < (beta * log_ratio).sigmoid()
                )
                x[:, chosen] = new.where(is_accepted, old)
                features.index_add_(1, columns, change * is_accepted)
        return x


def count_features(sites: int, categories: int) -> int:
    return sites * (categories - 1)


def count_queries(sites: int, categories: int, degree: int) -> int:
    """Return the most queries that `has_degree` and then the fit of that `degree` make."""
    count = count_features(sites, categories)
    return TRIAL_COUNT * (2 << degree) + 1 + (count if degree == 1 else count * (count + 1) // 2)


def has_degree(function: Function, sites: int, categories: int, degree: int, rng: torch.Generator) -> bool:
    """Return True if differences of order `degree` + 1 vanish, across random blocks of sites."""
    x = torch.randint(categories, (TRIAL_COUNT, 1, sites), generator=rng, device=rng.device).to(torch.uint8)
    corners = torch.cartesian_prod(*[torch.tensor([False, True], device=x.device)] * (degree + 1))
    signs = (1 - 2 * (corners.sum(1) % 2)).double()
    for start in x:
        blocks = torch.randperm(sites, generator=rng, device=x.device) % (degree + 1)
        values = function(draw_other_labels(start, categories, rng).where(corners[:, blocks], start))
        if not (signs @ values).norm() < TOLERANCE:
            return False
    return True


def _evaluate_at_features(function: Function, features: Tensor, sites: int, categories: int) -> Tensor:
    """Evaluate `function` at the states that have each row of `features` set, and label 0 elsewhere."""
    values = []
    for rows in features.split(compute_chunk_rows(sites, features.device)):
        x = rows.new_zeros(len(rows), sites, dtype=torch.uint8)
        labels = (rows % (categories - 1) + 1).to(torch.uint8)
        values.append(function(x.scatter_(1, rows // (categories - 1), labels)))
    return torch.cat(values)


def _measure_first_differences(
    function: Function, sites: int, categories: int, device: torch.device
) -> list[Tensor]:
    single_features = torch.arange(count_features(sites, categories), device=device)[:, None]
    base = _evaluate_at_features(function, single_features[:1, :0], sites, categories)[0]
    return [base, _evaluate_at_features(function, single_features, sites, categories) - base]


def fit_to_residuals(residuals: Function, sites: int, categories: int, device: torch.device) -> PairwiseModel:
    """Return the model of −½|residuals(x)|², for residuals of (n, m) that are a sum over sites."""
    base, jacobian = _measure_first_differences(residuals, sites, categories, device)
    return PairwiseModel(categories, -0.5 * float(base @ base), -jacobian @ base, -jacobian @ jacobian.T)


def fit_to_values(log_density: Function, sites: int, categories: int, device: torch.device) -> PairwiseModel:
    base, fields = _measure_first_differences(log_density, sites, categories, device)
    site = torch.arange(len(fields), device=device) // (categories - 1)
    pairs = (site[:, None] < site).nonzero()
    couplings = fields.new_zeros(len(fields), len(fields))
    if len(pairs):
        values = _evaluate_at_features(log_density, pairs, sites, categories)
        couplings[pairs[:, 0], pairs[:, 1]] = values - base - fields[pairs].sum(1)
    return PairwiseModel(categories, float(base), fields, couplings + couplings.T)
