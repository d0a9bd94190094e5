"""Training a diffusion prior: from a stack of fields to a diffusers directory."""
