"""Off-policy discrete diffusion samplers and bridges (Carter et al., arXiv 2602.05961)."""
