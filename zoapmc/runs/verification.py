"""Evaluating the true simulator at the returned samples, and measuring their fit to the data."""

import math

import numpy as np
import torch
from torch import Tensor

from zoapmc.blackbox.counted_simulator import CountedSimulator
from zoapmc.problem.measurement import Measurement, ObservedEntries, view_as_real_rows
from zoapmc.problem.noise import GroupedMarginalizedGaussian, MarginalizedGaussian, ScalarMisfit
from zoapmc.result import Fit, Parts, get_noise_metric_name
from zoapmc.runs.goodness_of_fit import build_unmeasured_fit_check, check_goodness_of_fit
from zoapmc.runs.scale_warnings import describe_scale_mismatch


def _select_labels(selected: ObservedEntries, measurement: Measurement) -> Parts:
    """Return the names, groups and times of the `selected` entries."""
    labels, index = measurement.labels, selected.index
    columns = {"names": labels.names, "groups": labels.groups, "times": labels.times}
    entries = slice(None) if index is None else index.cpu().numpy()
    return {
        key: np.asarray(values)[entries].repeat(1 + measurement.is_complex)
        for key, values in columns.items()
        if values is not None
    }


class Verification:
    """Evaluates the first `simulator.reserved_queries` samples of `latent`, within `max_queries`."""

    def __init__(self, simulator: CountedSimulator, latent: Tensor, expected_chi2: float) -> None:
        self.expected_chi2 = expected_chi2
        self.chi2: float | None = None
        self.fit: Fit | None = None
        self.metrics: dict[str, float] = {}
        self.warnings: list[str] = []
        requested_count, simulator.reserved_queries, simulator.deadline = (
            simulator.reserved_queries,
            0,
            math.inf,
        )
        count = int(min(requested_count, simulator.remaining_queries))
        key = "max_queries" if requested_count else "verify"
        self.check = build_unmeasured_fit_check(
            f"No sample was run, so the fit is unchecked. Raise sampler.{key}."
        )
        self._start_index = simulator.next_query_index
        output_chunks, fitted = simulator.evaluate_full_outputs(latent[:count])
        succeeded = ~fitted.isnan().any(1)
        self.rows = np.flatnonzero(succeeded.cpu().numpy())
        outputs = torch.cat(output_chunks)[succeeded] if output_chunks else fitted
        self.outputs = (
            outputs.reshape(len(outputs), *simulator.measurement.shape).cpu().numpy()
            if output_chunks
            else np.empty(0)
        )
        if simulator.queries and not simulator.has_succeeded:
            raise simulator.build_failure_error()
        if len(outputs):
            self._measure_fit(simulator, outputs, fitted[succeeded].double())
        elif count:
            self.warnings.append(
                "The simulator failed on every sample that was run, so the fit is unchecked."
            )
            self.check = build_unmeasured_fit_check(
                f"{self.warnings[-1]} Fix its failures, or raise sampler.verify."
            )
        if failed := simulator.counters.failed_count:
            self.warnings.append(
                f"{failed:,} of {simulator.queries:,} queries failed. {simulator.failure_message}".strip()
            )

    def _measure_fit(self, simulator: CountedSimulator, outputs: Tensor, fitted: Tensor) -> None:
        likelihood, held_out = (
            simulator.measurement.fitted.likelihood,
            simulator.measurement.held_out,
        )
        self.check = check_goodness_of_fit(likelihood, fitted, self.expected_chi2, simulator.unknown.size)
        if not self.check.passed:
            self.warnings.append(self.check.reason)
            if advice := describe_scale_mismatch(simulator.measurement.fitted.data, fitted):
                self.warnings.append(advice)
        if isinstance(likelihood, ScalarMisfit):
            self.metrics["misfit"] = float(likelihood.compute_misfit(fitted).mean())
            return
        residuals = likelihood.compute_residual(fitted)
        self.chi2 = float(likelihood.compute_chi2(fitted).mean())
        entries = simulator.measurement.fitted
        data, simulated = (
            view_as_real_rows(a).double().cpu().numpy()
            for a in (entries.measured[None], entries.gather_outputs(outputs))
        )
        deviations = entries.compute_standardized_residuals(outputs).cpu().numpy()
        labels = _select_labels(entries, simulator.measurement) if deviations.shape == simulated.shape else {}
        has_dates = None if simulator.measurement.labels.time_kind == "numbers" else np.array(True)
        self.fit = Fit(
            data[0],
            simulated,
            deviations,
            **labels,
            has_dates=has_dates,
            query_indices=self._start_index + self.rows,
        )
        if isinstance(likelihood, MarginalizedGaussian):
            levels = likelihood.estimate_noise_std(fitted).square().mean(0).sqrt().tolist()
            is_grouped = isinstance(likelihood, GroupedMarginalizedGaussian)
            self.metrics |= zip(
                map(get_noise_metric_name, labels["groups"] if is_grouped else [None]), levels, strict=True
            )
        if held_out:
            self._score_held_out(simulator.measurement, held_out, outputs)

        chi2_std = math.sqrt(2 / max(int((residuals[0] != 0).sum()), 1))
        if self.chi2 < 1 - max(0.6, 4 * chi2_std) and not isinstance(likelihood, MarginalizedGaussian):
            self.warnings.append(f"χ² is only {self.chi2:.3g}: the noise may be overstated.")

    def _score_held_out(self, measurement: Measurement, held_out: ObservedEntries, outputs: Tensor) -> None:
        """Add the held-out metrics. An unknown noise level is estimated from the fitted entries."""
        mean = outputs.to(held_out.measured.dtype).mean(0, keepdim=True)
        error = view_as_real_rows(held_out.gather_outputs(mean) - held_out.measured)[0].cpu().numpy()
        self.metrics["holdout_nrmse"] = float(np.linalg.norm(error)) / float(held_out.measured.norm())
        if isinstance(held_out.likelihood, MarginalizedGaussian):
            is_grouped = isinstance(held_out.likelihood, GroupedMarginalizedGaussian)
            groups = _select_labels(held_out, measurement)["groups"] if is_grouped else [None]
            chi2 = np.square(error / [self.metrics[get_noise_metric_name(group)] for group in groups]).mean()
        else:
            chi2 = held_out.likelihood.compute_chi2(held_out.select_likelihood_inputs(mean))
        self.metrics["holdout_chi2"] = float(chi2)
