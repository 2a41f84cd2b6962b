"""CausalVAE, the baselines and the authors' network, behind one interface."""
