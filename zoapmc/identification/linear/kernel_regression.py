"""Least squares for a convolution kernel from random probes, with its support and boundary modes."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from zoapmc.identification.linear.linear_map import LinearMap
from zoapmc.numerics.linalg import solve_cg
from zoapmc.operators.convolution import ConvolutionOperator
from zoapmc.operators.convolution_plan import BOUNDARY_MODES, AxisGeometry, mix_channels

EQUATIONS_PER_TAP = 2.5
INITIAL_TAP_COUNT = 5
EXACT_FIT_ERROR = 1e-22
"""An unexplained fraction of the variance that double precision accounts for."""


@dataclass(frozen=True)
class KernelFit:
    operator: ConvolutionOperator
    unexplained_variance: float
    """The fraction of a new response's variance that the best kernel with this support would not explain."""
    probe_count: int


def center_support(axis: AxisGeometry, tap_count: int) -> AxisGeometry:
    """Return `axis` with at most `tap_count` identifiable taps, and the center output on the center input."""
    tap_count = min(tap_count, axis.input_length + axis.last_offset * (axis.boundary_mode != "wrap"))
    return replace(
        axis, tap_count=tap_count, start=(axis.input_length - axis.last_offset - tap_count + 1) // 2
    )


def _resize_support(operator: ConvolutionOperator, tap_count: int) -> ConvolutionOperator:
    return operator.resize_kernel(tuple(center_support(axis, tap_count) for axis in operator.axes))


