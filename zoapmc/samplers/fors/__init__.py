"""First-order rejection sampling (Chen, Chewi, Daskalakis and Rakhlin, arXiv 2602.01338)."""
