"""The detectors of nonlinear structure."""

from zoapmc.identification.block_codec import detect_block_codec
from zoapmc.identification.closure import detect_closure_quantities
from zoapmc.identification.context import Detector
from zoapmc.identification.elementwise import detect_elementwise
from zoapmc.identification.image_chain import detect_image_chain
from zoapmc.identification.local_network import detect_local_network, refine_local_network
from zoapmc.identification.modulus import detect_modulus
from zoapmc.identification.parametric import detect_parametric_operator, refine_parametric_operator
from zoapmc.identification.wiener import detect_wiener_model

DETECTORS: tuple[Detector, ...] = (
    Detector(detect_elementwise),
    Detector(detect_block_codec, may_appear_linear=True),
    Detector(detect_parametric_operator, refine_parametric_operator),
    Detector(detect_wiener_model),
    Detector(detect_modulus),
    Detector(detect_image_chain),
    Detector(detect_local_network, refine_local_network, needs_draft_validation=True),
    Detector(detect_closure_quantities),
)
"""In the order in which they are tried, cheapest first."""