class KernelRegression:
    """The regression of `responses` on `directions`, for operators with the layout of `template`."""

    def __init__(
        self, linear_map: LinearMap, template: ConvolutionOperator, directions: Tensor, responses: Tensor
    ) -> None:
        self.linear_map, self.directions, self.responses = linear_map, directions, responses
        self.is_active = (responses != 0).any(0)
        self.mask = template.scatter_to_grid(self.is_active[None].double())
        self.outputs, self.fields = template.scatter_to_grid(responses), directions[:, template.input_indices]
        self.energy = max(float(responses.square().sum()), 1e-300)
        self.equation_count = len(responses) * int(self.is_active.sum())

    def is_within_tolerance(self, fit: KernelFit) -> bool:
        """Return True if the residual, corrected for the degrees of freedom, is within the tolerance."""
        error = fit.operator.apply(self.directions) - self.responses
        inflation = 1 / self._compute_residual_freedom(fit.operator.kernel)
        return self.linear_map.compute_error_ratio(self.responses + inflation * error, self.responses) <= 1

    def select_support(self, initial: ConvolutionOperator) -> KernelFit:
        """Return the best fit among the supports that these probes determine."""
        best = self.fit_kernel(initial)
        latest = best.operator
        for tap_count in self._list_tap_counts(initial):
            if best.unexplained_variance < EXACT_FIT_ERROR:
                break
            fit = self._fit_boundary_modes(_resize_support(latest, tap_count), tap_count)
            latest = fit.operator
            if not fit.unexplained_variance < 0.8 * best.unexplained_variance and self.is_within_tolerance(
                best
            ):
                break
            best = fit if fit.unexplained_variance < best.unexplained_variance else best
        return self._trim_support(best) if self.is_within_tolerance(best) else best

    def fit_kernel(self, initial: ConvolutionOperator) -> KernelFit:
        """Solve the normal equations by conjugate gradients with iterative refinement, from `initial`."""
        plan, kernel = initial.plan, initial.kernel
        padded, support = plan.pad(self.fields), tuple(slice(axis.tap_count) for axis in initial.axes)
        spectra = plan.fft(padded)

        def predict_outputs(kernel: Tensor) -> Tensor:
            return plan.sample_outputs(mix_channels(spectra, plan.fft(kernel).conj())) * self.mask

        def correlate_outputs(outputs: Tensor, spectra: Tensor = spectra) -> Tensor:
            products = mix_channels(
                plan.upsample_outputs(outputs).conj().transpose(0, 1), spectra.transpose(0, 1)
            )
            return plan.ifft(products)[:, :, *support].reshape(1, -1)

        def apply_normal_matrix(row: Tensor) -> Tensor:
            return correlate_outputs(predict_outputs(row.view_as(kernel)))

        diagonal = correlate_outputs(self.mask, plan.fft(padded.square().sum(0, keepdim=True))).clamp(min=1)
        residual, previous_error = self.outputs - predict_outputs(kernel), math.inf
        while (
            EXACT_FIT_ERROR * 1e-4
            < (error := float(residual.square().sum()) / self.energy)
            < previous_error / 4
        ):
            rhs = correlate_outputs(residual)
            scale = rhs.square().mean().sqrt().clamp(min=1e-300)
            correction = solve_cg(apply_normal_matrix, rhs / scale, 1e-2, 40, diagonal)
            kernel = kernel + scale * correction.view_as(kernel)
            residual, previous_error = self.outputs - predict_outputs(kernel), error
        operator = replace(initial, kernel=kernel, is_active=self.is_active)
        return KernelFit(operator, error / self._compute_residual_freedom(kernel), len(self.responses))

    def _compute_residual_freedom(self, kernel: Tensor) -> float:
        """Return the residual degrees of freedom, as a fraction of the equations."""
        return max(1 - kernel.numel() / max(self.equation_count, 1), 0.1)

    def _list_tap_counts(self, operator: ConvolutionOperator) -> list[int]:
        """Return doubling widths from the current one to the largest with EQUATIONS_PER_TAP, by bisection."""
        axes = operator.axes
        max_kernel_size = self.equation_count / EQUATIONS_PER_TAP / math.prod(operator.kernel.shape[:2])
        lower, upper = 1, max(axis.input_length + axis.last_offset for axis in axes) + 1
        while upper - lower > 1:
            middle = (lower + upper) // 2
            is_determined = (
                math.prod(center_support(axis, middle).tap_count for axis in axes) <= max_kernel_size
            )
            lower, upper = (middle, upper) if is_determined else (lower, middle)
        longest = max(axis.input_length for axis in axes)
        doubling = ((INITIAL_TAP_COUNT - 1) * 2**step + 1 for step in range(longest.bit_length()))
        counts = {*(count for count in doubling if count < 0.8 * longest), longest, lower}
        return sorted(count for count in counts if min(axis.tap_count for axis in axes) <= count <= lower)

    def _fit_boundary_modes(self, initial: ConvolutionOperator, tap_count: int) -> KernelFit:
        """Alternate between fitting the kernel and selecting each axis's boundary mode."""
        fit = self.fit_kernel(initial)
        for _ in range(3):
            best, min_error = fit.operator, self._compute_relative_error(fit.operator)
            for index in range(len(best.axes)):
                for mode in BOUNDARY_MODES:
                    axes = (
                        replace(a, boundary_mode=mode) if i == index else a for i, a in enumerate(best.axes)
                    )
                    trial = replace(best, axes=tuple(axes))
                    if (error := self._compute_relative_error(trial)) < min_error * (
                        1 - 1e-6
                    ) - EXACT_FIT_ERROR:
                        best, min_error = trial, error
            if best is fit.operator:
                break
            fit = self.fit_kernel(_resize_support(best, tap_count))
        return fit

    def _compute_relative_error(self, operator: ConvolutionOperator) -> float:
        plan = operator.plan
        spectra = mix_channels(plan.fft(plan.pad(self.fields)), plan.fft(operator.kernel).conj())
        return float((plan.sample_outputs(spectra) * self.mask - self.outputs).square().sum()) / self.energy

    def _trim_support(self, fit: KernelFit) -> KernelFit:
        """Remove the outer taps that do not exceed the fit's standard error significantly."""
        operator, variance = fit.operator, fit.unexplained_variance
        magnitudes = operator.kernel.abs().amax((0, 1))
        error = math.sqrt(max(variance, EXACT_FIT_ERROR) / self.equation_count) * float(
            operator.kernel.norm()
        )
        significant = (magnitudes >= min(8 * error, float(magnitudes.max()))).nonzero()
        extents = zip(operator.axes, significant.amin(0).tolist(), significant.amax(0).tolist(), strict=True)
        axes = (replace(a, start=a.start + first, tap_count=last - first + 1) for a, first, last in extents)
        trimmed = self.fit_kernel(operator.resize_kernel(tuple(axes)))
        is_as_accurate = trimmed.unexplained_variance <= 1.2 * variance + EXACT_FIT_ERROR
        return trimmed if is_as_accurate and self.is_within_tolerance(trimmed) else fit
